"""Waiting work: what it is, where it would fit, and why it has not started."""
