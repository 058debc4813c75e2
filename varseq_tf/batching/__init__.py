"""Runs code that was written for one sequence on a batch."""
