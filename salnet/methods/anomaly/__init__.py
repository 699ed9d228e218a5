"""One-class anomaly detection with a memory bank of normal cells."""
