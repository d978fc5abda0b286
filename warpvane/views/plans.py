"""Capacity plans, which take seconds to make and change by the hour."""

import threading
import time

from msgspec.structs import replace

from sinks.database import Database
from sinks.prices import Prices
from warpvane.capacity.plan import Plan, Question, make_plan
from warpvane.views.fleet import FleetView

_KEPT_S, _MOST_KEPT = 300, 64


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

    def shown(self, view: FleetView, horizon_days: int) -> Plan:
        # A pool's first booking must not wait for the old plan to expire.
        booked = tuple(each.booked_pools for each in view.pictures)
        plan = self._plan(Question(view.cluster, horizon_days=horizon_days), booked)

        def shows_all(cluster: str, pools: tuple[str, ...]) -> bool:
            return all(view.shows_pool(cluster, pool) for pool in pools)

        pools = [each for each in plan.pools if view.shows_pool(each.cluster, each.pool)]
        return replace(
            plan,
            # What waits for a pool may be any project's.
            pools=pools if view.scope is None else [replace(each, waiting=None) for each in pools],
            suggestions=[each for each in plan.suggestions if shows_all(each.cluster, each.pools)],
            left_alone=[each for each in plan.left_alone if shows_all(each.cluster, each.pools)],
            ended_clusters=plan.ended_clusters if view.projects is None else {},
        )
