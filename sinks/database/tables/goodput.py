"""The tables of goodput."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Table, Text

from schemas.goodput import MEASURES
from schemas.ledger import Account
from sinks.database.column_types import Instant, Usd
from sinks.database.tables.base import metadata

# One row for each run, hour and kind of GPU. `schemas.goodput.divide` turns its measures into causes.
run_hours = Table(
    "run_hours",
    metadata,
    Column("hour", Instant, primary_key=True),
    Column("cluster", Text, primary_key=True),
    # A digest of the run, its labels and its part of the hour, so that a loss found later meets its row.
    Column("key", Text, primary_key=True),
    Column("minute", Integer, nullable=False),
    Column("minutes", Integer, nullable=False),
    Column("run", Text, nullable=False),
    *(Column(name, Text, nullable=False) for name in Account._fields),
    Column("usd_per_hour", Usd, nullable=False),
    Column("priced", Boolean, nullable=False),
    Column("currency", Text, nullable=False),
    *(Column(f"{name}_ms", BigInteger, nullable=False) for name in MEASURES),
    # When it was first written, by the wall clock.
    Column("stored_at", Instant, nullable=False),
    Index("run_hours_by_workload", "workload", "hour"),
    Index("run_hours_by_run", "run"),
    Index("run_hours_by_storing", "stored_at"),
)

goodput_cursors = Table(
    "goodput_cursors",
    metadata,
    Column("cluster", Text, primary_key=True),
    # The end of the last window whose losses are stored.
    Column("end_ms", BigInteger, nullable=False),
)
