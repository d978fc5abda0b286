"""What the pipeline hands over to be stored, and what it needs back to take over a cluster."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import asdict

from schemas.cluster import FleetObject
from schemas.errors import UserError
from schemas.events import GpuInfo, SourceStatus
from schemas.goodput import RunTime, WindowLosses
from schemas.incidents import Change, Incident, Severity
from schemas.ledger import LedgerDelta, PoolChange
from schemas.metric_history import MetricStep
from schemas.nodes import NodeObserved
from schemas.runs import Attempt
from schemas.usage import PackedUsage


class Level(Struct, frozen=True):
    """A learned mean, how much observation stands behind it, and the mean distance from it."""

    mean: float
    learned_s: float
    deviation: float = 0.0


class PastRun(Struct, frozen=True):
    duration_s: float
    peak_memory_mib: float | None


PEAK_DAYS = 28


class DayPeaks(Struct, frozen=True, array_like=True):
    """The most that a workload needed on one day in UTC. Readings are those of its busiest GPU."""

    # Since 1970.
    day: int
    # The time of its GPUs and of its runs, where all of a run had readings, and the time in which any worked.
    gpu_s: float
    run_s: float
    worked_s: int
    memory_mib: float
    # 0 where it is unknown.
    card_mib: float
    utilization_pct: int
    # The larger of SM and DRAM activity, or utilisation where there is no SM activity.
    load_pct: int
    # In one run: the GPUs that were allocated to it, and those that worked or held memory.
    gpus: int
    used_gpus: int
    # Whether it was allocated only part of a GPU.
    divided: bool
    # Until the day is over, the seconds at each level.
    utilization_s: tuple[int, ...] = ()
    load_s: tuple[int, ...] = ()


class Baseline(Struct, frozen=True):
    workload: str
    model: str
    used_ms: int
    levels: dict[str, Level]
    # For each quantity, 24 weekday hours and then 24 weekend hours, in UTC.
    hours: dict[str, tuple[Level, ...]] = {}
    # Oldest first.
    runs: tuple[PastRun, ...] = ()
    peaks: tuple[DayPeaks, ...] = ()
    # In place of `hours`, whose 192 levels take a large cluster seconds to store. Only the detectors read it.
    packed_hours: bytes = b""


class NodeGpus(NamedTuple):
    """Every GPU that a node has from `at_ms` on. A node that has left has none."""

    node: str
    at_ms: int
    gpus: tuple[GpuInfo, ...]
    # None unless it was seen to restart.
    booted_ms: int | None


class Output(Struct):
    """What the pipeline has produced since it was last asked."""

    changes: list[Change] = []
    # The latest state of each incident that moved at all, by id. A growing loss is no `Change`.
    incidents: dict[str, Incident] = {}
    ledger: list[LedgerDelta] = []
    # Each node's `booked_until`; None forgets a node.
    cursors: dict[str, int | None] = {}
    # Pods, nodes and the like that changed, by key; None for one that is gone.
    objects: dict[str, FleetObject | None] = {}
    # In the order of the log. An entry may merely repeat what is stored.
    inventories: list[NodeGpus] = []
    # In the order of the log. An entry may merely repeat what is stored.
    nodes: list[NodeObserved] = []
    # These come only with `cursors`. An entry may merely repeat what is stored.
    pool_changes: list[PoolChange] = []
    # These come only with `cursors`: the ledger's time by run, and what was lost of it, oldest first.
    run_times: list[RunTime] = []
    losses: list[WindowLosses] = []
    # About once a minute of the log. It replaces the last.
    usage: PackedUsage | None = None
    # Oldest first. An entry may merely repeat what is stored.
    metric_steps: list[MetricStep] = []
    # The attempts that changed, by id; None for one that was another run under an earlier name.
    attempts: dict[str, Attempt | None] = {}

    def __bool__(self) -> bool:
        booked = self.ledger or self.cursors or self.losses or self.metric_steps or self.attempts
        return bool(self.incidents or booked or self.objects or self.inventories or self.nodes or self.usage)

    def then(self, later: "Output") -> "Output":
        """Both as one. Lists are joined, and of anything else the later one counts."""
        both = Output()
        for name, own in asdict(later).items():
            before = getattr(self, name)
            value = before + own if isinstance(own, list) else before | own if isinstance(own, dict) else own
            setattr(both, name, value or before)
        return both


class Checkpoint(NamedTuple):
    """Detector state and baselines as they stood just before the record at `offset`."""

    offset: int
    snapshot: bytes
    baselines: list[Baseline]


class DeadLetter(NamedTuple):
    offset: int
    reason: str
    value: bytes


class Commit(NamedTuple):
    """Everything that the records from `from_offset` up to `to_offset` led to."""

    cluster: str
    epoch: int
    from_offset: int
    to_offset: int
    # The timestamp of the record before `to_offset`, by which a recreated topic is recognised.
    last_time_ms: int | None
    output: Output
    dead_letters: list[DeadLetter]
    checkpoint: Checkpoint | None
    # Whether the log is in real time and is expected to go on. None leaves what is stored.
    live: bool | None = None
    # Its changes are as old as their times say, though the cluster has no live log.
    is_dated: bool = False
    # How many `AccountsCommit`s this owner has made, if this one goes on from them.
    accounts_commits: int = 0


class AccountsCommit(NamedTuple):
    """The ledger, goodput, usage and history of records that a `Commit` has already covered.

    They take seconds to write in a large cluster, so they have a fence of their own and hold up no `Commit`.
    """

    cluster: str
    epoch: int
    # How many of these the owner has made before.
    number: int
    to_offset: int
    output: Output
    checkpoint: Checkpoint | None


class Lag(NamedTuple):
    cluster: str
    epoch: int
    records: int


class Blindness(NamedTuple):
    """A report that samples arrive but aren't evaluated. It becomes an `evaluation_failing` incident."""

    severity: Severity
    summary: str
    action: str
    # Empty for the whole cluster.
    nodes: tuple[str, ...] = ()


