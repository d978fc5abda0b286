"""Stores runs, and puts each failure down to its cause."""
