"""Healthy work, with everything in it that looks like a fault and is not."""
