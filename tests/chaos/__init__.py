"""Real services under a seeded schedule of faults. `make chaos` runs it."""
