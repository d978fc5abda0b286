"""What `repair` needs of Kubernetes or Slurm."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal, NamedTuple, Protocol

from sinks.database.repair_log import Repair


class ScheduledNode(NamedTuple):
    name: str
    # Empty in Slurm.
    uid: str
    joined_at: datetime | None
    boot_id: str
    pools: tuple[str, ...]
    # Who keeps work off it. `scheduler` is Slurm's own doing, or its health check's.
    closed_by: Literal["nobody", "warpvane", "scheduler", "other"]
    # The id of the action that closed it or, in Kubernetes, that last did.
    action_id: str
    # Who closed it, or how, in words.
    closed_how: str
    # Why it couldn't take work even if it were open.
    unfitness: str
    # How many GPUs it offers, where that says how many it has.
    offered_gpus: float | None
    # Why it must not be taken.
    protection: str

    @property
    def is_out(self) -> bool:
        return self.closed_by != "nobody" or bool(self.unfitness)


class Work(NamedTuple):
    """A pod or a Slurm job on a node."""

    id: str
    # As `namespace/pod` or `job 36`.
    name: str
    # How GPUs' allocations name it: by its run, or by its namespace and pod.
    run: str
    holds_gpus: bool
    # A service with no GPU has nothing to finish, and goes when the rest has.
    may_finish: bool
    # When it was to be gone, if it is on its way.
    leaves_at: datetime | None
    protection: str


class RefusedError(Exception):
    """Why something can't be done, which trying again at once won't change."""


class Scheduler(Protocol):
    def read_nodes(self) -> Mapping[str, ScheduledNode]:
        """Reads the cluster anew. The other methods act only if a node is still as it was read."""

    def identities(self) -> Collection[str]: ...

    def work_on(self, name: str) -> list[Work]:
        """All that a drain must remove."""

    def close(self, repair: Repair, dry_run: bool = False) -> None: ...

    def keep_closed(self, repair: Repair) -> None:
        """Makes good whatever a remedy has undone of `close`."""

    def open(self, repair: Repair) -> None: ...

    def evict(self, repair: Repair, work: Work, dry_run: bool = False) -> None:
        """Raises RefusedError, as under a disruption budget."""

    def announce(self, repair: Repair, reason: str, text: str, work: Work | None = None) -> None:
        """Leaves a note where the scheduler's users look, if it has such a place."""

    def command_to_open(self, name: str) -> str: ...
