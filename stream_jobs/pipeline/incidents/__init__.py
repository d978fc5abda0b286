"""Turns detectors' findings into incidents, and decides which of those are alerts."""
