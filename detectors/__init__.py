"""Baselines and detectors. They evaluate whole arrays, and use neither I/O nor the wall clock."""
