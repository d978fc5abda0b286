"""What has been learned of each workload."""
