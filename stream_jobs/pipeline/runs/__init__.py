"""Follows each run from its start to its exit."""
