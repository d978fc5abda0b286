"""What `reclaim` and `repair` have done to clusters."""

from sqlalchemy import Column, Index, Table, Text

from sinks.database.column_types import Instant, Json, Serial
from sinks.database.tables.base import metadata


def _step_log(name: str) -> Table:
    """Rows are only added. An action's newest row is its state."""
    return Table(
        name,
        metadata,
        Column("id", Serial, primary_key=True),
        Column("cluster", Text, nullable=False),
        Column("action_id", Text, nullable=False),
        Column("at", Instant, nullable=False),
        Column("step", Text, nullable=False),
        Column("account", Text, nullable=False),
        Column("summary", Text, nullable=False),
        Column("action", Json, nullable=False),
        Index(f"{name}_by_action", "cluster", "action_id", "id"),
        Index(f"{name}_by_time", "at"),
    )


reclaim_log = _step_log("reclaim_log")
repair_log = _step_log("repair_log")
