"""Baselines and detectors. They judge whole arrays, and know neither I/O nor the time of day."""
