"""Infers allocations for GPUs that are plainly in use, where nothing on the node says by whom."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import nan

from collectors.gpus.elementwise import Value, choose, or_else
from collectors.gpus.reading import Device
from schemas.events import CONTEXT_MIB, EMPTY_MIB, HELD_MIB, IDLE_UTILIZATION_PCT, Process
from schemas.gpu_models import is_superchip, most_idle_power_w, power_limit_w, process_memory_mib
from schemas.vendors import vendor_of

# Ranks load their weights at different speeds, and end up with much the same memory.
TOGETHER_S = 240
_SAME_MEMORY, _LIKE_MEMORY, LIKE_LOAD_PCT = 0.03, 0.15, 10
# How much more memory rank 0 may use than the other ranks.
_RANK_ZERO_MIB = 512
# Where a job shows only while it works, a pause this short doesn't end its run.
PAUSE_S = 120
# A program that empties its cache keeps its context, and is still there if it is back at work within this.
DIP_S = 600


def in_use(device: Device) -> bool:
    return bool(shows_use(device.metrics, device.info.model, device.processes))


def shows_use(metrics: Mapping[str, Value], model: str | None, processes: Iterable[Process] = ()) -> Value:
    used_mib = metrics.get("memory_used_mib", nan)
    held_mib = process_memory_mib(processes) if is_superchip(model) else used_mib
    # Utilisation can stay at 100% after the last process has gone.
    limit_w = or_else(metrics.get("power_limit_w", nan), power_limit_w(model))
    is_empty = used_mib < EMPTY_MIB + vendor_of(model).driver_memory_mib
    at_rest = is_empty & (metrics.get("power_w", nan) < most_idle_power_w(limit_w))
    return (held_mib > HELD_MIB) | choose(at_rest, False, works(metrics.get("utilization_pct", nan)))


def works(utilization_pct: Value) -> Value:
    return utilization_pct > IDLE_UTILIZATION_PCT


def is_same_memory(one_mib: float, other_mib: float) -> bool:
    """So close that it makes two GPUs ranks of one job by itself."""
    return abs(one_mib - other_mib) <= max(_SAME_MEMORY * max(one_mib, other_mib), _RANK_ZERO_MIB)


def is_like_memory(one_mib: float, other_mib: float) -> bool:
    """Close enough for ranks of one job, and for unrelated jobs that each fill most of a card."""
    return abs(one_mib - other_mib) <= _LIKE_MEMORY * max(one_mib, other_mib)


def is_settled(run: str) -> bool:
    """Whether the run has its last name, which ends with a time.

    >>> is_settled("n1/GPU-1@1700000000"), is_settled("n1@2/GPU-1")
    (True, False)
    """
    return run.rpartition("@")[2].isdecimal()


@dataclass
class Usage:
    run: str
    since_s: float
    in_use_at_s: float = 0
    # While the GPU shows no use, for how long after `in_use_at_s` it stays with its run.
    grace_period_s: float | None = None
    memory_mib: float = 0
    # Over the samples in which the GPU worked.
    worked_samples: int = 0
    load_pct: float = 0
    settled: bool = False

    def add_work(self, samples: int, mean_pct: float) -> None:
        self.worked_samples += samples
        self.load_pct += (mean_pct - self.load_pct) * samples / self.worked_samples


class UnnamedRuns:
    """Each GPU starts as a run of its own, and later joins similar GPUs that started at the same time."""

    def __init__(self, node: str) -> None:
        self._node = node
        self.usages: dict[str, Usage] = {}
        # The least memory that each GPU has had in use while it was unallocated.
        self._unallocated_mib: dict[str, float] = {}

    def update(self, devices: Iterable[Device], now_s: float) -> dict[str, str]:
        """The run of each of these GPUs that is in use."""
        usages = {}
        for device in devices:
            gpu, before = device.info.id, self.usages.get(device.info.id)
            if not in_use(device):
                if before and now_s - before.in_use_at_s <= (grace_s := self._grace_period_s(device)):
                    usages[gpu], before.grace_period_s = before, grace_s
                elif (used_mib := device.metrics.get("memory_used_mib")) is not None:
                    self._unallocated_mib[gpu] = min(used_mib, self._unallocated_mib.get(gpu, used_mib))
                continue
            usage = usages[gpu] = before or Usage(f"{self._node}/{gpu}", now_s)
            usage.in_use_at_s, usage.grace_period_s = now_s, None
            usage.memory_mib = device.metrics.get("memory_used_mib", 0)
            if works(load_pct := device.metrics.get("utilization_pct", 0)):
                usage.add_work(1, load_pct)
        self.usages = usages
        for usage in usages.values():
            if not usage.settled and usage.worked_samples and now_s - usage.since_s >= TOGETHER_S:
                usage.run = next(
                    (other.run for other in usages.values() if _alike(usage, other)),
                    f"{usage.run}@{now_s:.0f}",
                )
                usage.settled = True
        return {gpu: usage.run for gpu, usage in usages.items()}

    def deadlines_s(self) -> Iterator[float]:
        """When the same devices would have another effect."""
        for usage in self.usages.values():
            if not usage.settled:
                yield usage.since_s + TOGETHER_S
            if usage.grace_period_s is not None:
                yield usage.in_use_at_s + usage.grace_period_s

    def _grace_period_s(self, device: Device) -> float:
        """How long a GPU that shows no use stays with its run."""
        used_mib = device.metrics.get("memory_used_mib")
        if used_mib is None or is_superchip(device.info.model):
            return PAUSE_S
        return DIP_S if used_mib >= self._unallocated_mib.get(device.info.id, 0) + CONTEXT_MIB else -1


def _alike(usage: Usage, other: Usage) -> bool:
    if not other.settled or abs(usage.since_s - other.since_s) > TOGETHER_S:
        return False
    return is_same_memory(usage.memory_mib, other.memory_mib) or (
        is_like_memory(usage.memory_mib, other.memory_mib)
        and abs(usage.load_pct - other.load_pct) <= LIKE_LOAD_PCT
    )
