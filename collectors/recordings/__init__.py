"""Recorded files, told apart by their content and merged into one log."""
