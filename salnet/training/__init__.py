"""The training pipeline, from images or from cells."""
