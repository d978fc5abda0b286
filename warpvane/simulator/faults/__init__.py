"""Faults, each a story that starts healthy work, breaks it, and writes down the truth."""
