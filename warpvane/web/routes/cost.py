"""Cost statements, pools' ledgers and capacity plans."""

import io
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Depends, Query
from msgspec import Struct

from schemas.clock import to_datetime
from schemas.ledger import Cost
from sinks.ledger.pool_history import PoolEntry, find_pools
from warpvane.capacity.forecast import MAX_HORIZON_DAYS
from warpvane.capacity.plan import PoolPlan
from warpvane.capacity.workloads import Suggestion
from warpvane.cost.exports import write_plain
from warpvane.cost.statement import GROUPINGS, CostLine, cost_lines, in_cents, ledger_columns
from warpvane.views import spending
from warpvane.views.fleet import FleetView, NotFoundError
from warpvane.web.api import CsvFile, Page, Paging, Routes, Shared, Text, View, WholeView

routes = Routes("cost")
Grouping = Literal[
    "cluster", "project", "pool", "team", "namespace", "workload", "user", "cost-centre", "model", "capacity"
]
Horizon = Annotated[int, Query(ge=1, le=MAX_HORIZON_DAYS)]


@dataclass
class _Period:
    days: Annotated[int, Query(ge=1, le=366, description="Up to the newest data.")] = 30
    month: Annotated[str | None, Query(pattern=r"^[0-9]{4}-[0-9]{2}$", description="In place of `days`.")] = (
        None
    )

    def span_ms(self, view: FleetView) -> tuple[int, int]:
        return spending.period_ms(view, self.month, self.days)


Period = Annotated[_Period, Depends()]


class Statement(Struct):
    """In cents, so that all its lines add up to `cost`."""

    since: datetime
    until: datetime
    cost: Cost
    lines: Page[CostLine]


def _lines(view: FleetView, span_ms: tuple[int, int], by: Grouping) -> tuple[list[str], Cost, list[CostLine]]:
    # The same name in two clusters is two workloads, each with its own page.
    keys = ["cluster"] * (by == "workload") + list(GROUPINGS[by])
    return keys, *cost_lines(
        spending.charges_of(view, span_ms, ledger_columns(keys)), keys, view.prices.currency
    )


@routes.get("/cost")
def get_cost(view: View, period: Period, paging: Paging, by: Grouping = "team") -> Statement:
    """What GPU time cost in the present currency, the dearest first."""
    span_ms = period.span_ms(view)
    total, lines = in_cents(*_lines(view, span_ms, by)[1:])
    return Statement(to_datetime(span_ms[0]), to_datetime(span_ms[1]), total, paging.of(lines))


@routes.get("/cost/export")
def export_cost(view: View, period: Period, by: Grouping = "team") -> CsvFile:
    """The same statement whole, as spreadsheet-safe CSV."""
    write_plain(text := io.StringIO(), *_lines(view, period.span_ms(view), by))
    return CsvFile(text.getvalue(), f"warpvane-cost-by-{by}.csv")


@routes.get("/cost/history")
def list_spending(view: View, period: Period, paging: Paging) -> Page[spending.Spent]:
    """Cost by state for each hour, or for each billing day if the period is over eight days."""
    return paging.of(spending.spending(view, period.span_ms(view)))


@routes.get("/pool/ledger")
def list_pool_entries(view: WholeView, paging: Paging, cluster: Text, pool: Text) -> Page[PoolEntry]:
    """When a pool got, changed and gave up its GPUs, with its rate and running cost. The newest first."""
    if not view.shows_pool(cluster, pool):
        raise NotFoundError("there is no such pool")
    return paging.of(
        [o for each in find_pools(view.database, view.prices, cluster, pool) for o in each.entries][::-1]
    )


@routes.get("/capacity")
def list_forecasts(view: View, shared: Shared, paging: Paging, days: Horizon = 28) -> Page[PoolPlan]:
    """Each pool's demand ahead, the most pressing first."""
    return paging.of(shared.plans.shown(view, days).pools)


@routes.get("/capacity/suggestions")
def list_suggestions(view: View, shared: Shared, paging: Paging, days: Horizon = 28) -> Page[Suggestion]:
    """Workloads that could ask for less, the largest saving first."""
    return paging.of(shared.plans.shown(view, days).suggestions)
