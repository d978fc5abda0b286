"""By its own counters, one replica is much slower than its peers, and its load doesn't explain that.

A replica with more traffic serves each request more slowly, and one with less puts out less. So a replica is
slow only if it holds about as many requests as its peers, or more, and still gets no more done than they do.
"""

from functools import partial

import numpy as np

from detectors.arrays.columns import Column, Floats, Ints
from detectors.arrays.groups import GroupStats
from detectors.baselines.table import Baselines
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.verdicts import WARNING, Case, PendingPolicy, Verdicts, verdict_levels
from detectors.window import Window
from detectors.workload.imbalance import Imbalance, ImbalanceSettings
from detectors.workload.progress import (
    Replica,
    ReplicaDetector,
    WorkloadProgress,
    elapsed_s,
    name_replica,
    unit_of,
)
from schemas.text import duration

_SMOOTHING_S = 120
# Below this mean, a gauge that is read once a scrape says little of the load.
_LEAST_REQUESTS = 1
_LIKE_LOAD, _NO_MORE_OUTPUT = 0.8, 1.2
# Long prompts take the time in which its peers put out tokens.
_LIKE_INPUT = 1.5
_CLEAR_MARGIN = 0.1
_OUTPUT, _INPUT, _LOAD = range(3)


class SlowReplica(ReplicaDetector):
    kind = Imbalance.kind
    other_name = "slow_replica"
    settings = ImbalanceSettings

    smoothed = Column(np.float32, np.nan, 3)

    @classmethod
    def section(cls) -> str:
        return Imbalance.section()

    def has_inputs(self, window: Window) -> bool:
        return bool(window.of(WorkloadProgress).replicas)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        replicas = [each for each in window.of(WorkloadProgress).replicas if each.engines]
        if not replicas:
            return None
        leads = np.array([each.slots[0] for each in replicas])
        has_running = ~np.isnan([each.total("running") for each in replicas])
        now = np.array([_figures(each) for each in replicas])
        # A replica that stands still is the hang detector's, and would drag down what its peers are held to.
        is_read = np.array([not each.stalls for each in replicas]) & ~np.isnan(now[:, _OUTPUT])
        is_read &= window.placement.sharers[leads] == 1
        before = self.smoothed[leads]
        moved = before + min(elapsed_s(window) / _SMOOTHING_S, 1) * (now - before)
        self.smoothed[leads[is_read]] = np.where(np.isnan(moved), now, moved)[is_read]

        own = np.where(is_read[:, None], self.smoothed[leads], np.nan).astype(np.float64)
        # Triton tells only of requests that wait, so a healthy peer may seem to have none.
        is_loaded = own[:, _LOAD] >= _LEAST_REQUESTS
        own[has_running & ~is_loaded] = np.nan
        groups = _peer_groups(window, replicas)
        peers = np.array([GroupStats(each, groups).median_of_others(each) for each in own.T]).T
        with np.errstate(divide="ignore", invalid="ignore"):
            output, prompts, load = (own / peers).T
            speed = np.where(has_running, output / load, output)
        is_slow = is_loaded & (speed <= settings.min_replica_speed[leads])
        is_slow &= (load >= _LIKE_LOAD) & (output <= _NO_MORE_OUTPUT) & ~(prompts > _LIKE_INPUT)
        is_well = is_read & (
            ~is_loaded
            | (speed > settings.min_replica_speed[leads] + _CLEAR_MARGIN)
            | (output > _NO_MORE_OUTPUT)
        )
        replica_of = np.full(self.capacity, -1)
        for number, each in enumerate(replicas):
            replica_of[each.slots] = number

        def by_gpu(values: Floats, fill: float = np.nan) -> Floats:
            return np.append(values, fill).take(replica_of)

        if self.is_quiet(suspect := by_gpu(is_slow.astype(float)) > 0):
            return None
        now[np.isnan(own[:, _OUTPUT])] = np.nan
        peers_now = np.array([GroupStats(each, groups).median_of_others(each) for each in now.T]).T
        return Verdicts(
            verdict_levels(suspect, WARNING, by_gpu(is_well.astype(float)) > 0),
            np.full(self.capacity, elapsed_s(window)),
            PendingPolicy(settings.hold_s, settings.clear_s),
            partial(self._explain, window, replicas, replica_of, groups),
            by_gpu(np.where(is_slow, 1 - speed, 0), 0) * window.placement.held_share,
            figures={
                "output_per_s": by_gpu(now[:, _OUTPUT]),
                "requests": by_gpu(now[:, _LOAD]),
                "reference_output_per_s": by_gpu(peers_now[:, _OUTPUT]),
                "reference_requests": by_gpu(peers_now[:, _LOAD]),
            },
        )

    def _explain(
        self, window: Window, replicas: list[Replica], replica_of: Ints, groups: Ints, case: Case
    ) -> Explanation:
        counters, number = window.of(WorkloadProgress), replica_of[case.slots[0]]
        engine = replicas[number].engines[0].last
        others = np.flatnonzero((groups == groups[number]) & (np.arange(len(groups)) != number))
        peers = np.array([replicas[each].slots[0] for each in others])
        facts = {name: case.mean(name) for name in ("output_per_s", "requests")}
        facts |= {f"reference_{name}": case.mean(f"reference_{name}") for name in facts}
        state = "waiting" if engine.running is None else "running"
        output, requests, peers_output, peers_requests = map(_figure, facts.values())
        return Explanation(
            summary=(
                f"The {name_replica(engine)} has put out {output} {unit_of(engine)} a second "
                f"for {duration(case.lasted_s)} with {requests} requests {state}, against its "
                f"peers' {peers_output} with {peers_requests}."
            ),
            action=(
                f"Compare the CPU limits, flags and links of the {name_replica(engine)} with its peers'; "
                "if they are alike, restart it on another node."
            ),
            blame="application",
            reference="the median of the workload's other replicas that have the same GPUs and models",
            cause="slow replica",
            facts=facts,
            evidence=[
                counters.output_series(window, engine, case.slots),
                counters.output_series(window, engine, peers, "Output of its peers"),
                counters.requests_series(window, case.slots),
            ],
            blocks_job=True,
        )


def _figures(replica: Replica) -> tuple[float, float, float]:
    running = replica.total("running")
    return (
        replica.per_s("output"),
        replica.per_s("input"),
        replica.total("waiting") if np.isnan(running) else running,
    )


def _peer_groups(window: Window, replicas: list[Replica]) -> Ints:
    """Peers have one workload, as many GPUs of one model, and the same engines."""
    numbers: dict[object, int] = {}
    keys = (
        (
            window.placement.baseline[each.slots[0]],
            len(each.slots),
            *sorted(own.last.name for own in each.engines),
        )
        for each in replicas
    )
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}".removesuffix(".0")
