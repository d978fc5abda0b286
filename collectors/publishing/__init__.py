"""Sends a collector's events to Kafka or a file, by way of a spool."""
