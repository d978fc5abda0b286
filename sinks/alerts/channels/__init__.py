"""One file for each place that events can be sent."""
