"""Stores and reads what held GPU time was spent on."""
