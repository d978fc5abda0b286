"""Decides who hears of what and when, and gets it to them."""
