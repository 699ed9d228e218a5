"""Images to cells."""
