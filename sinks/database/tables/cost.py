"""The tables of the ledger, its sums, and closed months."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    Index,
    Integer,
    Table,
    Text,
)

from sinks.database.column_types import Instant, Json, Usd
from sinks.database.tables.base import metadata, where


def _texts(names: str) -> list[Column[Any]]:
    return [Column(name, Text, nullable=False, server_default="") for name in names.split()]


def _booking(owners: str, more_owners: str = "user_name cost_centre") -> list[Column[Any]]:
    return [
        Column("cluster", Text, primary_key=True),
        # A digest of every column but the amounts: a new price or team starts a new row.
        Column("key", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("model", *owners.split(), "state")),
        Column("usd_per_hour", Usd, nullable=False),
        Column("priced", Boolean, nullable=False),
        Column("gpu_ms", BigInteger, nullable=False),
        *_texts(f"{more_owners} pool project capacity"),
        Column("currency", Text, nullable=False, server_default="USD"),
        # The closed month that an adjustment row corrects, as 2026-04.
        *_texts("for_month"),
        # Null where nothing was measured. `used_us` is GPU time times utilisation.
        Column("energy_mj", BigInteger),
        Column("used_us", BigInteger),
    ]


def _part_of_hour() -> list[Column[Any]]:
    """An hour is cut where its rate changes, and at midnight in the billing time zone."""
    return [
        Column("minute", Integer, nullable=False, server_default="0"),
        Column("minutes", Integer, nullable=False, server_default="60"),
    ]


ledger = Table(
    "ledger",
    metadata,
    Column("hour", Instant, primary_key=True),
    *_booking("namespace workload team"),
    *_part_of_hour(),
    # On an adjustment row, its entry in `adjustments`, and where it is posted to a later month, its own time.
    *_texts("adjustment"),
    Column("for_start", Instant),
    Column("for_minutes", Integer),
    Index("ledger_posted_later", "for_start", **where("for_start IS NOT NULL")),
)

# These three are sums of `ledger`, in UTC. Whatever writes to it must write to them in the same transaction.
ledger_days = Table(
    "ledger_days",
    metadata,
    Column("day", Date, primary_key=True),
    *_booking("namespace workload team"),
    Index("ledger_days_by_workload", "workload", "day"),
)

ledger_months = Table(
    "ledger_months",
    metadata,
    Column("month", Date, primary_key=True),
    *_booking("namespace team"),
    # When it was last added to, by the wall clock.
    Column("stored_at", Instant, nullable=False),
)

ledger_pools = Table(
    "ledger_pools", metadata, Column("hour", Instant, primary_key=True), *_booking("", ""), *_part_of_hour()
)

pool_changes = Table(
    "pool_changes",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("changed_at", Instant, primary_key=True),
    # Each as [pool, model, capacity, GPUs].
    Column("holdings", Json, nullable=False),
    Column("stored_at", Instant, nullable=False),
)

settlements = Table(
    "settlements",
    metadata,
    Column("month", Text, primary_key=True),
    Column("starts_at", Instant, nullable=False),
    Column("ends_at", Instant, nullable=False),
    Column("timezone", Text, nullable=False),
    # The policy for unallocated cost at the time, so that no team's total moves with the settings.
    Column("unallocated", Text, nullable=False),
    Column("currency", Text, nullable=False),
    Column("total", Usd, nullable=False),
    Column("closed_at", Instant, nullable=False),
    Column("closed_by", Text, nullable=False),
    Column("note", Text, nullable=False),
)

# A closed month's rows, summed. They outlast `ledger`.
settled_lines = Table(
    "settled_lines", metadata, Column("month", Text, primary_key=True), *_booking("namespace workload team")
)

adjustments = Table(
    "adjustments",
    metadata,
    Column("id", Text, primary_key=True),
    # The month whose time it corrects, and the one whose total it moves.
    Column("for_month", Text, primary_key=True),
    Column("posted_month", Text, primary_key=True),
    Column("currency", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("gpu_ms", BigInteger, nullable=False),
    Column("amount", Usd, nullable=False),
    Column("made_at", Instant, nullable=False),
    Column("made_by", Text, nullable=False),
    Column("reason", Text, nullable=False),
)

ledger_cursors = Table(
    "ledger_cursors",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("booked_until", Instant, nullable=False),
)
