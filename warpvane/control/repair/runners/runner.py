"""What every runner does, and what it passes on."""

from typing import Literal, NamedTuple, Protocol

from sinks.database.repair_log import Repair


class Outcome(NamedTuple):
    # `unwatched` is under way out of our sight, so that only the node can show its end.
    state: Literal["absent", "running", "unwatched", "succeeded", "failed"]
    # How it failed, to follow the runner's name.
    how: str = ""


class Runner(Protocol):
    @property
    def name(self) -> str:
        """What is run, or who is asked."""

    def outcome(self, has_begun: bool) -> Outcome:
        """`has_begun` is what the log says. Only `absent` leads to `start`."""

    def start(self, timeout_s: int) -> None:
        """Raises RefusedError."""

    def stop(self, is_node_gone: bool = False) -> None:
        """Ends it, or takes back the request. It does nothing to what has ended."""


def variables(cluster: str, repair: Repair) -> dict[str, str]:
    """They have no `WARPVANE_` in front, which a script's own calls of `warpvane` would take for settings."""
    gpus = repair.gpus
    return {
        "REPAIR_ID": repair.id,
        "REPAIR_CLUSTER": cluster,
        "REPAIR_NODE": repair.scheduler_name,
        "REPAIR_REMEDY": repair.remedy,
        "REPAIR_CAUSE": repair.faults[0].cause,
        "REPAIR_GPU_INDEXES": ",".join(str(each.index) for each in gpus if each.index is not None),
        "REPAIR_GPU_UUIDS": ",".join(each.uuid for each in gpus if each.uuid),
    }
