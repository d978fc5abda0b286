"""dcgm-exporter's series as they were kept: in Prometheus, as saved pages, or exported to a table."""
