"""A seeded GPU fleet with known faults. It imports nothing from the detectors that it is used to test."""
