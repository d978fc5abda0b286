"""Frees idle GPUs for waiting work, and cordons broken nodes. The only code that changes a cluster."""
