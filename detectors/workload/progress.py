"""Works out, from a workload's own counters, whether each replica moves, is quiet or stands still."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from detectors.arrays.columns import Column, Ints
from detectors.arrays.state import Section, from_section, nest, to_section, unnest
from detectors.base import Stage
from detectors.cluster import Allocation, Cluster, Gpu
from detectors.window import HISTORY_WINDOWS, Window
from detectors.windowed import WindowDetector
from schemas.clock import HOUR_MS
from schemas.events import Engine
from schemas.incidents import Series
from schemas.text import clean_name

# A reading holds for this many of its own intervals, so one late scrape changes nothing.
_FRESH_SPANS = 2.5
_FORGET_MS = HOUR_MS
_RATE_WEIGHT = 0.2
_LONGEST_STEP_S = 300


class EngineState(Struct):
    last: Engine
    read_ms: int
    # Since when it has had work to do, and has done none. That is `read_ms` while all is well.
    still_since_ms: int
    # In how many readings it has moved, and its recent output in those.
    moves: int = 0
    output_per_s: float = 0
    # How early in its last interval with progress it seems to have stopped, by how little it put out.
    stopped_early_s: float = 0
    preempted_ms: int = 0

    @property
    def still_s(self) -> float:
        return (self.read_ms - self.still_since_ms) / 1000

    @property
    def is_named(self) -> bool:
        return self.last.counted == "named"

    @property
    def has_work(self) -> bool:
        return self.is_named or bool(self.last.requests)

    def follow(self, engine: Engine, time_ms: int) -> None:
        # After a reset or a lost message, it isn't known what happened in between.
        is_next = time_ms - engine.span_ms <= self.read_ms + engine.span_ms // 2
        had_work = self.has_work
        self.last, self.read_ms = engine, time_ms
        if engine.moved or not (is_next and had_work and self.has_work):
            self.still_since_ms, self.stopped_early_s = time_ms, 0
        if engine.moved:
            if self.output_per_s and engine.output is not None:
                self.stopped_early_s = max(engine.span_ms / 1000 - engine.output / self.output_per_s, 0)
            self.moves += 1
            weight = max(_RATE_WEIGHT, 1 / self.moves)
            self.output_per_s += weight * (1000 * (engine.output or 0) / engine.span_ms - self.output_per_s)
        if engine.preemptions:
            self.preempted_ms = time_ms


class Stall(NamedTuple):
    engine: EngineState
    lasted_s: float


@dataclass
class Replica:
    """A run that has fresh counters, with the runs of its workers."""

    slots: Ints
    # Its servers' engines. Named counters are not among them.
    engines: list[EngineState]
    # Whether its next reading is not yet due. Only then does it speak against what the GPUs read.
    is_current: bool
    is_moving: bool
    stalls: list[Stall]
    # For a counter that moves only now and then, the length of a stall that has just ended in progress.
    ended_stall_s: float

    @property
    def is_quiet(self) -> bool:
        """It is a server that has no requests."""
        loads = {each.last.requests for each in self.engines} - {None}
        return loads == {0}

    def total(self, figure: str) -> float:
        """Over its engines; NaN where none has that figure."""
        values = [value for each in self.engines if (value := getattr(each.last, figure)) is not None]
        return float(sum(values)) if values else np.nan

    def per_s(self, figure: str) -> float:
        rates = [
            1000 * value / each.last.span_ms
            for each in self.engines
            if (value := getattr(each.last, figure)) is not None
        ]
        return float(sum(rates)) if rates else np.nan


@dataclass(frozen=True)
class Counters:
    stage: "WorkloadProgress"
    replicas: list[Replica] = field(default_factory=list)

    def at(self, slot: int) -> Replica:
        return next(each for each in self.replicas if slot in each.slots)

    def output_series(self, window: Window, engine: Engine, slots: Ints, name: str = "Output") -> Series:
        return window.series(name, f"{unit_of(engine)}/s", self.stage.output_per_s, slots)

    def requests_series(self, window: Window, slots: Ints) -> Series:
        return window.series("Requests", "", self.stage.requests, slots)

    def cache_series(self, window: Window, slots: Ints) -> Series:
        return window.series("KV cache", "%", self.stage.cache_pct, slots)


def unit_of(engine: Engine) -> str:
    return "inferences" if engine.counted == "requests" else "tokens"


def name_replica(engine: Engine) -> str:
    return clean_name(f"{engine.server} replica {engine.replica}")


def elapsed_s(window: Window) -> float:
    """The time that a verdict from counters covers. A window in which no GPU was sampled is not evaluated."""
    return min((window.end_ms - window.previous_end_ms) / 1000, _LONGEST_STEP_S)


class WorkloadProgress(Stage[Counters]):
    name = "workload_progress"

    # Kept as evidence.
    output_per_s = Column(np.float32, np.nan, HISTORY_WINDOWS)
    requests = Column(np.float32, np.nan, HISTORY_WINDOWS)
    cache_pct = Column(np.float32, np.nan, HISTORY_WINDOWS)

    def __init__(self) -> None:
        super().__init__()
        # By the run that leads a replica, and then by engine.
        self._engines: dict[str, dict[str, EngineState]] = {}

    def save(self) -> Section:
        return {**super().save(), **nest("engines", to_section(self._engines))} if self._engines else {}

    def restore(self, saved: Section) -> bool:
        engines = from_section(unnest("engines", saved), dict[str, dict[str, EngineState]])
        if engines and super().restore(saved):
            self._engines = engines
        return bool(self._engines) or not saved

    def run(self, window: Window, cluster: Cluster, refresh: bool) -> Counters:
        counters = Counters(self)
        if not (window.engines or self._engines):
            return counters
        ended_s = self._follow(window)
        for run, own in list(self._engines.items()):
            for key in [key for key, each in own.items() if window.end_ms - each.read_ms > _FORGET_MS]:
                del own[key]
            if not (own and (gpus := cluster.replica_members(run))):
                del self._engines[run]
            elif replica := _replica(window, gpus, own.values(), ended_s.get(run, 0)):
                counters.replicas.append(replica)
        self._keep_evidence(window, counters.replicas)
        return counters

    def _follow(self, window: Window) -> dict[str, float]:
        """Takes in the window's readings, and returns `Replica.ended_stall_s` by run."""
        ended_s: dict[str, float] = {}
        for run, time_ms, engine in window.engines:
            own = self._engines.setdefault(run, {})
            key = f"{engine.target.pod} {engine.instance} {engine.name}"
            if (state := own.get(key)) is None:
                state = own[key] = EngineState(engine, time_ms - engine.span_ms, time_ms)
                state.follow(engine, time_ms)
                continue
            # Two relays may send the same step.
            if time_ms - state.read_ms < engine.span_ms // 2:
                continue
            if engine.moved and engine.counted != "tokens" and state.moves:
                alike = (
                    [each for each in own.values() if each.is_named and each.moves]
                    if state.is_named
                    else [state]
                )
                ended_s[run] = max(ended_s.get(run, 0), min(each.still_s for each in alike))
            state.follow(engine, time_ms)
        return ended_s

    def _keep_evidence(self, window: Window, replicas: list[Replica]) -> None:
        output_per_s, requests, cache_pct = np.full((3, self.capacity), np.nan)
        for each in replicas:
            output_per_s[each.slots], requests[each.slots] = each.per_s("output"), each.total("requests")
            shares = [share for own in each.engines if (share := own.last.cache_share) is not None]
            cache_pct[each.slots] = 100 * max(shares, default=np.nan)
        window.write(self.output_per_s, output_per_s)
        window.write(self.requests, requests)
        window.write(self.cache_pct, cache_pct)


