"""What is stored of each GPU and workload: placements, usage, metrics and baselines."""
