"""Everything that changes a cluster or steers its scheduler."""
