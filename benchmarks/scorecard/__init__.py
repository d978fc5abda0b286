"""Scores the detectors against known faults. docs/scorecard.md gives the method."""
