"""What each GPU of a cluster is doing now, and the packed form in which that is stored."""

from typing import NamedTuple

from msgspec import Raw, Struct

from schemas.cluster import WorkloadClass
from schemas.events import Process, Slice

USAGE_MINUTES = 10
# Packed percentages are whole tenths, and this stands for one that is missing.
NO_TENTHS = 1001


class AllocatedShare(Struct, frozen=True, array_like=True, gc=False):
    """One run's part of a GPU. Where two of its pods share that GPU, `pod` is the first."""

    namespace: str
    workload: str
    run: str
    pod: str
    share: float
    team: str = ""
    workload_class: WorkloadClass = "unknown"
    # The MIG instances that are allocated to it. Empty where the collector doesn't say.
    instances: tuple[int, ...] = ()


class SliceUsage(Struct, frozen=True, array_like=True, gc=False):
    """A MIG instance's own last minutes, with the meanings that `GpuUsage` gives them."""

    instance: int
    # Of the instance's own compute: SM activity, or else engine activity.
    activity_pct: tuple[float | None, ...] = (None,) * USAGE_MINUTES
    idle_since_ms: int | None = None


class GpuUsage(Struct, frozen=True, gc=False):
    """None is unknown. Times are the log's. A shared GPU's readings belong to no one of its allocations."""

    node: str
    id: str
    index: int | None = None
    model: str = ""
    nvlink_domain: str = ""
    memory_total_mib: float | None = None
    sliced: bool = False
    allocations: tuple[AllocatedShare, ...] = ()
    # Unless this is true, a GPU that lists no allocations may be allocated all the same.
    allocations_known: bool = True
    # When it was last reallocated, or was first seen with these allocations.
    held_since_ms: int | None = None
    # When its node's samples last arrived, and the end of the last window in which it had a reading.
    heard_ms: int | None = None
    measured_ms: int | None = None
    # `USAGE_MINUTES` means up to `minutes_end_ms`, oldest first. None before its last reallocation.
    utilization_pct: tuple[float | None, ...] = (None,) * USAGE_MINUTES
    sm_activity_pct: tuple[float | None, ...] = (None,) * USAGE_MINUTES
    # Any work, a gap in the readings or a reallocation starts it anew. None if it is free or not idle.
    idle_since_ms: int | None = None
    memory_used_mib: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    # As last sampled, with their own metrics.
    slices: tuple[Slice, ...] = ()
    pool: str = ""
    capacity: str = ""
    # One for each of `slices`, in their order.
    slice_usage: tuple[SliceUsage, ...] = ()
    # As last sampled.
    processes: tuple[Process, ...] = ()
    # While it was busy, if it was at all in its last window.
    sm_clock_mhz: float | None = None
    power_limit_w: float | None = None


class FleetUsage(Struct, frozen=True):
    cluster: str
    # The log's time. A worker that is behind stores an old one, so check both against the wall clock.
    at_ms: int
    stored_ms: int
    minutes_end_ms: int
    # By node, then by index.
    gpus: tuple[GpuUsage, ...]
    # By node, the metrics that its last samples had.
    metrics: dict[str, tuple[str, ...]] = {}


class GpuEntry(Struct, frozen=True, array_like=True, gc=False):
    """What is true of a GPU until it or its allocations change. `slot` is its row in the columns."""

    slot: int
    id: str
    index: int | None
    model: str
    nvlink_domain: str
    allocations: tuple[AllocatedShare, ...]
    pool: str = ""
    capacity: str = ""


class SliceTenths(Struct, frozen=True, array_like=True, gc=False):
    """A `SliceUsage` as it is stored."""

    instance: int
    activity_tenths: tuple[int, ...]
    idle_since_ms: int | None


_STORED_KEYS = {"entries_by_node": "rosters", "allocations_known": "holders_known"}


class UsageColumns(Struct, frozen=True, rename=_STORED_KEYS):
    """Stored as MessagePack under zstd. Arrays are little-endian, with a row for each slot."""

    minutes_end_ms: int
    # For each node, its name and its `GpuEntry`s.
    entries_by_node: list[Raw]
    slices: dict[str, tuple[Slice, ...]]
    # uint16, `USAGE_MINUTES` in a row.
    utilization_tenths: bytes
    sm_activity_tenths: bytes
    # One byte each.
    sliced: bytes
    allocations_known: bytes
    # int64, with -1 for missing.
    held_since_ms: bytes
    heard_ms: bytes
    measured_ms: bytes
    idle_since_ms: bytes
    # float32, with NaN for missing.
    memory_total_mib: bytes
    memory_used_mib: bytes
    temperature_c: bytes
    power_w: bytes
    sm_clock_mhz: bytes
    power_limit_w: bytes
    # By node, and by slot.
    processes: dict[str, tuple[Process, ...]]
    slice_tenths: dict[int, list[SliceTenths]]
    # Each set of metrics, and the nodes whose last samples had it.
    nodes_by_metrics: list[tuple[tuple[str, ...], list[str]]] = []


class PackedUsage(NamedTuple):
    at_ms: int
    columns: bytes
