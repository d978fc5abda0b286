"""Measurements of the product, which are not installed with it."""
