"""What was spent, within a caller's projects."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from schemas.clock import DAY_MS, HOUR_MS, to_datetime, to_ms
from schemas.ledger import LEDGER_STATES, LedgerState, round_usd
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import Charges, find_spending, span_ms
from sinks.queries import Scope
from warpvane.cost.sharing import Sharing
from warpvane.views.fleet import FleetView

_MAX_HOURLY_DAYS = 8


class Spent(Struct):
    starts_at: datetime
    usd: dict[LedgerState, Decimal]


def period_ms(view: FleetView, month: str | None, days: int) -> tuple[int, int]:
    """A billing month, or the days up to the newest data."""
    with view.database.transaction(write=False) as connection:
        calendar = Calendar(connection, view.prices.billing.zone)
        if month:
            return calendar.span_ms(month)
        until_ms = max((each.at_ms for each in view.pictures if each.at_ms), default=view.now_ms)
        until_ms += HOUR_MS - until_ms % HOUR_MS
        return span_ms(calendar, Scope(None, to_datetime(until_ms - days * DAY_MS), to_datetime(until_ms)))


def charges_of(view: FleetView, span: tuple[int, int], columns: Sequence[str]) -> Charges:
    """A row belongs to the project that it was booked to, wherever its pool is now."""
    prices, found = view.prices, Charges()
    with view.database.transaction(write=False) as connection:
        sharing = Sharing(
            connection, Calendar(connection, prices.billing.zone), prices.billing.unallocated, None
        )
        charges = sharing.read(view.cluster, span, ["project", *columns])
    for (project, *group), own in charges.items():
        if view.shows(project) and (own := [each for each in own if each.currency == prices.currency]):
            found.setdefault(tuple(group), []).extend(own)
    return found


def spending(view: FleetView, span: tuple[int, int]) -> list[Spent]:
    """By the hour, or for a longer period by the billing day."""
    zone, hourly = view.prices.billing.zone, span[1] - span[0] <= _MAX_HOURLY_DAYS * DAY_MS
    steps: dict[int, dict[LedgerState, Decimal]] = defaultdict(
        lambda: dict.fromkeys(LEDGER_STATES, Decimal(0))
    )
    for at, state, usd in find_spending(
        view.database, view.cluster, view.projects, view.prices.currency, span
    ):
        start = at.replace(minute=0) if hourly else at.astimezone(zone).replace(hour=0, minute=0)
        steps[to_ms(start)][state] += usd
    return [
        Spent(to_datetime(at_ms), {state: round_usd(usd) for state, usd in own.items()})
        for at_ms, own in sorted(steps.items())
    ]
