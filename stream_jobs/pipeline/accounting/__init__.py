"""What GPUs were used for: the cost ledger, current usage and metric history."""
