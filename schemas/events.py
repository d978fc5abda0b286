"""Messages on `warpvane.telemetry.<cluster>`.

Inventory, bindings and boots are state snapshots: each is complete for its node, so the next one
makes up for a lost message. Readers ignore fields and metrics that they don't know.
"""

import struct
from collections.abc import Iterable, Iterator
from math import nan
from operator import gt
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from schemas.clock import DAY_MS, HOUR_MS
from schemas.cluster import ClusterState, Limit, Problem, WorkloadClass
from schemas.servers import Counted
from schemas.text import MAX_NAME_CHARS, qualified

SCHEMA_VERSION = 1
MAX_MESSAGE_BYTES = 1_000_000
MAX_GPUS_PER_NODE = 128
# No card has more than seven today.
MAX_SLICES_PER_GPU = 16
MAX_XID_TEXT_CHARS = 400
MAX_METRICS = 256
MAX_READINGS_PER_BLOCK = 600
# So many fit in one message, even with the longest names.
MAX_ENGINES_PER_MESSAGE = 100
# Starts the `collector_run` of a relay, which reports many nodes from Prometheus and runs on none of them.
RELAY_RUN_PREFIX = "prometheus-"

# An idle GPU that holds a context reads 0 to 2%. The ledger, the detectors and the file readers
# must agree on where work begins.
IDLE_UTILIZATION_PCT = 2.0
# A CUDA context takes at least the first of these. The second is above what a display or a daemon takes.
CONTEXT_MIB, HELD_MIB = 200, 2048
# What a GPU with no process at all may read.
EMPTY_MIB = 32
# With samples further apart than this, a few unlucky ones would make an alert. A minute, and jitter.
SPARSE_INTERVAL_MS = 65_000
# A node that is silent for longer has left the fleet, and its capacity ended with its last sample.
NODE_GONE_MS = 7 * DAY_MS

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"^[^\x00-\x1f]*(?!\n)$")]
GpuIds = Annotated[tuple[str, ...], Meta(max_length=MAX_GPUS_PER_NODE)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
IntervalMs = Annotated[int, Meta(ge=1, le=HOUR_MS)]
AgeMs = Annotated[int, Meta(ge=0, le=3650 * DAY_MS)]
ReadingAges = Annotated[tuple[AgeMs, ...], Meta(max_length=MAX_READINGS_PER_BLOCK)]
MetricNames = Annotated[tuple[str, ...], Meta(max_length=MAX_METRICS)]
BatchMs = Literal[0, 10_000, 15_000, 20_000, 30_000, 60_000]
Label = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
Amount = Annotated[float, Meta(ge=0, le=2**62)]
PciAddress = Annotated[str, Meta(pattern=r"^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}(?!\n)$")]
XidKind = Literal["xid", "sxid"]
LoggedFaultKind = Literal[
    "init_failed",
    "driver_unfit",
    "bar_unassigned",
    "power_cable_missing",
    "held_by_other_driver",
    "pcie_fatal",
    "pcie_non_fatal",
    "nvlink_discovery",
    "version_mismatch",
    "old_library",
    "fabric_link_failed",
    "fabric_switch_failed",
    "fabric_manager_version",
    "fabric_manager_down",
    "fabric_multicast",
    "hardware_error",
    "bad_pages",
    "over_temperature",
    "lost_from_bus",
    "reset_failed",
    "ring_timeout",
    "page_fault",
]


class GpuInfo(Struct, frozen=True, omit_defaults=True):
    """One GPU. `id` is how the node's other events name it: its UUID wherever that is known."""

    id: Name
    index: Annotated[int, Meta(ge=0, le=65_535)] | None = None
    uuid: Name | None = None
    model: Name | None = None
    pci: PciAddress | None = None
    serial: Name | None = None
    # The N of /dev/nvidiaN, which is not the index.
    minor: Count | None = None
    memory_total_mib: Count | None = None
    driver: Name | None = None
    vbios: Name | None = None
    nvlink_domain: Name | None = None


class Binding(Struct, frozen=True, omit_defaults=True):
    """The GPUs allocated to one run on one node. `run` is unique in the cluster; `workload` outlives it.

    For a pod, the cluster's state supplies the run, workload, team and class once it is known.
    """

    run: Annotated[str, Meta(min_length=1)]
    gpus: GpuIds
    workload: str = ""
    namespace: str = ""
    team: str = ""
    workload_class: WorkloadClass = "unknown"
    # The run's share of each of `gpus`. Empty means all of each.
    shares: tuple[Annotated[float, Meta(gt=0, le=1)], ...] = ()
    pod: str = ""
    pod_uid: str = ""
    user: str = ""
    # The run's MIG instances on each of `gpus`, by `Slice.instance`. Empty means none, or unknown.
    instances: tuple[Annotated[tuple[Count, ...], Meta(max_length=MAX_SLICES_PER_GPU)], ...] = ()

    def __post_init__(self) -> None:
        if len(self.shares) not in (0, len(self.gpus)):
            raise ValueError(f"{len(self.shares)} shares for {len(self.gpus)} GPUs")
        if len(self.instances) not in (0, len(self.gpus)):
            raise ValueError(f"{len(self.instances)} lists of instances for {len(self.gpus)} GPUs")


class Process(Struct, frozen=True, omit_defaults=True):
    """`program` is the kernel's short task name. Arguments and environments are never collected."""

    gpu: str
    pid: Count
    program: str = ""
    memory_mib: float | None = None
    utilization_pct: float | None = None


class Slice(Struct, frozen=True, omit_defaults=True):
    """A MIG instance, or a partition of an AMD GPU. `share` is its part of the GPU's compute."""

    gpu: str
    instance: Count
    share: float
    profile: str = ""
    uuids: tuple[str, ...] = ()
    metrics: dict[str, float] = {}


class Port(Struct, frozen=True, omit_defaults=True):
    """An InfiniBand or RoCE port. Counters only rise; one that has hit its ceiling is left out."""

    name: str
    link_layer: str = ""
    state: str = ""
    rate_gbit_s: float | None = None
    counters: dict[str, int] = {}


class _NodeEvent(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    node: Name


class Inventory(_NodeEvent, frozen=True, tag="inventory"):
    """Every GPU of a node."""

    gpus: Annotated[tuple[GpuInfo, ...], Meta(max_length=MAX_GPUS_PER_NODE)]
    # Where it is empty, the node's labels in Kubernetes name the pool.
    pool: str = ""


class Bindings(_NodeEvent, frozen=True, tag="bindings"):
    """Every allocation on a node. A GPU that no binding names is unallocated."""

    bindings: Annotated[tuple[Binding, ...], Meta(max_length=1024)]


class Boot(_NodeEvent, frozen=True, tag="boot"):
    """The node's current boot. A new id means that it has restarted."""

    boot_id: Name


class Sampled(_NodeEvent, frozen=True):
    """What `Samples` and `SampleBlock` have in common."""

    interval_ms: IntervalMs
    gpus: GpuIds
    metrics: MetricNames

    def _check_gpus(self) -> None:
        if len(set(self.gpus)) < len(self.gpus):
            raise ValueError("a GPU is listed twice")


class Samples(Sampled, frozen=True, tag="samples"):
    """One reading of a node's GPUs. `values` holds each GPU's metrics in turn; null is missing."""

    values: list[float | None]
    processes: tuple[Process, ...] = ()
    slices: tuple[Slice, ...] = ()
    # Of the node as a whole: CPU use, free memory and pressure.
    host: dict[str, float] = {}
    ports: tuple[Port, ...] = ()

    def __post_init__(self) -> None:
        if len(self.values) != len(self.gpus) * len(self.metrics):
            raise ValueError(
                f"{len(self.values)} values for {len(self.gpus)} GPUs and {len(self.metrics)} metrics"
            )
        self._check_gpus()

    def as_block(self) -> "SampleBlock":
        # For so few numbers, `struct` takes a quarter of numpy's time.
        layout = f"<{len(self.values)}d"
        try:
            values = struct.pack(layout, *self.values)
        except struct.error:
            values = struct.pack(layout, *[nan if each is None else each for each in self.values])
        return SampleBlock(
            *(self.node, self.interval_ms, self.gpus, self.metrics, values, (0,)),
            *(self.processes, self.slices, self.host, self.ports),
        )


class SampleBlock(Sampled, frozen=True, tag="sample_block"):
    """One or more readings of a node's GPUs, in the form that the pipeline takes.

    The event's time and sequence number are its last reading's, and each earlier reading has the number
    before the next one's. Processes, slices, the host's load and ports are as last read.
    """

    # Little-endian float64, by reading, GPU and metric. NaN is missing.
    values: bytes
    # How long before the last reading each was taken, oldest first.
    ages_ms: ReadingAges = (0,)
    processes: tuple[Process, ...] = ()
    slices: tuple[Slice, ...] = ()
    host: dict[str, float] = {}
    ports: tuple[Port, ...] = ()
    # Its sender keeps readings until the end of each period of this length, so windows must wait as long.
    batch_ms: BatchMs = 0

    def __post_init__(self) -> None:
        gpus, ages_ms = self.gpus, self.ages_ms
        if len(self.values) != 8 * len(ages_ms) * len(gpus) * len(self.metrics):
            raise ValueError(
                f"{len(self.values)} bytes for {len(ages_ms)} readings of "
                f"{len(gpus)} GPUs and {len(self.metrics)} metrics"
            )
        if ages_ms != (0,) and (ages_ms[-1:] != (0,) or not all(map(gt, ages_ms, ages_ms[1:]))):
            raise ValueError("the readings' ages must fall to 0")
        self._check_gpus()

    def split(self) -> Iterator[tuple[int, "SampleBlock"]]:
        """Each reading as a block of its own, with its age. All get the last one's processes."""
        size = len(self.values) // len(self.ages_ms)
        for number, age_ms in enumerate(self.ages_ms):
            values, ports = self.values[number * size : (number + 1) * size], () if age_ms else self.ports
            yield age_ms, replace(self, values=values, ages_ms=(0,), ports=ports)

    def readings(self) -> Iterator[tuple[int, Samples]]:
        """Each reading as version 1 has it, with its age."""
        for age_ms, one in self.split():
            values = [each if each == each else None for (each,) in struct.iter_unpack("<d", one.values)]
            extras = one.processes, one.slices, one.host, one.ports
            yield age_ms, Samples(one.node, one.interval_ms, one.gpus, one.metrics, values, *extras)


def xid_name(kind: XidKind, code: int | str) -> str:
    return f"{'SXid' if kind == 'sxid' else 'Xid'} {code}"


class Xid(_NodeEvent, frozen=True, tag="xid"):
    """An Xid or SXid line, or `count` like ones that followed within `span_ms`."""

    kind: XidKind
    code: Annotated[int, Meta(ge=0, le=999_999)]
    pci: PciAddress
    text: Annotated[str, Meta(max_length=MAX_XID_TEXT_CHARS)] = ""
    pid: Count | None = None
    process: Name | None = None
    uuid: Name | None = None
    count: Annotated[int, Meta(ge=1, le=2**40)] = 1
    span_ms: Annotated[int, Meta(ge=0, le=HOUR_MS)] = 0
    # Together these tell a line that was read twice from one that the driver printed twice.
    boot_id: Name | None = None
    log_seq: Count | None = None
    # False for a line from a log with no dates: it can't be tied to the workload of that moment.
    dated: bool = True
    # Written to the kernel log from user space, so a drill or a forgery.
    injected: bool = False
    # What the process belonged to, where the collector had seen it.
    binding: Binding | None = None


class LoggedFault(_NodeEvent, frozen=True, tag="logged_fault"):
    """A fault that has no Xid. The fields that it shares with `Xid` mean the same."""

    kind: LoggedFaultKind
    # The GPUs that it is on. Empty where it is on the node as a whole, or the line doesn't say.
    pci: Annotated[tuple[PciAddress, ...], Meta(max_length=MAX_GPUS_PER_NODE)] = ()
    detail: Annotated[str, Meta(max_length=MAX_XID_TEXT_CHARS)] = ""
    # The fault has ended: Fabric Manager runs again, or the driver has been loaded anew.
    over: bool = False
    count: Annotated[int, Meta(ge=1, le=2**40)] = 1
    span_ms: Annotated[int, Meta(ge=0, le=HOUR_MS)] = 0
    boot_id: Name | None = None
    log_seq: Count | None = None
    dated: bool = True
    injected: bool = False
    # Whose driver the lines show the GPUs to have, such as "AMD". Empty leaves it to the node's inventory.
    vendor: Annotated[str, Meta(max_length=MAX_NAME_CHARS)] = ""


class Status(_NodeEvent, frozen=True, tag="status"):
    """Every problem that a node's collector has at present.

    The absence of a problem is no proof of health.
    """

    problems: Annotated[tuple[Problem, ...], Meta(max_length=512)]
    # What its source goes without by design, which is no problem.
    limits: Annotated[tuple[Limit, ...], Meta(max_length=16)] = ()


class SourceStatus(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="source_status"):
    """Whether a relay can read its source. While it has a problem, the silence of its nodes means nothing."""

    # Tells one source from another, and holds no secret.
    source: Name
    problem: Annotated[str, Meta(max_length=1000)] = ""


class Target(Struct, frozen=True, omit_defaults=True, order=True):
    """Whose counters these are: a pod's, a Slurm job's, or else those of the only run on a node."""

    namespace: Label = ""
    pod: Label = ""
    slurm_job: Label = ""
    node: Label = ""


class Engine(Struct, frozen=True, omit_defaults=True):
    """What one engine or model of a server, or one named counter, did in the `span_ms` before the event.

    One whose counters are missing or were reset is left out. Null is unknown.
    """

    target: Target
    # The address that was scraped, and the model and engine there, or the name of the counter.
    instance: Label
    name: Label
    server: Label
    counted: Counted
    span_ms: Annotated[int, Meta(ge=1, le=HOUR_MS)]
    moved: bool
    # False until it has counted anything since it started.
    has_worked: bool = True
    # The tokens or inferences that it put out in that time, and the prompt tokens that it took in.
    output: Amount | None = None
    input: Amount | None = None
    # Requests, and the KV cache's use from 0 to 1, at the end of that time.
    running: Amount | None = None
    waiting: Amount | None = None
    cache_share: Amount | None = None
    preemptions: Amount | None = None

    @property
    def replica(self) -> str:
        target = self.target
        return qualified(target.namespace, target.pod) if target.pod else self.instance or target.node

    @property
    def requests(self) -> float | None:
        return self.waiting if self.running is None else self.running + (self.waiting or 0)


class Progress(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="progress"):
    """Workloads' own counters. They belong to no node, so another sender than the GPUs' may send them."""

    engines: Annotated[tuple[Engine, ...], Meta(max_length=MAX_ENGINES_PER_MESSAGE)]


class RecordingEnded(Struct, frozen=True, tag_field="type", tag="recording_ended"):
    """Nothing follows, so the last windows may close without a later record to move the clock."""


# Unlike a state snapshot, a log line is sent once, so none may be dropped in favour of a later one.
LogLine = Xid | LoggedFault
NodeEvent = Samples | SampleBlock | Inventory | Bindings | Boot | LogLine | Status
Event = NodeEvent | ClusterState | SourceStatus | Progress | RecordingEnded


class Message(Struct, frozen=True, omit_defaults=True):
    """One record's value. The event happened `age_ms` before the record's timestamp."""

    v: Literal[1]
    collector_run: Name
    seq: Count
    age_ms: AgeMs
    event: Event
    # The sender's monotonic clock at the event, which shows up a request that a frozen broker took late.
    mono_ms: Count | None = None


def is_relay(collector_run: str) -> bool:
    return collector_run.startswith(RELAY_RUN_PREFIX)


class Record(NamedTuple):
    time_ms: int
    message: Message


class Timed(NamedTuple):
    time_ms: int
    event: Event
    age_ms: int = 0


def as_recording(events: Iterable[Timed], collector_run: str) -> Iterator[Record]:
    """Number events that carry their own times, and mark their end."""
    seq, time_ms = -1, 0
    for time_ms, event, age_ms in events:
        seq += len(event.ages_ms) if type(event) is SampleBlock else 1
        yield Record(time_ms, Message(1, collector_run, seq, age_ms, event))
    yield Record(time_ms, Message(1, collector_run, max(seq, 0) + 1, 0, RecordingEnded()))


def as_version_1(record: Record) -> list[Record]:
    """The record itself, or one for each reading of a block."""
    time_ms, message = record
    if not isinstance(block := message.event, SampleBlock):
        return [record]
    records = []
    for seq, (age_ms, event) in enumerate(block.readings(), message.seq + 1 - len(block.ages_ms)):
        mono_ms = None if message.mono_ms is None else max(message.mono_ms - age_ms, 0)
        own = replace(message, seq=max(seq, 0), age_ms=message.age_ms + age_ms, event=event, mono_ms=mono_ms)
        records.append(Record(time_ms, own))
    return records
