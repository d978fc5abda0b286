"""A node's state on its way out of service and back, and what that state is worked out from."""

from datetime import datetime
from typing import Literal, get_args

from msgspec import Struct

NodeState = Literal["in_service", "suspect", "failed", "draining", "in_repair", "checking"]
NODE_STATES: tuple[NodeState, ...] = get_args(NodeState)
# What repair automation records. A node that is `kept_out` is `failed`, and waits for a person.
RepairStep = Literal["draining", "in_repair", "checking", "kept_out", "returning"]
# What made a change: an incident, Kubernetes or Slurm, a bare host's collector, repair automation, or a
# person in Warpvane.
ChangeSource = Literal["incident", "scheduler", "collector", "automation", "person"]


class ObservedFault(Struct, frozen=True, omit_defaults=True):
    """An incident's hardware or driver fault on one node, whether or not it is muted."""

    incident_id: str
    kind: str
    is_critical: bool
    summary: str
    # Its repair may not show until a job has worked, so a person can vouch for it.
    ends_with_work: bool = False


class Observation(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What a cluster's log says of one node."""

    # Empty for a bare host.
    scheduler: Literal["", "kubernetes", "slurm"] = ""
    pool: str = ""
    # It is cordoned, drained or set down, and takes no work until someone undoes that.
    is_closed: bool = False
    # Its scheduler has found it unfit.
    is_down: bool = False
    # Who closed it, and how or why it is closed or down.
    closed_by: str = ""
    reason: str = ""
    # Whether its GPUs are still allocated. Followed only while it is closed.
    has_work: bool = False
    # The most severe first.
    faults: tuple[ObservedFault, ...] = ()


class NodeObserved(Struct, frozen=True):
    node: str
    at_ms: int
    # None for a node that has left its cluster.
    observation: Observation | None
    # When it was closed, where its scheduler says. The watcher may have been away then.
    closed_ms: int = 0


class Repair(Struct, frozen=True, kw_only=True):
    """The last step that automation recorded for a node which it still holds."""

    step: RepairStep
    by: str
    reason: str
    incident_ids: tuple[str, ...] = ()
    at: datetime


class NodeRecord(Struct, frozen=True, kw_only=True):
    """A node's present state."""

    cluster: str
    node: str
    state: NodeState
    since: datetime
    # The time of its last entry in the history, which the next four fields repeat.
    changed_at: datetime
    source: ChangeSource
    # Empty where it is unknown.
    by: str = ""
    reason: str = ""
    incident_ids: tuple[str, ...] = ()
    # When it stopped taking work. None while it takes work, as a failed node may.
    out_since: datetime | None = None
    observed: Observation = Observation()
    # The observed incidents that a person has marked as false positives, or resolved as repaired.
    dismissed_ids: tuple[str, ...] = ()
    repair: Repair | None = None

    @property
    def faults(self) -> tuple[ObservedFault, ...]:
        """Those that count towards its state."""
        return tuple(each for each in self.observed.faults if each.incident_id not in self.dismissed_ids)

    @property
    def is_kept_out(self) -> bool:
        return self.repair is not None and self.repair.step == "kept_out"


class NodeChange(Struct, frozen=True, kw_only=True):
    """One entry of a node's history. It holds until the node's next entry."""

    cluster: str
    node: str
    at: datetime
    # None when the node is first seen.
    previous_state: NodeState | None
    # None when it has left its cluster.
    state: NodeState | None
    out_of_service: bool
    source: ChangeSource
    by: str = ""
    reason: str = ""
    incident_ids: tuple[str, ...] = ()
    pool: str = ""
    # Set where automation recorded the entry.
    step: RepairStep | None = None
