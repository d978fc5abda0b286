"""Which nodes and GPUs fail more than their load explains, how often each model fails, and repair times."""
