"""Data set loaders. Each has an entry in `registry.DATASETS` and a file in conf/dataset."""
