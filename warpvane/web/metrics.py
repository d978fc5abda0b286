"""`/metrics`: the fleet's usage, for Prometheus. What isn't known has no series, and so never reads as 0."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from schemas.clock import to_ms
from schemas.goodput import GoodputLine
from schemas.nodes import NODE_STATES
from warpvane.web.views.cluster_view import ClusterView
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.goodput import GoodputCache
from warpvane.web.views.models import Workload
from warpvane.web.views.pools import PoolView
from warpvane.web.views.spending import period_ms

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_WORKLOADS = 1_000
# The namespace and the name of the workloads past that, summed.
OTHER = "(other)"
_UNIT_STATES = ("busy", "idle", "free", "unavailable", "unknown")
_POOL = ("cluster", "pool", "project")
_WORKLOAD = (*_POOL, "namespace", "workload", "team")
_TEAM, _NAMED = ("cluster", "team"), ("cluster", "namespace", "workload")


class Series(NamedTuple):
    labels: tuple[str, ...]
    help: str


SERIES = {
    "cluster_stale": Series(
        ("cluster",), "1 once the cluster's readings are over 4 minutes old, or its pods' state over 7."
    ),
    "cluster_use_age_seconds": Series(("cluster",), "The age of the cluster's stored readings."),
    "open_incidents": Series(
        (*_POOL, "kind", "severity"),
        "Open incidents. A symptom counts with its cause. Absent where it would be 0.",
    ),
    "pool_booked_cost": Series(
        (*_POOL, "currency"), "All that the ledger has for the pool. Repricing and retention can lower it."
    ),
    "pool_nodes": Series((*_POOL, "state"), "Nodes in each state of their way out of service and back."),
    "pool_gpus": Series(_POOL, "Physical GPUs."),
    "pool_units": Series(
        (*_POOL, "kind", "state"),
        "Units by kind (`full`, `mig` or `time_sliced`) and state (`busy`, `idle` for ten minutes, `free`,"
        " `unavailable` or `unknown`).",
    ),
    "pool_utilization_ratio": Series(
        _POOL, "The last whole minute's mean over the GPUs that report it. A MIG slice counts by its share."
    ),
    "pool_sm_activity_ratio": Series(
        _POOL, "The last whole minute's mean over the GPUs that report it. A MIG slice counts by its share."
    ),
    "pool_hourly_cost": Series((*_POOL, "currency"), "What an hour of all its GPUs costs."),
    "pool_hourly_loss": Series(
        (*_POOL, "currency", "state"), "What an hour of its `idle` or `free` units costs."
    ),
    "pool_running": Series(_POOL, "Running pods, or runs outside Kubernetes."),
    "pool_waiting": Series(
        (*_POOL, "cause"),
        "Pods and queue entries that wait, each counted in one pool. Work that no pool could take has no"
        " `pool`. Absent where it would be 0.",
    ),
    "pool_longest_wait_seconds": Series(_POOL, "The age of the oldest work that waits, or 0 if none does."),
    "pool_folded_workloads": Series(_POOL, f"Workloads past the limit, which are summed as {OTHER}."),
    "workload_gpus": Series(_WORKLOAD, "The sum of its shares of GPUs."),
    "workload_units": Series(_WORKLOAD, "The full GPUs, MIG slices and time slices that it holds."),
    "workload_idle_units": Series(_WORKLOAD, "Its units that have had no compute for ten minutes."),
    "workload_utilization_ratio": Series(
        _WORKLOAD,
        "The last whole minute's mean over the units that report it. A time slice has its whole GPU's.",
    ),
    "workload_sm_activity_ratio": Series(
        _WORKLOAD,
        "The last whole minute's mean over the units that report it. A time slice has its whole GPU's.",
    ),
    "workload_memory_used_bytes": Series(_WORKLOAD, "GPU memory, except on GPUs that are shared by time."),
    "workload_hourly_cost": Series((*_WORKLOAD, "currency"), "What an hour of its units costs."),
    "workload_hourly_loss": Series((*_WORKLOAD, "currency"), "What an hour of its idle units costs."),
    "workload_hung_units": Series(_WORKLOAD, "The units of its runs that have an open hang."),
    "cluster_goodput_ratio": Series(
        ("cluster",), "The useful share of held GPU time, over this hour and the 23 before it."
    ),
    "team_goodput_ratio": Series(
        _TEAM, "The useful share of held GPU time, over this hour and the 23 before it."
    ),
    "workload_goodput_ratio": Series(
        _NAMED,
        "The useful share of held GPU time, over this hour and the 23 before it. Only the 1,000 workloads"
        " that held most have it.",
    ),
    "team_daily_gpu_seconds": Series(
        (*_TEAM, "use"),
        "The last 24 hours' held GPU time, by use: `useful`, `unmeasured` or a cause of loss.",
    ),
    "team_daily_loss": Series((*_TEAM, "currency", "cause"), "What the last 24 hours' lost GPU time cost."),
}
# A series, its labels' values, and a number to add to it.
_Sample = tuple[str, tuple[str, ...], float | None]


def _ratio(pct: float | None) -> float | None:
    return None if pct is None else pct / 100


def _key(pool: PoolView) -> tuple[str, str, str]:
    return pool.card.cluster, pool.card.name, pool.card.project


def _even_when_stale(view: FleetView) -> Iterator[_Sample]:
    """The series that are still exported while a cluster is stale."""
    for cluster in view.clusters():
        if not cluster.ended:
            yield "cluster_stale", (cluster.name,), cluster.stale
            age_s = max(view.now_ms - to_ms(cluster.as_of), 0) / 1000 if cluster.as_of else None
            yield "cluster_use_age_seconds", (cluster.name,), age_s
    for each in view.open_incidents():
        if each.caused_by is None:
            pool = each.cluster, each.pool, view.project_of(each.cluster, each.pool)
            yield "open_incidents", (*pool, each.kind, each.severity.value), 1
    for own in view.pools:
        cost = own.card.cost
        for currency, amount in ({cost.currency: cost.total_usd} | cost.other_currencies).items():
            yield "pool_booked_cost", (*_key(own), currency), amount


def _of_pool(pool: PoolView, currency: str) -> Iterator[_Sample]:
    key, card, sums = _key(pool), pool.card, pool.sums
    yield "pool_gpus", key, card.gpus
    for kind in {group.kind for group in sums.units}:
        yield from (("pool_units", (*key, kind, state), 0) for state in _UNIT_STATES)
    yield from (("pool_units", (*key, group.kind, group.state), count) for group, count in sums.units.items())
    yield "pool_utilization_ratio", key, _ratio(sums.utilization.pct)
    yield "pool_sm_activity_ratio", key, _ratio(sums.activity["sm_activity"].pct)
    yield "pool_hourly_cost", (*key, currency), card.usd_per_hour
    for state in ("idle", "free"):
        yield "pool_hourly_loss", (*key, currency, state), sums.loss_per_hour(state)
    yield "pool_running", key, card.running
    yield "pool_folded_workloads", key, 0


def _of_nodes(view: FleetView, cluster_view: ClusterView) -> Iterator[_Sample]:
    cluster, counts = cluster_view.cluster, cluster_view.node_counts
    for pool in {pool for pool, _ in counts if view.shows_pool(cluster, pool)}:
        key = cluster, pool, view.project_of(cluster, pool)
        yield from (("pool_nodes", (*key, state), counts.get((pool, state), 0)) for state in NODE_STATES)


def _of_waiting(view: FleetView, fresh: set[str]) -> Iterator[_Sample]:
    longest_s = Counter(dict.fromkeys((_key(each) for each in view.pools if each.card.cluster in fresh), 0))
    for work in view.waiting:
        if work.cluster in fresh:
            key = work.cluster, work.pool or "", view.project_waited_in(work)
            yield "pool_waiting", (*key, work.cause), work.jobs
            longest_s[key] = max(longest_s[key], work.waited_s or 0)
    yield from (("pool_longest_wait_seconds", key, seconds) for key, seconds in longest_s.items())


def _series_priority(each: Workload) -> tuple[bool, float, tuple[str, ...]]:
    """A sort key. Services come first, as they get scaled. Load is ignored, or series would come and go."""
    return each.workload_class != "inference", -each.gpus, (each.namespace, each.workload, each.cluster)


def _of_workloads(pools: Iterable[PoolView], currency: str) -> Iterator[_Sample]:
    named: set[tuple[str, str, str]] = set()
    for each in sorted((own for pool in pools for own in pool.workloads), key=_series_priority):
        pool, name = (each.cluster, each.pool, each.project), (each.cluster, each.namespace, each.workload)
        # It is named in all of its pools or in none, since a part of it would pass for the whole.
        if len(named) < MAX_WORKLOADS:
            named.add(name)
        key = (
            (*pool, each.namespace, each.workload, each.team) if name in named else (*pool, OTHER, OTHER, "")
        )
        if name not in named:
            yield "pool_folded_workloads", pool, 1
        else:
            yield "workload_utilization_ratio", key, _ratio(each.utilization_pct)
            if each.basis == "sm_activity":
                yield "workload_sm_activity_ratio", key, _ratio(each.activity_pct)
        yield "workload_gpus", key, each.gpus
        yield "workload_units", key, each.units
        yield "workload_idle_units", key, each.idle_units
        yield "workload_hung_units", key, each.hung_units
        yield "workload_memory_used_bytes", key, each.memory_used_mib and each.memory_used_mib * 2**20
        yield "workload_hourly_cost", (*key, currency), each.usd_per_hour
        yield "workload_hourly_loss", (*key, currency), each.idle_usd_per_hour


def _of_goodput(view: FleetView, cache: GoodputCache, fresh: set[str]) -> Iterator[_Sample]:
    span_ms = period_ms(view, None, 1)

    def lines(*keys: str) -> list[tuple[tuple[str, ...], GoodputLine]]:
        found = cache.report(view, span_ms, keys, {}).lines
        return [(tuple(each.group.values()), each) for each in found if each.group["cluster"] in fresh]

    yield from (("cluster_goodput_ratio", key, line.goodput) for key, line in lines("cluster"))
    for key, line in lines(*_TEAM):
        yield "team_goodput_ratio", key, line.goodput
        kept = {"useful": line.useful_gpu_hours, "unmeasured": line.unmeasured_gpu_hours}
        for use, hours in (*kept.items(), *line.lost_gpu_hours_by_cause.items()):
            yield "team_daily_gpu_seconds", (*key, use), round(hours * 3600)
        for cause, amount in line.lost_usd_by_cause.items():
            yield "team_daily_loss", (*key, line.currency, cause), float(amount)
    largest = sorted(lines(*_NAMED), key=lambda each: -each[1].held_gpu_hours)[:MAX_WORKLOADS]
    yield from (("workload_goodput_ratio", key, line.goodput) for key, line in largest)


def _samples(view: FleetView, goodput: GoodputCache) -> Iterator[_Sample]:
    fresh = {each.cluster for each in view.cluster_views if not view.is_stale(each.cluster)}
    pools, currency = [each for each in view.pools if each.card.cluster in fresh], view.prices.currency
    yield from _even_when_stale(view)
    for pool in pools:
        yield from _of_pool(pool, currency)
    for each in view.cluster_views:
        yield from _of_nodes(view, each) if each.cluster in fresh else ()
    yield from _of_waiting(view, fresh)
    yield from _of_workloads(pools, currency)
    yield from _of_goodput(view, goodput, fresh)


class _Fleet(Collector):
    def __init__(self, view: FleetView, goodput: GoodputCache) -> None:
        self._view, self._goodput = view, goodput

    def collect(self) -> Iterator[Metric]:
        sums: dict[str, dict[tuple[str, ...], float]] = {name: defaultdict(float) for name in SERIES}
        for name, key, value in _samples(self._view, self._goodput):
            if value is not None:
                sums[name][key] += value
        for name, (labels, help) in SERIES.items():
            family = GaugeMetricFamily(f"warpvane_{name}", help, labels=labels)
            for key, value in sorted(sums[name].items()):
                family.add_metric(key, round(value, 6))
            yield family


def render(view: FleetView, goodput: GoodputCache) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fleet(view, goodput))
    return generate_latest(registry)
