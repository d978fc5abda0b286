"""A small made-up fleet for the demo: faults, beside healthy jobs that threshold rules would page for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from schemas.cluster import WorkloadClass
from schemas.events import Binding, Bindings, GpuInfo, Inventory, Samples, Timed, Xid

MINUTES = 120
_INTERVAL_MS = 10_000
_TICKS_A_MINUTE = 60_000 // _INTERVAL_MS


@dataclass(frozen=True)
class _Card:
    model: str
    memory_mib: int
    limit_w: int
    top_mhz: int


_H100 = _Card("NVIDIA H100 80GB HBM3", 81_559, 700, 1980)
_A100 = _Card("NVIDIA A100-SXM4-40GB", 40_960, 400, 1410)
_L4 = _Card("NVIDIA L4", 23_034, 72, 2040)
NODES = {
    "h100-1": (_H100, 8),
    "h100-2": (_H100, 8),
    "h100-3": (_H100, 8),
    "a100-1": (_A100, 8),
    "l4-1": (_L4, 4),
}


@dataclass
class _Load:
    """A job's GPUs at one moment. All but the temperature and reasons are shares of the card's maximum."""

    utilization: NDArray[np.float64]
    memory: NDArray[np.float64]
    power: NDArray[np.float64]
    clock: NDArray[np.float64]
    temperature_c: NDArray[np.float64]
    reasons: NDArray[np.float64]

    @classmethod
    def of(cls, gpus: int, *levels: float) -> "_Load":
        return cls(*(np.full(gpus, level, np.float64) for level in levels))


_Shape = Callable[[float, int, np.random.Generator], _Load]


def _resting(gpus: int, memory: float) -> _Load:
    return _Load.of(gpus, 0, memory, 0.17 if memory else 0.1, 1 if memory else 0.17, 31, 0 if memory else 0x1)


def _training(minute: float, gpus: int, random: np.random.Generator) -> _Load:
    """A healthy job: it compiles, takes memory in steps, sags at the power cap and stops for checkpoints."""
    memory = 0.34 if minute < 1.5 else 0.5 if minute < 3 else 0.57
    if minute < 3:
        return _resting(gpus, memory)
    if minute % 20 > 18.7:
        load = _Load.of(gpus, 1, memory, 0.22, 1, 42, 0)
        load.utilization[0] = 0.01
        return load
    load = _Load.of(gpus, 0.99, memory, 0.98, 0.95, 58, 0x4)
    silicon = np.cos(np.arange(gpus) * 2.4)
    load.clock += 0.035 * silicon + random.normal(0, 0.015, gpus)
    load.power += random.normal(0, 0.008, gpus) - 0.008 * silicon
    load.temperature_c += 6 * np.sin(np.arange(gpus) * 1.7)
    return load


def _with_locked_clock(minute: float, gpus: int, random: np.random.Generator) -> _Load:
    load = _training(minute, gpus, random)
    if 12 < minute < 70:
        load.clock[13], load.reasons[13] = 0.77, 0
        load.power[13] *= 0.82
        load.temperature_c[13] -= 8
    return load


def _with_leak(minute: float, gpus: int, random: np.random.Generator) -> _Load:
    load = _training(minute, gpus, random)
    load.memory += max(minute - 15, 0) * 0.0028
    return load


def _with_starved_rank(minute: float, gpus: int, random: np.random.Generator) -> _Load:
    load = _training(minute, gpus, random)
    if minute > 62:
        load.utilization[2] *= 0.5 + random.normal(0, 0.05)
        load.power[2] *= 0.6
    return load


def _notebook(minute: float, gpus: int, random: np.random.Generator) -> _Load:
    return _Load.of(gpus, 0.6, 0.45, 0.6, 1, 48, 0) if minute < 8 else _resting(gpus, 0.45)


def _serving(minute: float, gpus: int, random: np.random.Generator) -> _Load:
    load = _resting(gpus, 0.9)
    traffic = random.uniform(0.2, 0.9, gpus) * (random.random(gpus) < 0.4)
    load.utilization += traffic
    load.power += 0.6 * traffic
    return load


def _standby(minute: float, gpus: int, random: np.random.Generator) -> _Load:
    return _resting(gpus, 0.9)


@dataclass(frozen=True)
class _Job:
    workload: str
    team: str
    workload_class: WorkloadClass
    gpus: tuple[str, ...]
    shape: _Shape
    until_minute: float = np.inf


def _on(node: str, first: int, count: int) -> tuple[str, ...]:
    return tuple(f"{node}/{index}" for index in range(first, first + count))


_GPU_LOST_MINUTE = 95
_JOBS = (
    _Job(
        "llm-pretrain", "research", "training", _on("h100-1", 0, 8) + _on("h100-2", 0, 8), _with_locked_clock
    ),
    _Job("vision-finetune", "vision", "training", _on("h100-3", 0, 4), _with_leak),
    _Job("ranker-train", "search", "training", _on("h100-3", 4, 4), _with_starved_rank),
    _Job("speech-train", "speech", "training", _on("a100-1", 0, 4), _training, _GPU_LOST_MINUTE + 1),
    _Job("notebook-7", "research", "interactive", _on("a100-1", 4, 2), _notebook),
    _Job("embeddings", "search", "inference", _on("l4-1", 0, 3), _serving),
    _Job("translate", "speech", "inference", _on("l4-1", 3, 1), _standby),
)
_LOST_GPU = "a100-1", 1
_METRICS = (
    "utilization_pct", "memory_used_mib", "power_w", "sm_clock_mhz", "temperature_c", "clock_reasons",
    "memory_total_mib", "power_limit_w",
)  # fmt: skip


def simulate(start_ms: int, seed: int) -> Iterator[Timed]:
    random = np.random.default_rng(seed)
    for tick in range(MINUTES * _TICKS_A_MINUTE + 1):
        time_ms, minute = start_ms + tick * _INTERVAL_MS, tick / _TICKS_A_MINUTE
        jobs = [job for job in _JOBS if minute < job.until_minute]
        readings: dict[str, NDArray[np.float64]] = {}
        for job in jobs:
            readings |= dict(zip(job.gpus, _by_gpu(job.shape(minute, len(job.gpus), random)), strict=True))
        if minute == _GPU_LOST_MINUTE:
            yield Timed(
                time_ms, Xid(_LOST_GPU[0], "xid", 79, _pci(_LOST_GPU[1]), "GPU has fallen off the bus.")
            )
        for node, (card, count) in NODES.items():
            gpus = _on(node, 0, count)
            if tick % _TICKS_A_MINUTE == 0:
                infos = (GpuInfo(gpu, index, None, card.model, _pci(index)) for index, gpu in enumerate(gpus))
                yield Timed(time_ms, Inventory(node, tuple(infos)))
                yield Timed(time_ms, Bindings(node, tuple(_bindings(jobs, gpus))))
            values = _measure(card, np.array([readings.get(gpu, _by_gpu(_resting(1, 0))[0]) for gpu in gpus]))
            if node == _LOST_GPU[0] and minute >= _GPU_LOST_MINUTE:
                values[_LOST_GPU[1]] = np.nan
            yield Timed(time_ms, Samples(node, _INTERVAL_MS, gpus, _METRICS, [*values.ravel().tolist()]))


def _by_gpu(load: _Load) -> NDArray[np.float64]:
    return np.stack(list(vars(load).values()), axis=1)


def _measure(card: _Card, shares: NDArray[np.float64]) -> NDArray[np.float64]:
    values = shares * [100, card.memory_mib, card.limit_w, card.top_mhz, 1, 1]
    values[:, 3] = np.minimum(values[:, 3], card.top_mhz)
    return np.hstack([values.round(), np.tile([card.memory_mib, card.limit_w], (len(values), 1))])


def _bindings(jobs: list[_Job], node_gpus: tuple[str, ...]) -> Iterator[Binding]:
    for job in jobs:
        if own := tuple(gpu for gpu in job.gpus if gpu in node_gpus):
            yield Binding(f"{job.workload}-1", own, job.workload, job.team, job.team, job.workload_class)


def _pci(index: int) -> str:
    return f"0000:{0x18 + 0x10 * index:02x}:00"
