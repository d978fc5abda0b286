"""Caches capacity plans, which take seconds to make and change only by the hour."""

import threading
import time
from collections.abc import Container

from msgspec.structs import replace

from schemas.clock import to_datetime
from sinks.database.connection import Database
from sinks.ledger.pool_hours import last_booked_hour_ms
from sinks.ledger.prices import Prices
from warpvane.finance.capacity.backlog import Backlogs, backlogs_of
from warpvane.finance.capacity.plan import Plan, Question, make_plan
from warpvane.finance.capacity.wording import worded
from warpvane.web.views.cluster_view import ClusterView
from warpvane.web.views.fleet import FleetView

_KEPT_S, _MOST_KEPT = 300, 64


def _backlogs(cluster_view: ClusterView, shown: Container[tuple[str, ...]] | None = None) -> Backlogs:
    """`shown` has the cluster, kind, namespace and name of the only work that may be counted."""
    queue = (
        each
        for each in cluster_view.queue
        if shown is None
        or (cluster_view.cluster, each.work.source, each.work.namespace, each.work.name) in shown
    )
    return backlogs_of(queue, cluster_view.reported_ms, cluster_view.at_ms)


class Plans:
    def __init__(self, database: Database, prices: Prices) -> None:
        self._database, self._prices = database, prices
        self._made: dict[tuple[Question, object], tuple[float, Plan]] = {}
        self._making = threading.Lock()

    def _plan(self, question: Question, version: object) -> Plan:
        with self._making:
            now_s = time.monotonic()
            self._made = dict([each for each in self._made.items() if each[1][0] > now_s][-_MOST_KEPT:])
            if (key := (question, version)) not in self._made:
                self._made[key] = now_s + _KEPT_S, make_plan(self._database, self._prices, question)
            return self._made[key][1]

    def _version(self, view: FleetView, backlogs: dict[str, Backlogs]) -> object:
        """A new pool, a new hour or an autoscaler at its maximum must not wait for the old plan to expire."""
        with self._database.transaction(write=False) as connection:
            return tuple(
                (
                    each.booked_pools,
                    last_booked_hour_ms(connection, each.cluster),
                    frozenset(pool for pool, own in backlogs[each.cluster].items() if own.is_at_maximum),
                )
                for each in view.all_cluster_views
            )

    def shown(self, view: FleetView, horizon_days: int) -> Plan:
        """The forecasts may come from the cache, but the waiting work is always current."""
        backlogs = {each.cluster: _backlogs(each) for each in view.all_cluster_views}
        plan = self._plan(Question(view.cluster, horizon_days=horizon_days), self._version(view, backlogs))
        if view.scope is not None:
            own = {(each.cluster, each.kind, each.namespace, each.name) for each in view.waiting}
            backlogs = {each.cluster: _backlogs(each, own) for each in view.all_cluster_views}

        def shows_all(cluster: str, pools: tuple[str, ...]) -> bool:
            return all(view.shows_pool(cluster, pool) for pool in pools)

        narrowed = replace(
            plan,
            pools=[
                replace(each, waiting=backlogs.get(each.cluster, {}).get((each.pool, each.model)))
                for each in plan.pools
                if view.shows_pool(each.cluster, each.pool)
            ],
            suggestions=[each for each in plan.suggestions if shows_all(each.cluster, each.pools)],
            left_alone=[each for each in plan.left_alone if shows_all(each.cluster, each.pools)],
            ended_clusters=plan.ended_clusters if view.projects is None else {},
        )
        return worded(narrowed, to_datetime(view.now_ms))
