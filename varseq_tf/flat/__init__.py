"""Flat values and row splits: index arithmetic, scans, checks, and the loop over rows."""
