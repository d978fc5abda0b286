"""Frees idle GPUs for waiting work, and cordons broken nodes."""
