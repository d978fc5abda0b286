"""What a running service says of itself: health, readiness and metrics."""
