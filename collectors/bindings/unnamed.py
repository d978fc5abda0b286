"""Holders for GPUs that are plainly in use, where nothing on the node says by whom."""

from collections.abc import Iterable
from dataclasses import dataclass

from collectors.gpus.survey import Device
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.gpu_models import has_numa_memory, process_memory_mib

# Above what a display or a daemon takes.
HELD_MIB = 2048
# Ranks load their weights at different speeds, and end up with much the same memory.
TOGETHER_S = 240
LIKE_MEMORY = 0.15
# Where a job shows only while it works, a pause this short doesn't end its run.
PAUSE_S = 120


def in_use(device: Device) -> bool:
    used_mib = device.metrics.get("memory_used_mib", 0)
    held_mib = process_memory_mib(device.processes) if has_numa_memory(device.info.model) else used_mib
    return held_mib > HELD_MIB or device.metrics.get("utilization_pct", 0) > IDLE_UTILIZATION_PCT


@dataclass
class _Hold:
    run: str
    since_s: float
    in_use_at_s: float = 0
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
        for device in devices:
            gpu, before = device.info.id, self._holds.get(device.info.id)
            if not in_use(device):
                if before and has_numa_memory(device.info.model) and now_s - before.in_use_at_s <= PAUSE_S:
                    holds[gpu] = before
                continue
            hold = holds[gpu] = before or _Hold(f"{self._node}/{gpu}", now_s)
            hold.in_use_at_s = now_s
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
