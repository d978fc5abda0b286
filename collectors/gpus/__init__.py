"""The two sources of GPU samples: NVML, and an existing dcgm-exporter."""
