"""Takes a node with a critical hardware fault out of service, has it repaired and checked, and returns it."""
