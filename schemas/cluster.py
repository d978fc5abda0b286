"""The cluster's objects as Kubernetes or Slurm has them, and the problems that node collectors report."""

import zlib
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct

from schemas.clock import MAX_TIME_MS

WorkloadClass = Literal["training", "inference", "batch", "interactive", "unknown"]
ProblemKind = Literal[
    "gpu_lost",
    "gpu_hung",
    "gpu_unreadable",
    "no_gpus",
    "driver_missing",
    "driver_mismatch",
    "driver_hung",
    "driver_released",
    "exporter_unreachable",
    "earlier_xid",
    "kernel_log_unreadable",
    "kernel_log_overrun",
    "bindings_unreadable",
    "operator_unwatched",
    "utilization_unknown",
    "spool_full",
    "spool_unwritable",
    "topic_keeps_node_time",
    "stopped",
    "driver_starting",
    "driver_not_loaded",
    "library_missing",
    "fabric_log_unreadable",
]
GPU_PROBLEMS = ("gpu_lost", "gpu_hung", "gpu_unreadable")
DRIVER_PROBLEMS = ("driver_missing", "driver_mismatch", "driver_hung", "no_gpus", "driver_not_loaded")
# The GPUs may be well, and only the collector can't see them.
BLIND_PROBLEMS = ("exporter_unreachable", "library_missing")
# No readings are expected for now.
PAUSED_PROBLEMS = ("driver_released", "driver_starting", "stopped")
# What a source goes without by design. With `exporter` it has only an exporter's fields, and no processes.
Limit = Literal["exporter", "no_kernel_log"]
Sharing = Literal["none", "time_slicing", "mps", "mig", "vgpu"]
MAX_BUCKETS = 4096
RESTATE_CLUSTER_MS = 300_000
# The longest that a healthy sender is quiet, with time for the worker to store what it says.
STALE_CLUSTER_MS = RESTATE_CLUSTER_MS + 120_000
# A cluster has one watcher, whichever command runs it.
WATCHER_NAME = "collect-cluster"
# How a selector names a node's own name, which no label can be called.
NODE_NAME_KEY = "$name"
CORDONED = "It is cordoned."
# It begins a Slurm node's reason and a Node condition's message, and is followed by the repair's id.
REPAIR_MARK = "warpvane/repair"
SLURM_GPU = "gres/gpu"
# Why a Slurm job waits: for its turn, for a limit, for nodes that are out of service or reserved, because
# it is meant to, or for a person to correct something.
SlurmWait = Literal["demand", "quota", "nodes", "held", "stuck"]


class Problem(Struct, frozen=True, omit_defaults=True):
    kind: ProblemKind
    detail: str
    gpu: str = ""


class _Object(Struct, frozen=True, omit_defaults=True, kw_only=True, tag_field="kind"):
    KIND: ClassVar[str]
    name: str
    namespace: str = ""

    @property
    def key(self) -> str:
        return f"{self.KIND}/{self.namespace}/{self.name}"


class VirtualGpu(Struct, frozen=True):
    """The real GPU that HAMi or Volcano gave a pod, which kubelet's device ids don't tell."""

    uuid: str
    memory_mib: Annotated[int, Meta(ge=0, le=2**40)]
    cores_pct: Annotated[int, Meta(ge=0, le=2**40)]


class Requirement(Struct, frozen=True, omit_defaults=True):
    """Of a node's label, with Kubernetes's operators."""

    key: str
    operator: str = "In"
    values: tuple[str, ...] = ()


class Taint(Struct, frozen=True, omit_defaults=True):
    key: str
    value: str = ""
    effect: str = "NoSchedule"


class Toleration(Struct, frozen=True, omit_defaults=True):
    """An empty key or effect matches all, and so does a value of None."""

    key: str = ""
    value: str | None = None
    effect: str = ""


class Constraints(Struct, frozen=True, omit_defaults=True):
    """A node must meet every requirement of one of `terms`, and have no taint that isn't tolerated."""

    terms: tuple[tuple[Requirement, ...], ...] = ((),)
    tolerations: tuple[Toleration, ...] = ()


