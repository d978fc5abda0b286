"""The scheduler extender, which scores nodes by their GPUs' health and load."""
