"""Cost statements, pools' ledgers and capacity plans."""

import io
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

from fastapi import Depends, Query
from msgspec import Struct

from schemas.clock import to_datetime
from schemas.ledger import Cost, to_cents
from sinks.ledger.pool_history import PoolEntry, find_pools
from warpvane.finance.capacity.forecast import MAX_HORIZON_DAYS
from warpvane.finance.capacity.plan import PoolPlan, Summary
from warpvane.finance.capacity.workloads import Suggestion
from warpvane.finance.cost.exports import write_plain
from warpvane.finance.cost.focus import write_focus
from warpvane.finance.cost.rates import RateLine, rate_lines
from warpvane.finance.cost.statement import (
    GROUPINGS,
    CostLine,
    choose,
    ledger_columns,
    statement_in_cents,
    statements,
)
from warpvane.web.api import CsvFile, Page, Paging, Routes, Shared, Text, View, WholeView
from warpvane.web.views import spending
from warpvane.web.views.fleet import FleetView, NotFoundError

routes = Routes("cost")
Grouping = Literal[
    "cluster", "project", "pool", "team", "namespace", "workload", "user", "cost-centre", "model", "capacity"
]
# A file's name is cut from the front, where its period is, so no filter may make it too long.
_NAME_CHARS = 20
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
Currency = Annotated[str | None, Query(pattern="^[A-Z]{3}$", description="Only what was booked in this one.")]


class Statement(Struct):
    """One currency, in cents. Its lines add up to `cost`, which is `usage` plus the adjustments."""

    since: datetime
    until: datetime
    cost: Cost
    lines: Page[CostLine]
    usage: Cost
    adjustments_usd: dict[str, Decimal]
    adjustment_causes: list[spending.Cause]
    # For a closed month, what later months hold for it. It is no part of `cost`.
    adjusted_later_usd: Decimal
    # What the period also holds. Ask for its lines with `currency`.
    other_currencies: list[Cost]
    unallocated: Literal["apart", "shared", "mixed"]


def _keys(by: Grouping) -> list[str]:
    # The same name in two clusters is two workloads, each with its own page.
    return ["cluster"] * (by == "workload") + list(GROUPINGS[by])


@routes.get("/cost")
def get_cost(
    view: View, period: Period, paging: Paging, by: Grouping = "team", currency: Currency = None
) -> Statement:
    """What GPU time cost, the dearest first. By default in the present currency, if any was booked in it."""
    keys, present = _keys(by), view.prices.currency
    with spending.reading(view, period.span_ms(view), currency) as ledger:
        found = statements(ledger.charges(ledger_columns(keys)), keys, present)
        (since, until), policy = map(to_datetime, ledger.span_ms), ledger.policy
        (total, lines), others = choose([statement_in_cents(each) for each in found], currency, present)
        later = ledger.adjusted_later(period.month or "", total.cost.currency)
    causes = spending.causes(view, ledger.asked_ms) if total.adjustments_usd else []
    return Statement(
        *(since, until, total.cost, paging.of(lines), total.own, total.adjustments_usd),
        adjustment_causes=[each for each in causes if each.currency == total.cost.currency],
        adjusted_later_usd=to_cents(later),
        other_currencies=others,
        unallocated=policy,
    )


@routes.get("/cost/export")
def export_cost(
    view: View,
    period: Period,
    by: Grouping = "team",
    currency: Currency = None,
    form: Annotated[Literal["csv", "focus"], Query(alias="format")] = "csv",
) -> CsvFile:
    """The same statement whole and in every currency, as spreadsheet-safe CSV or as a FOCUS 1.2 dataset.

    The CSV has a row for each group and currency, and none for the total. After the group's columns come:

    - `gpu_hours`, `total`, the five states and `currency`: what to bill, adjustments included.
    - `source`, `energy_kwh`, `requested_gpu_hours`, `used_gpu_hours` and `unpriced_gpu_hours`: as in `Cost`.
    - `usage`, `usage_gpu_hours`, `usage_busy` and so on: the period's own time, without adjustments.
    - `adjustments` and `adjusted_months`: what was posted for closed months, and for which.
    - `period_start`, `period_end` and `timezone`: the period, whose end is exclusive.
    - `filter_cluster`, `filter_project`, `filter_currency` and `unallocated_policy`: what was asked for.

    FOCUS has a row for each billing month, owner, state and rate, whatever `by` says. Billed, effective and
    contracted cost are your rate times `PricingQuantity`, and list cost is the default price times that.
    Nothing is rounded to cents. An adjustment is a `Correction` that is billed in the month it was posted
    to, and whose charge period is the month that it corrects.
    """
    text, zone = io.StringIO(), view.prices.billing.zone
    with spending.reading(view, period.span_ms(view), currency) as ledger:
        if form == "focus":
            write_focus(text, ledger)
        else:
            write_plain(text, ledger, _keys(by))
        first, last = (
            to_datetime(each).astimezone(zone) for each in (ledger.span_ms[0], ledger.span_ms[1] - 1)
        )
    filters = {"cluster": view.cluster, "project": "-".join(sorted(view.projects or ())), "in": currency}
    name = [
        "warpvane-cost",
        period.month or f"{first:%Y-%m-%d}-to-{last:%Y-%m-%d}",
        "focus" if form == "focus" else f"by-{by}",
        *(f"{word}-{value[:_NAME_CHARS]}" for word, value in filters.items() if value),
    ]
    return CsvFile(text.getvalue(), f"{'-'.join(name)}.csv")


@routes.get("/cost/rates")
def list_rates(view: View, period: Period, paging: Paging, currency: Currency = None) -> Page[RateLine]:
    """The GPU-hours that were booked at each rate, for each pool and model."""
    with spending.reading(view, period.span_ms(view), currency) as ledger:
        return paging.of(rate_lines(ledger))


@routes.get("/cost/history")
def list_spending(
    view: View, period: Period, paging: Paging, currency: Currency = None
) -> Page[spending.Spent]:
    """Cost by currency and state for each hour, or for each billing day if the period is over eight days."""
    return paging.of(spending.spending(view, period.span_ms(view), currency))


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


@routes.get("/capacity/summary")
def get_capacity_summary(view: View, shared: Shared, days: Horizon = 28) -> Summary:
    """What `warpvane capacity` says of all the forecasts and suggestions together, and their time zone."""
    return shared.plans.shown(view, days).summary


@routes.get("/capacity/suggestions")
def list_suggestions(view: View, shared: Shared, paging: Paging, days: Horizon = 28) -> Page[Suggestion]:
    """Workloads that could ask for less, the largest saving first."""
    return paging.of(shared.plans.shown(view, days).suggestions)
