"""Reading labels and masks from directories, tables and annotation exports."""
