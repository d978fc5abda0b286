"""Scores the search for lemons on simulated months."""
