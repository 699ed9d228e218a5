"""Groups, duplicates, splits and folds."""
