"""What the cluster consists of now: its nodes, their GPUs, and the allocation of each."""
