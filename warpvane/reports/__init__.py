"""What the commands print or write about incidents, recordings and the fleet's status."""