class Scaling(Struct, frozen=True):
    """What an autoscaler last said about a waiting pod."""

    state: Literal["adding", "failed", "at_max", "declined"]
    message: str


class Refusal(Struct, frozen=True):
    """A workload whose pods a ResourceQuota keeps from being made. `requests` are one pod's."""

    namespace: str
    workload: str
    since_ms: int
    requests: dict[str, float]
    reason: str
    # The object that tried to make them, such as a ReplicaSet, and its owners as a pod would have them.
    maker_kind: str = ""
    maker: str = ""
    uid: str = ""
    owner_kind: str = ""
    cron_run: str = ""


class SlurmJob(Struct, frozen=True, omit_defaults=True):
    """What a Slurm job has that a pod hasn't."""

    # As the job's cgroup may name it. An array's task has a number of its own.
    ids: tuple[str, ...] = ()
    partition: str = ""
    qos: str = ""
    # Those that it holds on this node, by Slurm's indexes.
    gpus: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    started_ms: int = 0
    ended_ms: int = 0
    # The rest are reported only while it waits.
    wait: SlurmWait | None = None
    # It needs `requests` so many times over, and with `spread` each on another node.
    parts: Annotated[int, Meta(ge=1, le=2**32)] = 1
    spread: bool = False
    # How many jobs it stands for: an array's tasks that may start, or like jobs further down the queue.
    jobs: Annotated[int, Meta(ge=1, le=2**40)] = 1
    # How many of an array's tasks have yet to start.
    tasks_left: int = 0
    # Since when it had waited for GPUs, once it has started.
    queued_ms: int = 0
    # Once it has ended: its first few hundred nodes, and the one that Slurm blames, which 22.05 doesn't say.
    nodes: tuple[str, ...] = ()
    failed_node: str = ""


class SlurmNode(Struct, frozen=True, omit_defaults=True):
    # What Slurm's commands call it. Its collector may add a domain to that.
    name: str = ""
    partitions: tuple[str, ...] = ()
    # As in MIXED+DRAIN.
    state: str = ""
    # Why it is drained or down.
    reason: str = ""

    @property
    def in_words(self) -> str:
        return f'{self.state} ("{self.reason}")' if self.reason else self.state


class Pod(_Object, frozen=True, kw_only=True, tag="pod"):
    """A pod that asks for GPUs. `workload` is its top owner, and `run` is shared by ranks alone.

    With `slurm`, it is a Slurm job's part on one node, and its namespace is the account. The first part
    is named after the run, and is all that there is of a job that waits or has ended.
    """

    KIND = "pod"
    uid: str
    state: Literal["waiting", "starting", "running", "finished"]
    workload: str
    run: str
    owner_kind: str = ""
    workload_class: WorkloadClass = "unknown"
    team: str = ""
    node: str = ""
    priority: int = 0
    created_ms: int = 0
    requests: dict[str, float] = {}
    virtual_gpus: tuple[VirtualGpu, ...] = ()
    # The Volcano PodGroup or Kueue pod group that it is scheduled with.
    pod_group: str = ""
    # Why the pod waits or hasn't started.
    reason: str = ""
    restarts: int = 0
    exit_reason: str = ""
    exit_code: int | None = None
    user: str = ""
    cost_centre: str = ""
    # These three are reported only while the pod waits.
    constraints: Constraints = Constraints()
    gated: bool = False
    scaling: Scaling | None = None
    # Under a CronJob, the name of its Job.
    cron_run: str = ""
    slurm: SlurmJob | None = None
    # When it was given its node or last restarted, and when it last exited.
    started_ms: int = 0
    exited_ms: int = 0
    # What Kubernetes says of an eviction. It is never the program's output.
    exit_detail: str = ""
    # Its deletion was asked for while it still ran.
    deleted: bool = False

    @property
    def is_held(self) -> bool:
        """Whether it is a Slurm job that is meant to wait, and so is no demand."""
        return self.slurm is not None and self.slurm.wait == "held"


