"""Lessons in the API and in real Chromium, for the platform and for one project."""
