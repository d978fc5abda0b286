"""One reading of a node's GPUs, in the same shape from either source."""

from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from schemas.cluster import Problem
from schemas.events import GpuInfo, Process, Samples, Slice


class Consumer(Struct, frozen=True):
    """A pod or job that an exporter's labels name on a GPU.

    `replica` marks one of several that share a device.
    """

    instance: int | None = None
    namespace: str = ""
    pod: str = ""
    slurm_job: str = ""
    replica: str = ""
    slurm_user: str = ""


class Device(Struct, omit_defaults=True):
    info: GpuInfo
    # Only what the GPU supports. Missing is never 0.
    metrics: dict[str, float] = {}
    slices: list[Slice] = []
    processes: list[Process] = []
    # Of those, the ones that only draw, such as a display server. They don't count as an allocation.
    graphics_pids: list[int] = []
    instance_of_pid: dict[int, int] = {}
    consumers: list[Consumer] = []
    # By code, a value that changes when dcgm-exporter sees that Xid again.
    xid_marks: dict[int, float] = {}
    has_xid_gauge: bool = False


class NodeReading(Struct):
    devices: list[Device] = []
    problems: list[Problem] = []


class GpuSource(Protocol):
    async def poll(self) -> NodeReading:
        """Never raises for a fault of the driver or the exporter; those are problems."""

    async def close(self) -> None:
        """Releases the driver or the connection. The next poll opens it again."""


def as_samples(node: str, interval_ms: int, devices: list[Device]) -> Samples:
    metrics = tuple(dict.fromkeys([name for device in devices for name in device.metrics]))
    return Samples(
        node,
        interval_ms,
        tuple([device.info.id for device in devices]),
        metrics,
        [device.metrics.get(name) for device in devices for name in metrics],
        slices=tuple([piece for device in devices for piece in device.slices]),
    )


def fill_utilization(device: Device) -> None:
    """MIG has no utilisation. Engine activity means the same, and a GPU works while any slice does."""
    metrics = device.metrics
    # Some exporters give a divided GPU a utilisation of 0, however busy it is.
    if "utilization_pct" not in metrics or (device.slices and not metrics["utilization_pct"]):
        metrics.pop("utilization_pct", None)
        activity = _present(
            each.get("engine_activity_pct") for each in (metrics, *(s.metrics for s in device.slices))
        )
        if activity:
            metrics["utilization_pct"] = max(activity)
    if by_process := _present(each.utilization_pct for each in device.processes):
        metrics["process_utilization_pct"] = min(sum(by_process), 100)


def _present(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]
