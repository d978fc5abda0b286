"""The events that the pipeline sends to detectors. Each detector listens to the kinds that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from detectors.arrays.columns import Ints
from detectors.cluster import Allocation, Gpu, Node
from detectors.window import Window
from schemas.cluster import FleetObject
from schemas.events import LoggedFault, Xid
from schemas.incidents import Incident, Resolution

REFRESH_S = 300


@dataclass
class Event:
    at_ms: int


@dataclass
class WindowClosed(Event):
    window: Window
    # Every `REFRESH_S`, when open incidents get fresh figures.
    refresh: bool
    # A recording has ended, so no later refresh will come.
    is_last: bool = False


@dataclass
class TimePassed(Event):
    """Once a window, whether or not there were samples."""


@dataclass
class Resumed(Event):
    """The stored incidents have been loaded, and may include some that a detector's state doesn't know."""


@dataclass
class Finished(Event):
    """A recording has ended."""


@dataclass
class GpusReleased(Event):
    """These GPUs are about to leave their run or, for any other reason, the fleet."""

    gpus: Sequence[Gpu]
    slots: Ints | slice
    # None where they have only been missing for long, which ends no fault.
    reason: Resolution | None


@dataclass
class RunEnded(Event):
    """Comes before its GPUs are released."""

    gpus: Sequence[Gpu]


@dataclass
class RunMeasured(Event):
    """Follows `RunEnded`, for a run that was seen from start to end and says something of its workload."""

    gpus: Sequence[Gpu]
    duration_s: float


@dataclass
class NodeEvent(Event):
    node: Node


@dataclass
class XidLogged(NodeEvent):
    line: Xid
    logged_ms: int
    seq: int
    # Whom the line's process belonged to, where the collector knew.
    culprit: Allocation | None


@dataclass
class FaultLogged(NodeEvent):
    line: LoggedFault
    logged_ms: int
    seq: int


@dataclass
class Rebooted(NodeEvent):
    pass


@dataclass
class InventoryChanged(NodeEvent):
    pass


@dataclass
class StatusReported(NodeEvent):
    """While a collector has problems, it reports them about every minute."""


@dataclass
class BacklogArrived(NodeEvent):
    """The node's collector turns out to have been running for longer than was known."""


@dataclass
class NodeRemoved(NodeEvent):
    pass


@dataclass
class NodeRenamed(Event):
    """Its incidents already have the new name."""

    old: str
    new: str


@dataclass
class ClusterReported(Event):
    pass


@dataclass
class ObjectChanged(Event):
    before: FleetObject | None
    after: FleetObject | None


@dataclass
class TroubleSeen(Event):
    """Another detector's finding, before it is grouped."""

    incident: Incident


@dataclass
class FoundFleetWide(Event):
    incident: Incident