class QueuedWork(_Object, frozen=True, kw_only=True, tag="queued"):
    """A Volcano PodGroup or a Kueue Workload. One that waits often has no pods yet."""

    KIND = "queued"
    scheduler: Literal["volcano", "kueue"]
    state: Literal["waiting", "running", "finished"]
    workload: str
    queue: str = ""
    priority_class: str = ""
    created_ms: int = 0
    requests: dict[str, float] = {}
    reason: str = ""
    priority: int | None = None
    uid: str = ""
    # As a pod's, but empty where nothing controls it.
    owner_kind: str = ""
    cron_run: str = ""
    # Deactivated in Kueue. It counts as finished, since it neither waits nor runs.
    held: bool = False

    @property
    def key(self) -> str:
        return f"{self.scheduler}/{self.namespace}/{self.name}"


class Closing(Struct, frozen=True, omit_defaults=True):
    """Who closed a node to new work, how and when, as far as its scheduler says."""

    # Slurm's user, or the program that Kubernetes lists as the field's manager.
    by: str = ""
    how: str = ""
    at_ms: Annotated[int, Meta(ge=0, le=MAX_TIME_MS)] = 0
    # A `program`, such as an autoscaler or a health check, may know of no fault, or have told nobody of it.
    # A `repairer` taints a node because it has failed.
    origin: Literal["person", "program", "repairer"] = "person"


class ClusterNode(_Object, frozen=True, kw_only=True, tag="node"):
    KIND = "node"
    state: Literal["ready", "not_ready", "cordoned"]
    pool: str = ""
    instance_type: str = ""
    capacity_type: Literal["on_demand", "spot", "reserved"] = "on_demand"
    gpu_model: str = ""
    sharing: Sharing = "none"
    advertised: dict[str, float] = {}
    # Only those that waiting pods have selected on. None is unknown.
    labels: dict[str, str] | None = None
    # Those that keep pods away.
    taints: tuple[Taint, ...] = ()
    # CPUs in cores and memory in bytes.
    allocatable: dict[str, float] = {}
    uid: str = ""
    slurm: SlurmNode | None = None
    # Also set on a node that Slurm itself has drained or set down, which is `not_ready`.
    closing: Closing | None = None

    @property
    def is_closed(self) -> bool:
        """Whether it takes no work until it is uncordoned or resumed."""
        return self.state == "cordoned" or self.closing is not None


class Watcher(_Object, frozen=True, kw_only=True, tag="watcher"):
    """When `collect-cluster` last reported the whole cluster, by its own clock, and what it couldn't read."""

    KIND = "watcher"
    state: Literal["ok"]
    stated_ms: Annotated[int, Meta(ge=0, le=MAX_TIME_MS)]
    # Which of "volcano", "kueue", "events" and "slurm" are there but can't be read.
    unread: tuple[str, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    scheduler: Literal["kubernetes", "slurm"] = "kubernetes"


class NodeCollector(_Object, frozen=True, kw_only=True, tag="collector"):
    """A node's last `Status`."""

    KIND = "collector"
    state: Literal["ok", "impaired"]
    problems: tuple[Problem, ...] = ()
    limits: tuple[Limit, ...] = ()


WatchedObject = Pod | QueuedWork | ClusterNode | Watcher
FleetObject = WatchedObject | NodeCollector


class ClusterState(Struct, frozen=True, tag_field="type", tag="cluster_state"):
    """Every object whose key hashes to `bucket`. One that isn't listed no longer exists."""

    bucket: Annotated[int, Meta(ge=0)]
    buckets: Annotated[int, Meta(ge=1, le=MAX_BUCKETS)]
    objects: tuple[WatchedObject, ...]

    def __post_init__(self) -> None:
        if MAX_BUCKETS % self.buckets or self.bucket >= self.buckets:
            raise ValueError("buckets must be a power of two, and bucket less than it")


def is_slurm(objects: Iterable[FleetObject]) -> bool:
    return any(isinstance(each, Watcher) and each.scheduler == "slurm" for each in objects)


def bucket_of(key: str, buckets: int = MAX_BUCKETS) -> int:
    return zlib.crc32(key.encode()) % buckets
