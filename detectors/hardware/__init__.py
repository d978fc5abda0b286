"""Detectors of faults in GPUs, drivers and nodes."""
