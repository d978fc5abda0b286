"""The tables of goodput. `schemas.goodput.divide` turns a row's measures into useful and lost time."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Date, Index, Integer, Table, Text, case

from schemas.goodput import MEASURES, divide
from schemas.ledger import Account
from sinks.database.column_types import Instant, Usd
from sinks.database.tables.base import metadata


def _measured() -> list[Column[Any]]:
    return [
        Column("cluster", Text, primary_key=True),
        # A digest of every column but the amounts, as in the ledger.
        Column("key", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in Account._fields),
        Column("usd_per_hour", Usd, nullable=False),
        Column("priced", Boolean, nullable=False),
        Column("currency", Text, nullable=False),
        *(Column(f"{name}_ms", BigInteger, nullable=False) for name in MEASURES),
        # When it was first written, by the wall clock.
        Column("stored_at", Instant, nullable=False),
    ]


goodput_hours = Table(
    "goodput_hours",
    metadata,
    Column("hour", Instant, primary_key=True),
    *_measured(),
    Column("minute", Integer, nullable=False),
    Column("minutes", Integer, nullable=False),
    Column("run", Text, nullable=False),
    Index("goodput_hours_by_workload", "workload", "hour"),
    Index("goodput_hours_by_run", "run"),
    Index("goodput_hours_by_storing", "stored_at"),
)

# Its sums over runs and over each day in UTC. Whatever writes to one must write to the other.
goodput_days = Table(
    "goodput_days",
    metadata,
    Column("day", Date, primary_key=True),
    *_measured(),
    Index("goodput_days_by_workload", "workload", "day"),
    Index("goodput_days_by_storing", "stored_at"),
)

goodput_cursors = Table(
    "goodput_cursors",
    metadata,
    Column("cluster", Text, primary_key=True),
    # The end of the last window whose losses are stored.
    Column("end_ms", BigInteger, nullable=False),
)


def part_columns(table: Table) -> dict[str, Any]:
    """Each of `PARTS` in milliseconds, for one row."""
    measured = {name: table.c[f"{name}_ms"] for name in MEASURES}
    return divide(measured, lambda one, other: case((one < other, one), else_=other))