class Claim(NamedTuple):
    epoch: int
    offset: int
    last_time_ms: int | None
    open_incidents: list[Incident]
    objects: list[FleetObject]
    cursors: dict[str, int]
    checkpoint: Checkpoint
    live: bool = False
    # Those that the pipeline resolved as `recovered` in the log's last day, which it may reopen.
    recent_incidents: Sequence[Incident] = ()
    # The UUIDs that each node last listed.
    gpus_by_node: Mapping[str, Sequence[str]] = {}
    # Those that the pipeline still follows, oldest first.
    attempts: Sequence[Attempt] = ()


class FencedError(Exception):
    """The cluster has another owner, or this commit has landed before. Drop all state and claim again."""


class StoreUnavailableError(UserError):
    """The database failed. A service backs off and claims again, since the commit's fate is unknown."""


class Store(Protocol):
    def claim(self, cluster: str) -> Claim:
        """Become the cluster's only writer."""

    def owns(self, cluster: str, epoch: int) -> bool:
        """Whether nobody has claimed the cluster since `epoch`."""

    def commit(self, commit: Commit) -> None:
        """Write all of it or none of it."""

    def commit_accounts(self, commit: AccountsCommit) -> None:
        """Write all of it or none of it. Meanwhile another thread may `commit` an output with no accounts."""

    def report(self, lags: Sequence[Lag]) -> None:
        """Record that these clusters are being read, to distinguish a quiet cluster from a dead worker."""

    def report_blindness(self, cluster: str, blindness: Blindness | None) -> None:
        """Open or update the cluster's `evaluation_failing` incident. None resolves it."""

    def report_source(self, status: SourceStatus, cluster: str | None = None) -> None:
        """Open or resolve the `source_failing` incident of a whole source, or of one cluster in it."""
