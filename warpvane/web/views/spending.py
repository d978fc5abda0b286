"""What was spent, within a caller's projects."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from schemas.clock import DAY_MS, HOUR_MS, to_datetime, to_ms
from schemas.ledger import LEDGER_STATES, LedgerState, round_usd
from sinks.database.queries import Scope
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import find_spending, span_ms
from sinks.ledger.repricing import find_movements, find_posted
from warpvane.finance.cost.period import Filters, LedgerPeriod
from warpvane.web.views.fleet import FleetView

_MAX_HOURLY_DAYS = 8


class Spent(Struct):
    """`usd` is the step's own time. `adjustments_usd` was posted to it for closed months."""

    starts_at: datetime
    usd: dict[LedgerState, Decimal]
    currency: str
    adjustments_usd: Decimal


class Cause(Struct):
    """Why a closed month was adjusted. A project's viewer gets no `made_by` or `reason`."""

    for_month: str
    currency: str
    kind: str
    made_at: datetime
    made_by: str
    reason: str


def period_ms(view: FleetView, month: str | None, days: int) -> tuple[int, int]:
    """A billing month, or the days up to the newest data."""
    with view.database.transaction(write=False) as connection:
        calendar = Calendar(connection, view.prices.billing.zone)
        if month:
            return calendar.span_ms(month)
        newest_ms = max((each.at_ms for each in view.cluster_views if each.at_ms), default=view.now_ms)
        # It starts where `--since` and the report do, so that all give the same figures.
        since_ms, until_ms = newest_ms - days * DAY_MS, newest_ms + HOUR_MS - newest_ms % HOUR_MS
        return span_ms(calendar, Scope(None, to_datetime(since_ms), to_datetime(until_ms)))


@contextmanager
def reading(view: FleetView, span: tuple[int, int], currency: str | None) -> Iterator[LedgerPeriod]:
    with view.database.transaction(write=False) as connection:
        calendar = Calendar(connection, view.prices.billing.zone)
        yield LedgerPeriod(
            connection, calendar, view.prices, span, Filters(view.cluster, view.projects, currency)
        )


def causes(view: FleetView, span: tuple[int, int]) -> list[Cause]:
    with view.database.transaction(write=False) as connection:
        posted = find_posted(connection, view.cluster, view.projects, span)
    # A reason is written for the whole fleet, and may name another project.
    return [
        Cause(
            o.for_month,
            o.currency,
            o.kind,
            o.made_at,
            *(("", "") if view.scope is not None else (o.made_by, o.reason)),
        )
        for o in find_movements(view.database)
        if (o.id, o.for_month, o.currency) in posted and o.for_month != o.posted_month
    ]


def spending(view: FleetView, span: tuple[int, int], currency: str | None) -> list[Spent]:
    """For each currency, by the hour, or for a longer period by the billing day."""
    zone, hourly = view.prices.billing.zone, span[1] - span[0] <= _MAX_HOURLY_DAYS * DAY_MS
    steps: dict[tuple[int, str], Spent] = {}
    for each in find_spending(view.database, view.cluster, view.projects, span):
        start = each.at.replace(minute=0) if hourly else each.at.astimezone(zone).replace(hour=0, minute=0)
        if (key := (to_ms(start), each.currency)) not in steps:
            steps[key] = Spent(
                to_datetime(key[0]), dict.fromkeys(LEDGER_STATES, Decimal(0)), key[1], Decimal(0)
            )
        if each.for_month:
            steps[key].adjustments_usd += each.amount
        else:
            steps[key].usd[each.state] += each.amount
    return [
        Spent(
            o.starts_at,
            {state: round_usd(usd) for state, usd in o.usd.items()},
            code,
            round_usd(o.adjustments_usd),
        )
        for (_, code), o in sorted(steps.items())
        if currency in (None, code)
    ]
