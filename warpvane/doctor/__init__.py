"""Checks a set-up with the services' own code, and changes nothing."""
