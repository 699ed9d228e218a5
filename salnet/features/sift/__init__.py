"""Bags of dense SIFT words."""
