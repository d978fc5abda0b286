"""One reading of a node's GPUs, in the same shape from either source."""

from collections.abc import Iterable, Mapping, Sequence
from math import nan
from typing import Protocol

from msgspec import Struct

from collectors.gpus.elementwise import Value, choose, highest, is_known, or_else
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


def utilization_pct(metrics: Mapping[str, Value], slices: Sequence[Slice] = ()) -> Value:
    """MIG has no utilisation. Engine activity means the same, and a GPU works while any slice does."""
    own_pct = metrics.get("utilization_pct", nan)
    activity_pct = metrics.get("engine_activity_pct", nan)
    if slices:
        # Some exporters give a divided GPU a utilisation of 0, however busy it is.
        own_pct = choose(own_pct == 0, nan, own_pct)
        activity_pct = highest(
            [activity_pct, *(each.metrics.get("engine_activity_pct", nan) for each in slices)]
        )
    return or_else(own_pct, activity_pct)


def fill_utilization(device: Device) -> None:
    metrics = device.metrics
    if is_known(found_pct := utilization_pct(metrics, device.slices)):
        metrics["utilization_pct"] = found_pct
    else:
        metrics.pop("utilization_pct", None)
    if by_process := _present(each.utilization_pct for each in device.processes):
        metrics["process_utilization_pct"] = min(sum(by_process), 100)


def _present(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]
