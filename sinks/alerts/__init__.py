"""Decides which channels are notified of what and when, and delivers the notifications."""
