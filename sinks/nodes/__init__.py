"""Each node's state and history, from what is observed and what repair automation records."""
