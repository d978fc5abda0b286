"""Reads saved dcgm-exporter series: from Prometheus, as pages, or exported to a table."""
