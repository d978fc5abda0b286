"""Stored incidents: writing them, finding them, and what people do about them."""
