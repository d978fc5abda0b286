"""The API's models of clusters, pools, nodes, GPUs and work. None means unknown."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from schemas.cluster import WorkloadClass
from schemas.incidents import Severity
from schemas.ledger import Source

UnitKind = Literal["full", "mig", "time_sliced"]
UnitState = Literal["free", "idle", "running", "warm", "contended", "unknown", "unavailable"]
Basis = Literal["sm_activity", "utilization"]
WorkKind = Literal["pod", "volcano", "kueue", "refused", "run"]
WorkState = Literal["waiting", "held", "running", "done"]
Minutes = tuple[float | None, ...]


# The classes' names and docstrings in this file are published in /openapi.json.
class Mark(Struct, frozen=True, gc=False):
    """An open incident."""

    # Empty for one that the caller can't open.
    id: str
    kind: str
    severity: Severity
    # Whether another incident explains it.
    is_symptom: bool


class Occupant(Struct, frozen=True, gc=False):
    namespace: str
    workload: str
    run: str
    pod: str
    team: str
    workload_class: WorkloadClass


class Unit(Struct, frozen=True, gc=False):
    """What can be allocated: a full GPU, a MIG slice or a time slice."""

    kind: UnitKind
    # `idle` is held with no compute in the last minute. A part of a GPU is `warm` from 85 to 95%, and
    # `contended` above that. `unknown` has no reading, and `unavailable` can't take work.
    state: UnitState
    # Of the physical GPU.
    share: float
    # A MIG slice's own. A time slice has its whole GPU's.
    activity_pct: float | None
    memory_used_mib: float | None
    # Only a MIG slice that is itself time-sliced has several.
    occupants: tuple[Occupant, ...]
    # Set once it has been allocated with no compute for ten minutes.
    idle_since: datetime | None
    profile: str = ""
    # Whether its run has an open hang, so that its activity is no work.
    hung: bool = False


class Gpu(Struct, frozen=True, gc=False):
    cluster: str
    pool: str
    project: str
    node: str
    id: str
    index: int | None
    model: str
    kind: UnitKind
    # The mean of its last whole minute, and which metric that is.
    activity_pct: float | None
    basis: Basis
    utilization_pct: float | None
    memory_used_mib: float | None
    memory_total_mib: float | None
    temperature_c: float | None
    power_w: float | None
    usd_per_hour: float
    priced: bool
    units: tuple[Unit, ...]
    incidents: tuple[Mark, ...]


class Node(Struct, frozen=True, gc=False):
    cluster: str
    pool: str
    project: str
    name: str
    state: Literal["ready", "not_ready", "cordoned", "silent", "no_collector"]
    nvlink_domain: str
    instance_type: str
    capacity: str
    # What its collector can't see.
    problems: tuple[str, ...]
    gpus: tuple[Gpu, ...]
    incidents: tuple[Mark, ...]
    # In Slurm's words, with the reason for a drain.
    slurm_state: str = ""


class Workload(Struct, frozen=True, gc=False):
    """What one workload holds in one pool. `gpus` is the sum of its shares."""

    cluster: str
    pool: str
    project: str
    namespace: str
    workload: str
    team: str
    workload_class: WorkloadClass
    units: int
    gpus: float
    usd_per_hour: float
    # Means by share. `minutes` is the activity of the last ten, oldest first, up to `minutes_end`.
    activity_pct: float | None
    basis: Basis
    utilization_pct: float | None
    minutes: Minutes
    minutes_end: datetime
    # Whether others share its GPUs in time, so that the readings are not its alone.
    shared: bool
    memory_used_mib: float | None
    idle_units: int
    idle_usd_per_hour: float
    idle_since: datetime | None
    hung_units: int = 0


class Work(Struct, frozen=True, kw_only=True, gc=False):
    """A pod, a queue's entry, or a run outside Kubernetes."""

    cluster: str
    # Waiting work is counted in one pool that could take it: one where its workload already runs, or else its
    # namespace, or else the one with the most fitting nodes. None if no pool could take it.
    pool: str | None
    project: str
    kind: WorkKind
    namespace: str
    name: str
    workload: str
    state: WorkState
    uid: str = ""
    owner_kind: str = ""
    team: str = ""
    workload_class: WorkloadClass = "unknown"
    node: str = ""
    priority: int | None = None
    requests: dict[str, float] = {}
    since: datetime | None = None
    # The scheduler's or the container's own words.
    reason: str = ""
    restarts: int = 0
    # A Slurm array stands for its waiting tasks, and a job in a long queue for like ones behind it.
    jobs: int = 1
    exit_code: int | None = None
    activity_pct: float | None = None
    idle_since: datetime | None = None
    hung: bool = False
    queue: str = ""
    # The rest is for work that waits. Its place in the pool's line is by priority, and then by age.
    position: int | None = None
    # It stops growing when its cluster goes stale.
    waited_s: int | None = None
    # Pools that could also take it. It is not in their counts.
    other_pools: tuple[str, ...] = ()
    cause: str = ""
    detail: str = ""


class Resource(Struct, frozen=True, omit_defaults=True):
    name: str
    used: float
    total: float
    # What one of it is, where that is not a whole GPU.
    unit: str = ""


class Accumulated(Struct, frozen=True):
    total_usd: float
    source: Source
    currency: str
    other_currencies: dict[str, float] = {}


class Pool(Struct, frozen=True):
    cluster: str
    name: str
    project: str
    models: tuple[str, ...]
    nodes: int
    gpus: int
    units: int
    allocated_units: int
    idle_units: int
    running: int
    waiting: int
    activity_pct: float | None
    usd_per_hour: float
    cost: Accumulated
    resources: tuple[Resource, ...]
    warnings: tuple[str, ...]


class Cluster(Struct, frozen=True):
    name: str
    platform: Literal["kubernetes", "slurm", "servers"]
    # The time of the GPUs' readings.
    as_of: datetime | None
    stale: bool
    # One whose data ends a day before the newest is shown only when it is asked for by name.
    ended: bool
    projects: tuple[str, ...]
    gpus: int
