"""Sources of telemetry events, and what publishes them to Kafka."""
