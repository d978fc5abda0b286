"""Closes a month: its rows are summed once, and nothing is written to it again."""

from collections.abc import Iterator
from datetime import UTC
from decimal import Decimal

from msgspec.structs import asdict
from sqlalchemy import Connection, delete, insert, select

from schemas.clock import MINUTE_MS, to_datetime
from schemas.errors import UserError
from schemas.ledger import Account, Amounts, to_cents
from schemas.text import listed
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import CLOSING_LOCK, Database
from sinks.ledger.billing import BillingSettings
from sinks.ledger.calendar import Calendar, Settlement
from sinks.ledger.charges import read_charges
from sinks.ledger.rows import Line, settle_lines
from sinks.ledger.totals import Charges, totals_of

# The ledger is written every five minutes, for time that ended a little before.
_BOOKED_WITHIN_MS = 10 * MINUTE_MS
_COLUMNS = "cluster", *Account._fields


class ClosedMonth(Settlement, frozen=True):
    """`total` is in the currency that has most of the month's time."""

    other_currencies: dict[str, Decimal]

    @property
    def totals(self) -> dict[str, Decimal]:
        return {self.currency: self.total} | self.other_currencies


def close_month(
    database: Database, billing: BillingSettings, month: str, by: str, note: str, force: bool
) -> ClosedMonth:
    with database.transaction(CLOSING_LOCK) as connection:
        calendar, now = Calendar(connection, billing.zone), wall_clock()
        start_ms, end_ms = span = calendar.span_ms(month)
        if known := calendar.settlements.get(month):
            raise UserError(f"{month} was closed on {known.closed_at:%Y-%m-%d} by {known.closed_by}")
        if to_datetime(end_ms) > now:
            raise UserError(f"{month} isn't over in {billing.timezone}")
        if not totals_of(charges := read_charges(connection, calendar, None, span, _COLUMNS)):
            raise UserError(f"no GPU time is booked in {month}")
        if not force and (objections := list(_objections(connection, charges, month, end_ms))):
            raise UserError(f"{'; and '.join(objections)}. To close {month} as it is, pass --force")
        cost = max(totals_of(charges), key=lambda each: each.gpu_hours)
        period = month, to_datetime(start_ms), to_datetime(end_ms), billing.timezone, billing.unallocated
        settlement = Settlement(*period, cost.currency, to_cents(cost.total_usd), now, by, note)
        connection.execute(insert(tables.settlements).values(asdict(settlement)))
        # A pruning that forgot this month may have been cut short.
        connection.execute(delete(tables.settled_lines).filter_by(month=month))
        settle_lines(database, connection, month, _lines(charges))
        return _with_totals(settlement, charges)


def find_closed_months(database: Database) -> list[ClosedMonth]:
    with database.transaction(write=False) as connection:
        calendar = Calendar(connection, UTC)
        return [
            _with_totals(each, read_charges(connection, calendar, None, calendar.closed_ms[month], ()))
            for month, each in calendar.settlements.items()
        ]


def _with_totals(closed: Settlement, charges: Charges) -> ClosedMonth:
    others = (each for each in totals_of(charges) if each.currency != closed.currency)
    return ClosedMonth(**asdict(closed), other_currencies={o.currency: to_cents(o.total_usd) for o in others})


def _lines(charges: Charges) -> Iterator[tuple[str, Line, Amounts]]:
    for (cluster, *account), own in charges.items():
        for each in own:
            what = each.state, each.rate, each.currency, each.for_month, each.used_us is not None
            amounts = Amounts(each.gpu_ms, each.energy_mj, each.used_us)
            yield cluster, Line(Account(*account), *what), amounts


def _objections(connection: Connection, charges: Charges, month: str, end_ms: int) -> Iterator[str]:
    cluster = tables.clusters.c
    unread = select(cluster.name).where(
        cluster.live,
        cluster.last_time_ms < end_ms + _BOOKED_WITHIN_MS,
        cluster.name.in_({key[0] for key in charges}),
    )
    if names := sorted(connection.scalars(unread)):
        yield f"the log of {listed(names)} hasn't been read past the end of the month, so more may come"
    if len(costs := totals_of(charges)) > 1:
        yield f"it is booked in {listed([each.currency for each in costs])}, so it would have a total in each"
    unpriced = {
        model or "GPUs of no known model"
        for (_, model, *_), own in charges.items()
        if any(not each.rate.priced and each.gpu_ms > 0 for each in own)
    }
    if unpriced:
        fix = f"set one and run `warpvane cost reprice --month {month}`"
        yield f"there is no price for {listed(sorted(unpriced))} ({fix})"
