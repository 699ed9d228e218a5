"""Methods: each turns labelled cells into a head."""
