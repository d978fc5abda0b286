"""What a detector in a user's own package imports. docs/rules.md describes it, and it stays as it is."""

from detectors.arrays.columns import Column
from detectors.rules.interface import CustomDetector, Gpus, Result

__all__ = ["Column", "CustomDetector", "Gpus", "Result"]