def _replica(
    window: Window, gpus: Iterable[Gpu], states: Iterable[EngineState], ended_stall_s: float
) -> Replica | None:
    def is_fresh(state: EngineState) -> bool:
        return window.end_ms - state.read_ms <= _FRESH_SPANS * state.last.span_ms + 1000 * window.length_s

    engines = [each for each in states if not each.is_named and is_fresh(each)]
    # Often only one rank counts, and the others' counters stay at zero.
    named = [each for each in states if each.is_named and each.moves]
    if not (engines or any(map(is_fresh, named))):
        return None
    is_moving = any(each.last.moved and is_fresh(each) for each in (*engines, *named))
    stalls = [Stall(each, each.still_s) for each in engines if each.still_s]
    # Any of a run's named counters vouches for it, so all of them must be known to stand still.
    if named and not is_moving and all(map(is_fresh, named)):
        latest = min(named, key=lambda each: (each.still_s, -each.moves))
        stalls += [Stall(latest, latest.still_s)] * bool(latest.still_s)
    is_current = any(
        window.end_ms - each.read_ms < each.last.span_ms + 1000 * window.length_s
        for each in (*engines, *named)
    )
    return Replica(
        np.array([gpu.slot for gpu in gpus]), engines, is_current, is_moving, stalls, ended_stall_s
    )


class ReplicaDetector(WindowDetector):
    """Its subject is a run, with the runs of the workers that its counters speak for."""

    def subject_of(self, gpu: Gpu) -> str | None:
        return self.cluster.replica_leader(allocation.run) if (allocation := gpu.allocation) else None

    def members(self, subject: str) -> list[Gpu]:
        return list(self.cluster.replica_members(subject))

    def blamed_allocation(self, gpu: Gpu) -> Allocation | None:
        if (own := gpu.allocation) is None or (leader := self.cluster.replica_leader(own.run)) == own.run:
            return own
        return self.cluster.replica_members(leader)[0].allocation
