"""State and statistics as numpy arrays with a slot for each GPU."""
