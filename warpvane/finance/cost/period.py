"""Reads one period of the ledger, for the command line and the dashboard alike."""

from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Literal, NamedTuple

from sqlalchemy import Connection

from schemas.clock import MAX_TIME_MS
from schemas.ledger import add_up
from sinks.ledger.billing import Policy
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import as_booked_ms, booked_months, booked_span_ms
from sinks.ledger.prices import Prices
from sinks.ledger.totals import Charges
from warpvane.finance.cost.sharing import Sharing


class Filters(NamedTuple):
    """None is all. A row belongs to the project that it was booked to, wherever its pool is now."""

    cluster: str | None = None
    projects: Collection[str] | None = None
    currency: str | None = None


class LedgerPeriod:
    """`asked_ms` has 0 or `MAX_TIME_MS` for an open end. `forced` replaces every month's policy."""

    def __init__(
        self,
        connection: Connection,
        calendar: Calendar,
        prices: Prices,
        asked_ms: tuple[int, int],
        filters: Filters,
        forced: Policy | None = None,
    ) -> None:
        self.connection, self.calendar, self.filters = connection, calendar, filters
        self.asked_ms, self.present_currency = asked_ms, prices.currency
        self._sharing = Sharing(connection, calendar, prices.billing.unallocated, forced)

    @cached_property
    def span_ms(self) -> tuple[int, int]:
        """The bounds that the rows really have. An open end is where the ledger ends."""
        start_ms, end_ms = (as_booked_ms(self.connection, each) for each in self.asked_ms)
        first_ms, last_ms = booked_span_ms(self.connection, self.calendar) or (start_ms, end_ms)
        return start_ms or first_ms, last_ms if self.asked_ms[1] == MAX_TIME_MS else end_ms

    @cached_property
    def policy(self) -> Policy | Literal["mixed"]:
        applied = self._sharing.policies(self.asked_ms)
        return next(iter(applied)) if len(applied) == 1 else "mixed"

    def charges(self, by: Sequence[str]) -> Charges:
        """In every currency, so that a statement can name those that it leaves out."""
        return self._read(self.asked_ms, by)

    def by_month(self, by: Sequence[str]) -> Iterator[tuple[str, Charges]]:
        for month, own_ms in booked_months(self.connection, self.calendar, self.asked_ms):
            yield month, self._read(own_ms, by)

    def adjusted_later(self, month: str, currency: str) -> Decimal:
        """What later months hold for a closed one."""
        if month not in self.calendar.closed_ms:
            return Decimal(0)
        later = self._read((self.calendar.closed_ms[month][1], MAX_TIME_MS), ()).get((), ())
        return add_up(o for o in later if (o.for_month, o.currency) == (month, currency)).total_usd

    def _read(self, span_ms: tuple[int, int], by: Sequence[str]) -> Charges:
        cluster, projects, _ = self.filters
        if projects is None:
            return self._sharing.read(cluster, span_ms, by)
        found = Charges()
        for (project, *group), own in self._sharing.read(cluster, span_ms, ["project", *by]).items():
            if project in projects:
                found.setdefault(tuple(group), []).extend(own)
        return found
