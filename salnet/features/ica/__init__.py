"""Responses of filters learned from natural image statistics."""
