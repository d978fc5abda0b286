"""Xids from the running kernel's log."""
