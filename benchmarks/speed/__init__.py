"""What Warpvane costs to run, beside the floor and Prometheus."""
