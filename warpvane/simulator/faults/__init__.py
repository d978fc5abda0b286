"""Faults, each a scenario that starts healthy work, breaks it, and records the truth."""
