"""Inference for other programs: the predictor that all commands share, and the HTTP server."""
