"""Books a period again under today's settings. No row changes: each is reversed, and its successor added."""

import secrets
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from decimal import Decimal

from msgspec import Struct
from sqlalchemy import Connection, func, or_, select

from schemas.clock import HOUR_MS, MAX_TIME_MS, MINUTE_MS, to_datetime, to_ms
from schemas.ledger import Account, Amounts, LedgerDelta, Rate, round_usd
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import REPRICING_LOCK, Database
from sinks.goodput.repricing import reprice_goodput
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import is_pruned, starting_within, within
from sinks.ledger.entries import Entries, Entry, Pricer, add_to
from sinks.ledger.prices import Prices
from sinks.ledger.rows import Adjustment, Worth, post, worth_by_month

# A worker that adds to the same sums waits for one step at most.
_STEP_MS = 2 * HOUR_MS


class Movement(Struct, frozen=True):
    """By how much one month's time has changed another's total, or its own."""

    id: str
    for_month: str
    posted_month: str
    currency: str
    kind: str
    gpu_hours: float
    amount: Decimal
    made_at: datetime
    made_by: str
    reason: str


class Repricing:
    def __init__(self, prices: Prices, by: str, reason: str, dry_run: bool) -> None:
        self._prices = prices
        self._dry_run = dry_run
        self._why = Adjustment(f"reprice-{secrets.token_hex(4)}", "reprice", by, reason)
        self._worth: Worth = {}
        self.rows = 0
        # Rows that stay as they are: with no price today, closed in another currency, or partly pruned.
        self.unpriced_models: set[str] = set()
        self.foreign_months: set[str] = set()
        self.pruned_months: set[str] = set()

    def run(self, database: Database, cluster: str | None, start_ms: int, end_ms: int) -> list[Movement]:
        """It commits step by step. After a failure, running it again does the rest."""
        with database.transaction(write=False) as connection:
            steps, calendar = list(_steps(connection, start_ms, end_ms)), Calendar(connection, UTC)
            for month, (first_ms, last_ms) in calendar.closed_ms.items():
                if start_ms < last_ms and first_ms < end_ms and is_pruned(connection, calendar, month):
                    self.pruned_months.add(month)
        for step in steps:
            with database.transaction(REPRICING_LOCK, write=not self._dry_run) as connection:
                calendar = Calendar.locked(database, connection, self._prices.billing.zone)
                for name, booked in sorted(_net_entries(connection, cluster, *step).items()):
                    entries = self._corrections(calendar, name, booked, _booked_until_ms(connection, name))
                    self.rows += len(entries)
                    for key, (gpu_ms, amount) in worth_by_month(calendar, entries).items():
                        before = self._worth.get(key, (0, Decimal(0)))
                        self._worth[key] = before[0] + gpu_ms, before[1] + amount
                    if entries and not self._dry_run:
                        post(database, connection, calendar, name, entries, self._why)
                        reprice_goodput(
                            database, connection, self._prices, calendar, name, step, self.pruned_months
                        )
        id, kind, by, reason = self._why
        return [
            Movement(id, *key, kind, round(gpu_ms / HOUR_MS, 6), round_usd(amount), wall_clock(), by, reason)
            for key, (gpu_ms, amount) in sorted(self._worth.items())
        ]

    def _corrections(self, calendar: Calendar, cluster: str, booked: Entries, until_ms: int) -> Entries:
        pricer = Pricer(self._prices, cluster, calendar.bounds_ms)
        entries: Entries = {}
        for old, amounts in booked.items():
            month = calendar.closed_month(old.start_ms)
            # Less than nothing is a reversal that has outlasted its row.
            if amounts.gpu_ms <= 0 or month in self.pruned_months:
                continue
            if month and old.currency != self._prices.currency:
                self.foreign_months.add(month)
                continue
            parts = [
                (self._successor(old, new), part) for new, part in _parts(pricer, old, amounts, until_ms)
            ]
            if any(new[2:] != old[2:] for new, _ in parts):
                for entry, part in ((old, amounts.negated()), *parts):
                    add_to(entries, entry, part)
        return {entry: amounts for entry, amounts in entries.items() if amounts.gpu_ms}

    def _successor(self, old: Entry, new: Entry) -> Entry:
        """A price that is missing is more likely the wrong settings file than a wish for the fallback."""
        if old.rate.priced and not new.rate.priced:
            self.unpriced_models.add(old.account.model)
            return new._replace(rate=old.rate, currency=old.currency)
        return new


