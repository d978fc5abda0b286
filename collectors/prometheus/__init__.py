"""Reads dcgm-exporter's series from a Prometheus server."""
