"""Reads settings as people write them, and describes them for the manual."""
