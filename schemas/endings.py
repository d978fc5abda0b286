"""The words for each way in which an incident ends. Only a recovery may read as one."""

from typing import NamedTuple

from schemas.incidents import Resolution


class Ending(NamedTuple):
    label: str
    # Empty where the incident's own summary, or the name of whoever closed it, says what happened.
    sentence: str = ""
    is_recovery: bool = False


ENDINGS: dict[Resolution, Ending] = {
    "recovered": Ending("Recovered", "The trouble is over.", is_recovery=True),
    "rebooted": Ending("Recovered", "The node was rebooted, and the fault is gone.", is_recovery=True),
    "replaced": Ending("GPU replaced", "Another GPU has taken the faulty one's place.", is_recovery=True),
    "run_ended": Ending("Job ended", "The job has ended. The trouble was not seen to clear."),
    "node_removed": Ending("Node gone", "The node is gone from the cluster. It was not seen to recover."),
    "unwatched": Ending("No longer watched", "Nothing watches it any more. It was not seen to recover."),
    "new_normal": Ending(
        "Now the usual", "It has not recovered. It has lasted so long that it counts as usual."
    ),
    "superseded": Ending(
        "Closed, not recovered", "Another incident has taken its place, or it is no longer checked for."
    ),
    "manual": Ending("Closed by hand"),
    "false_positive": Ending("Not a problem"),
    "cordoned": Ending("Cordoned"),
    "evicted": Ending("Evicted"),
    "withdrawn": Ending("Called off"),
}


def is_recovery(resolution: Resolution | None) -> bool:
    return resolution is not None and ENDINGS[resolution].is_recovery
