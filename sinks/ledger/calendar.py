"""Which months are closed, and so where a row of any time may be written."""

from datetime import datetime, timedelta, tzinfo
from decimal import Decimal

from msgspec import Struct
from sqlalchemy import Connection, func, select

from schemas.clock import to_datetime, to_ms
from sinks.database import tables
from sinks.database.connection import CLOSING_LOCK, Database
from sinks.ledger.billing import Policy, month_of, month_span_ms


class Settlement(Struct, frozen=True):
    month: str
    starts_at: datetime
    ends_at: datetime
    timezone: str
    unallocated: Policy
    currency: str
    total: Decimal
    closed_at: datetime
    closed_by: str
    note: str


class Calendar:
    def __init__(self, connection: Connection, zone: tzinfo) -> None:
        self.zone = zone
        stored = connection.execute(select(tables.settlements).order_by(tables.settlements.c.month))
        self.settlements = {row.month: Settlement(**row._asdict()) for row in stored}
        self.closed_ms = {
            month: (to_ms(each.starts_at), to_ms(each.ends_at)) for month, each in self.settlements.items()
        }
        self.bounds_ms = {at_ms for span_ms in self.closed_ms.values() for at_ms in span_ms}

    @classmethod
    def locked(cls, database: Database, connection: Connection, zone: tzinfo) -> "Calendar":
        """A calendar in which no month can close until this transaction ends."""
        if not database.is_sqlite:
            connection.execute(select(func.pg_advisory_xact_lock_shared(CLOSING_LOCK)))
        return cls(connection, zone)

    def span_ms(self, month: str) -> tuple[int, int]:
        """A month meets its closed neighbours, also where the time zone has changed since."""
        start_ms, end_ms = month_span_ms(month, self.zone)
        if month in self.closed_ms:
            return self.closed_ms[month]
        before = self.closed_ms.get(month_of(to_datetime(start_ms) - timedelta(days=2), self.zone))
        after = self.closed_ms.get(month_of(to_datetime(end_ms) + timedelta(days=2), self.zone))
        return before[1] if before else start_ms, after[0] if after else end_ms

    def closed_month(self, at_ms: int) -> str | None:
        return next((month for month, (start, end) in self.closed_ms.items() if start <= at_ms < end), None)

    def first_open_ms(self, at_ms: int) -> int:
        while month := self.closed_month(at_ms):
            at_ms = self.closed_ms[month][1]
        return at_ms

    def month_at(self, at_ms: int) -> str:
        near = (month_of(to_datetime(at_ms) + timedelta(days=days), self.zone) for days in (0, -2, 2))
        return next(month for month in near if self.span_ms(month)[0] <= at_ms < self.span_ms(month)[1])
