"""From raw samples to closed windows, with one reading of each kind for each GPU."""
