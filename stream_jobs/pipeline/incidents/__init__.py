"""Turns detectors' findings into incidents, and decides how each is told."""
