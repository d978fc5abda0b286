"""Each attempt at a run, and the names by which it is found."""

from sqlalchemy import Boolean, Column, Float, Index, Integer, Table, Text

from sinks.database.column_types import Instant, Json
from sinks.database.tables.base import metadata, where

run_attempts = Table(
    "run_attempts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("run", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("workload", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("gpus", Float, nullable=False),
    Column("restarts", Integer, nullable=False),
    Column("queued_at", Instant),
    Column("started_at", Instant, nullable=False),
    Column("ended_at", Instant),
    Column("outcome", Text, nullable=False),
    Column("cause", Text),
    Column("is_followed", Boolean, nullable=False),
    # The whole `Attempt` and `Verdict`. The columns above repeat their main fields for queries.
    Column("attempt", Json, nullable=False),
    Column("verdict", Json, nullable=False),
    # By the wall clock, which retention goes by.
    Column("stored_at", Instant, nullable=False),
    Index("run_attempts_by_run", "run"),
    Index("run_attempts_by_workload", "workload", "started_at"),
    Index("run_attempts_by_storing", "stored_at"),
    Index("run_attempts_failed", "ended_at", **where("cause IS NOT NULL")),
    Index("run_attempts_followed", "cluster", **where("is_followed")),
)

# An attempt's pods, its job's other names and, unless it succeeded,
# its nodes with the time of its exit.
attempt_names = Table(
    "attempt_names",
    metadata,
    Column("attempt_id", Text, primary_key=True),
    Column("field", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("at", Instant, nullable=False),
    Index("attempt_names_by_name", "field", "name", "at"),
)
