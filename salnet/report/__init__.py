"""Metrics, overlays, CSV files and the HTML report."""

from salnet.report import overlays as overlays
