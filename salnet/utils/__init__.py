"""Errors, devices, the distributed context, progress and storage."""
