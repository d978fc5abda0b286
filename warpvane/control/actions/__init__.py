"""What an operator can do to a workload from the dashboard."""
