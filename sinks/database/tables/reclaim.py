"""What `reclaim` has done to clusters."""

from sqlalchemy import Column, Index, Table, Text

from sinks.database.column_types import Instant, Json, Serial
from sinks.database.tables.base import metadata

# Rows are only added. An action's newest row is its state.
reclaim_log = Table(
    "reclaim_log",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("action_id", Text, nullable=False),
    Column("at", Instant, nullable=False),
    Column("step", Text, nullable=False),
    Column("account", Text, nullable=False),
    Column("summary", Text, nullable=False),
    Column("action", Json, nullable=False),
    Index("reclaim_log_by_action", "cluster", "action_id", "id"),
    Index("reclaim_log_by_time", "at"),
)
