"""Reads recorded files, recognises their formats by content, and merges them into one log."""
