"""Decoding images to pixels."""
