"""Deletes what has outlived its setting, from the database and from Kafka."""
