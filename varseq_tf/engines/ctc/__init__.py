"""Paths, beams and alignments for CTC."""
