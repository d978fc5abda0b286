"""Each team's open incidents and money lost, kept by a Faust job from the anomaly topic."""
