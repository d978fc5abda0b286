"""Gives a workload a history of runs for a detector to compare with."""


def repeat_runs(scenario, count, minutes, workload="train"):
    """Adds `count` finished runs, and returns the minute at which one more starts."""
    for number in range(count + 1):
        start = 5 + number * (minutes + 5)
        scenario.held_by(None, start - 5).held_by(f"{workload}-{number}", start)
    return start
