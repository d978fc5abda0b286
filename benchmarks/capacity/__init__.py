"""Scores the demand forecast on simulated weeks that it has not seen."""
