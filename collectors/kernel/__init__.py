"""Xids and other faults from the running node's logs."""
