"""Holders for GPUs that are plainly in use, where nothing on the node says by whom."""

from collections.abc import Iterable
from dataclasses import dataclass

from collectors.gpus.survey import Device
from schemas.events import IDLE_UTILIZATION_PCT

# Above what a display or a daemon takes.
HELD_MIB = 2048
# Ranks load their weights at different speeds, and end up with much the same memory.
TOGETHER_S = 240
LIKE_MEMORY = 0.15


def in_use(device: Device) -> bool:
    metrics = device.metrics
    return (
        metrics.get("memory_used_mib", 0) > HELD_MIB
        or metrics.get("utilization_pct", 0) > IDLE_UTILIZATION_PCT
    )


@dataclass
class _Hold:
    run: str
    since_s: float
    memory_mib: float = 0
    worked: bool = False
    settled: bool = False


class UnnamedRuns:
    """Each GPU starts as a run of its own, and later joins those that began with it and are like it."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._holds: dict[str, _Hold] = {}

    def update(self, devices: Iterable[Device], now_s: float) -> dict[str, str]:
        """The run of each of these GPUs that is in use."""
        holds = {}
        for device in filter(in_use, devices):
            gpu = device.info.id
            hold = holds[gpu] = self._holds.get(gpu) or _Hold(f"{self._node}/{gpu}", now_s)
            hold.memory_mib = device.metrics.get("memory_used_mib", 0)
            hold.worked |= device.metrics.get("utilization_pct", 0) > IDLE_UTILIZATION_PCT
        self._holds = holds
        for hold in holds.values():
            if not hold.settled and hold.worked and now_s - hold.since_s >= TOGETHER_S:
                hold.run = next(
                    (other.run for other in holds.values() if _alike(hold, other)), f"{hold.run}@{now_s:.0f}"
                )
                hold.settled = True
        return {gpu: hold.run for gpu, hold in holds.items()}


def _alike(hold: _Hold, other: _Hold) -> bool:
    return (
        other.settled
        and abs(hold.since_s - other.since_s) <= TOGETHER_S
        and abs(hold.memory_mib - other.memory_mib) <= LIKE_MEMORY * max(hold.memory_mib, other.memory_mib)
    )
