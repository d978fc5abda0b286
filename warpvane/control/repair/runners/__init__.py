"""The ways to run a remedy or a diagnostic, each of which begins it at most once."""
