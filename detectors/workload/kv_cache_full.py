"""A server's KV cache stays full, so it keeps throwing requests out and computing them again."""

from functools import partial

import numpy as np

from detectors.baselines.table import Baselines
from detectors.causes import Pair
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Percent, Seconds
from detectors.verdicts import WARNING, Case, PendingPolicy, Verdicts, verdict_levels
from detectors.window import Window
from detectors.workload.progress import (
    EngineState,
    ReplicaDetector,
    WorkloadProgress,
    elapsed_s,
    name_replica,
)
from schemas.clock import MINUTE_MS
from schemas.events import Engine
from schemas.text import duration

# Preemptions come in bursts, and not in every scrape.
_RECENT_MS = 2 * MINUTE_MS


class KvCacheSettings(DetectorSettings, frozen=True):
    full_pct: Percent = 90.0
    """The use from which a cache is full."""
    hold_s: Seconds = 300
    """How long it must be full, with preemptions."""
    clear_s: Seconds = 600
    """How long either must be gone."""


class KvCacheFull(ReplicaDetector):
    kind = "kv_cache_full"
    settings = KvCacheSettings
    noun = "a full KV cache"
    first_command = "{list_processes}"
    # A replica that is slow holds each request for longer.
    causes = dict.fromkeys(("throttling", "imbalance", "hang"), Pair.same_run)
    precedence = 135

    def has_inputs(self, window: Window) -> bool:
        return bool(window.of(WorkloadProgress).replicas)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        cache_pct, per_minute = np.full((2, self.capacity), np.nan)
        preempts, worst = np.zeros(self.capacity, bool), dict[int, Engine]()
        for replica in window.of(WorkloadProgress).replicas:
            known = [
                each for each in replica.engines if None not in (each.last.cache_share, each.last.preemptions)
            ]
            if known:
                state = max(known, key=lambda each: (_preempts(each), each.last.cache_share))
                engine, slots = state.last, replica.slots
                cache_pct[slots], preempts[slots] = 100 * (engine.cache_share or 0), _preempts(state)
                per_minute[slots] = MINUTE_MS * (engine.preemptions or 0) / engine.span_ms
                worst |= dict.fromkeys(slots.tolist(), engine)
        if self.is_quiet(suspect := preempts & (cache_pct >= settings.full_pct)):
            return None
        return Verdicts(
            verdict_levels(suspect, WARNING, ~np.isnan(cache_pct)),
            np.full(self.capacity, elapsed_s(window)),
            PendingPolicy(settings.hold_s, settings.clear_s),
            partial(_explain, window, worst),
            figures={"cache_pct": cache_pct, "preemptions_per_minute": per_minute},
        )


def _preempts(state: EngineState) -> bool:
    return state.read_ms - state.preempted_ms < _RECENT_MS


def _explain(window: Window, worst: dict[int, Engine], case: Case) -> Explanation:
    counters, engine = window.of(WorkloadProgress), worst[int(case.slots[0])]
    facts = {name: case.mean(name) for name in ("cache_pct", "preemptions_per_minute")}
    return Explanation(
        summary=(
            f"The KV cache of the {name_replica(engine)} has been {facts['cache_pct']:.0f}% full for "
            f"{duration(case.lasted_s)}, with {facts['preemptions_per_minute']:,.1f} preemptions a minute."
        ),
        action=(
            "Add a replica, give the cache more of the GPU's memory, or lower the number of requests that "
            "run at once; each preempted request is computed again."
        ),
        blame="application",
        reference="the server's own figures for its cache",
        cause="preemptions",
        facts=facts,
        evidence=[counters.cache_series(window, case.slots), counters.requests_series(window, case.slots)],
    )