def _booked_until_ms(connection: Connection, cluster: str) -> int:
    row = tables.ledger_cursors.c
    until = connection.scalar(select(func.max(row.booked_until)).where(row.cluster == cluster))
    return to_ms(until) if until else MAX_TIME_MS


def _parts(pricer: Pricer, old: Entry, amounts: Amounts, until_ms: int) -> Iterator[tuple[Entry, Amounts]]:
    hour_ms, first = old.start_ms - old.start_ms % HOUR_MS, old.start_ms % HOUR_MS // MINUTE_MS
    # The hour under way has no time past `until_ms`, so a rate that begins later gets none.
    minutes = (
        min(-((old.start_ms - until_ms) // MINUTE_MS), old.minutes)
        if until_ms > old.start_ms
        else old.minutes
    )
    for start, end, part in pricer.divide(
        LedgerDelta(hour_ms, old.account, old.state, *amounts, first, minutes)
    ):
        start, end = max(start, first), min(end, first + minutes)
        yield pricer.entry(hour_ms + start * MINUTE_MS, end - start, old.account, old.state), part


def _steps(connection: Connection, start_ms: int, end_ms: int) -> Iterator[tuple[int, int]]:
    """Only over the time that has rows."""
    row = tables.ledger.c
    ends = (select(pick(column)) for column in (row.hour, row.for_start) for pick in (func.min, func.max))
    if known_ms := [to_ms(moment) for moment in map(connection.scalar, ends) if moment]:
        start_ms, end_ms = max(start_ms, min(known_ms)), min(end_ms, max(known_ms) + HOUR_MS)
        yield from ((at_ms, min(at_ms + _STEP_MS, end_ms)) for at_ms in range(start_ms, end_ms, _STEP_MS))


def _net_entries(
    connection: Connection, cluster: str | None, start_ms: int, end_ms: int
) -> dict[str, Entries]:
    """What is booked for that time after all earlier adjustments, wherever they were posted."""
    row = tables.ledger.c
    in_place = starting_within(tables.ledger, start_ms, end_ms) & row.for_start.is_(None)
    posted_later = (row.for_start >= to_datetime(start_ms)) & (row.for_start < to_datetime(end_ms))
    query = select(tables.ledger).where(
        or_(in_place, posted_later), *[row.cluster == cluster] * bool(cluster)
    )
    found: dict[str, Entries] = {}
    for each in connection.execute(query).all():
        at_ms = to_ms(each.for_start) if each.for_start else to_ms(each.hour) + each.minute * MINUTE_MS
        account = Account(*(getattr(each, name) for name in Account._fields))
        rate = Rate(each.usd_per_hour, each.priced)
        entry = Entry(at_ms, each.for_minutes or each.minutes, account, each.state, rate, each.currency)
        add_to(found.setdefault(each.cluster, {}), entry, Amounts(each.gpu_ms, each.energy_mj, each.used_us))
    return found


def find_movements(database: Database) -> list[Movement]:
    row = tables.adjustments.c
    with database.transaction(write=False) as connection:
        rows = connection.execute(
            select(tables.adjustments).order_by(row.posted_month, row.made_at, row.for_month)
        )
        found = [each._asdict() for each in rows]
    return [Movement(gpu_hours=round(each.pop("gpu_ms") / HOUR_MS, 6), **each) for each in found]


def find_posted(
    connection: Connection, cluster: str | None, projects: Collection[str] | None, span: tuple[int, int]
) -> set[tuple[str, str, str]]:
    """The id, closed month and currency of each adjustment that has rows in the period."""
    row = tables.ledger.c
    query = select(row.adjustment, row.for_month, row.currency).where(
        row.for_start.is_not(None), *within(tables.ledger, cluster, projects, span)
    )
    return {(id, month, currency) for id, month, currency in connection.execute(query.distinct())}
