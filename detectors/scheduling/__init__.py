"""Detectors of work that is badly placed, or can't start."""
