"""Five minutes of a cluster's readings, as the pipeline hands them to the store."""

from typing import TYPE_CHECKING, NamedTuple

from schemas.clock import MINUTE_MS
from schemas.text import digest

if TYPE_CHECKING:
    # A collector imports this package, and must stay small.
    import numpy as np
    from numpy.typing import NDArray

STEP_MS = 5 * MINUTE_MS
# Stored rows have them in this order. The first are means over a step, and the others its peaks.
MEANS = ("utilization_pct", "sm_activity_pct", "power_w", "sm_clock_mhz")
PEAKS = ("memory_used_mib", "temperature_c")
KEPT_METRICS = MEANS + PEAKS


class GpuGroup(NamedTuple):
    """GPUs of one pool that run the same workloads, each a namespace and a name. Free GPUs have none."""

    pool: str
    workloads: tuple[tuple[str, str], ...]


class MetricStep(NamedTuple):
    """Readings have a row for each of `KEPT_METRICS`, and NaN for missing."""

    start_ms: int
    groups: list[GpuGroup]
    # For each GPU that had a reading: its key, and its index in `groups` at its last reading.
    gpu_keys: "NDArray[np.uint64]"
    group_of_gpu: "NDArray[np.int32]"
    gpu_readings: "NDArray[np.floating]"
    # For each group: how many GPUs it had on average, and the mean over them.
    group_gpus: "NDArray[np.float64]"
    group_readings: "NDArray[np.floating]"


def gpu_key(node: str, gpu_id: str) -> int:
    """A node's GPUs sort together, since they tend to read alike and so compress well."""
    return int(digest(node)[:4] + digest(node, gpu_id)[4:], 16)


def workload_key(namespace: str, workload: str) -> int:
    return int(digest(namespace, workload), 16)
