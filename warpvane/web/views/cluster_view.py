"""One cluster's current nodes, pools, work and incidents, read once and shared by all requests."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from schemas.clock import to_datetime, to_ms
from schemas.cluster import FleetObject, NodeCollector, Pod, is_slurm
from schemas.incidents import PricedIncident
from schemas.ledger import add_up
from schemas.nodes import NodeState
from schemas.usage import FleetUsage
from sinks.database.connection import Database
from sinks.database.queries import Scope, find_objects, open_incidents
from sinks.history.usage import read_usage
from sinks.ledger.charges import find_charges
from sinks.ledger.pool_changes import joined_pools_ms
from sinks.ledger.prices import Prices
from sinks.ledger.totals import totals_of
from sinks.nodes.records import count_by_pool
from warpvane.reports.waiting import Queued, explain_queue, last_reported_ms
from warpvane.web.views.models import Accumulated, Work
from warpvane.web.views.nodes import NodeView, build_node_views
from warpvane.web.views.pools import PoolView, build_pool_view
from warpvane.web.views.work import held_work, placed_work, waiting_in_line
from warpvane.web.views.workloads import sum_workloads, unit_shares

_Item = TypeVar("_Item")


class ClusterView(NamedTuple):
    cluster: str
    platform: str
    # None until a worker has stored the GPUs' usage.
    at_ms: int | None
    # When `collect-cluster` last reported the pods. None if the cluster has no such collector.
    reported_ms: int | None
    pools: list[PoolView]
    nodes: dict[str, NodeView]
    work: list[Work]
    queue: list[Queued]
    incidents: list[PricedIncident]
    objects: list[FleetObject]
    # The pools that the ledger has ever had, including removed ones.
    booked_pools: frozenset[str]
    # By pool and state.
    node_counts: dict[tuple[str, NodeState], int]


def _by_pool(items: Iterable[_Item], pool_of: Callable[[_Item], str | None]) -> dict[str | None, list[_Item]]:
    found: dict[str | None, list[_Item]] = defaultdict(list)
    for each in items:
        found[pool_of(each)].append(each)
    return found


def _accumulated(database: Database, prices: Prices, cluster: str) -> dict[str, Accumulated]:
    found = {}
    for (pool,), own in find_charges(database, Scope(cluster), ["pool"], prices.billing.zone).items():
        cost, *others = totals_of({(): own}, prices.currency) or [add_up((), prices.currency)]
        amounts = {each.currency: float(each.total_usd) for each in others}
        found[pool] = Accumulated(float(cost.total_usd), cost.source, cost.currency, amounts)
    return found


def _without_leftovers(database: Database, prices: Prices, cluster: str, work: list[Work]) -> Iterator[Work]:
    """Work that ended on a node while another project had it is not given to the node's current project."""
    done = {each.node: each.project for each in work if each.state == "done" and each.project}
    project_of = cache(partial(prices.billing.project_of, cluster))
    joined_ms = joined_pools_ms(
        database, cluster, list(done), lambda node, pool: project_of(pool) == done[node]
    )
    for each in work:
        since_ms = to_ms(each.since) if each.since else 0
        is_leftover = each.state == "done" and since_ms < joined_ms.get(each.node, 0)
        yield replace(each, project="") if is_leftover else each


def read_cluster_view(database: Database, prices: Prices, cluster: str) -> ClusterView:
    stored, objects = read_usage(database, cluster), find_objects(database, Scope(cluster))[cluster]
    usage, incidents = stored or FleetUsage(cluster, 0, 0, 0, ()), open_incidents(database, cluster)
    nodes = {each.node.name: each for each in build_node_views(usage, objects, incidents, prices)}
    placed, costs = list(nodes.values()), _accumulated(database, prices, cluster)
    held = list(unit_shares(placed))
    work = list(_without_leftovers(database, prices, cluster, placed_work(objects, placed, held)))
    queue = explain_queue(objects, stored)
    work = [*waiting_in_line(cluster, queue, objects, placed, work), *held_work(cluster, objects), *work]
    bound = (o for o in objects if isinstance(o, Pod) and o.state != "finished" and o.node in nodes)
    pods, own_work = _by_pool(bound, lambda pod: nodes[pod.node].node.pool), _by_pool(work, lambda o: o.pool)
    own_held, minutes_end = _by_pool(held, lambda each: each.gpu.pool), to_datetime(usage.minutes_end_ms)
    pools = [
        build_pool_view(
            *(own, sum_workloads(own_held[pool], minutes_end), own_work[pool], pods[pool]),
            costs.get(pool or "", Accumulated(0, "rate estimate", prices.currency)),
        )
        for pool, own in _by_pool(placed, lambda each: each.node.pool).items()
    ]
    pools.sort(key=lambda each: each.card.name)
    times_ms = stored.at_ms if stored else None, last_reported_ms(objects)
    return ClusterView(
        *(cluster, _platform(objects, work), *times_ms, pools, nodes, work, queue, incidents, objects),
        frozenset(costs),
        count_by_pool(database, cluster),
    )


def _platform(objects: list[FleetObject], work: Iterable[Work]) -> str:
    if is_slurm(objects):
        return "slurm"
    if not all(isinstance(each, NodeCollector) for each in objects):
        return "kubernetes"
    return "slurm" if any(each.name.startswith("slurm/") for each in work) else "servers"
