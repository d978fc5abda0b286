"""The pipeline, and the runner and Kafka worker that drive it."""
