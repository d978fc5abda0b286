"""Detectors of trouble in what runs on the GPUs."""
