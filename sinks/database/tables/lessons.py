"""What was learned from the incidents that people called not a problem."""

from sqlalchemy import Column, Index, Table, Text

from sinks.database.column_types import Instant, Json, Serial
from sinks.database.tables.base import metadata

lessons = Table(
    "lessons",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("namespace", Text),
    Column("workload", Text, nullable=False),
    Column("team", Text),
    Column("user_name", Text),
    Column("incident_id", Text, nullable=False),
    # The incident as it was marked, whose own row may go first. The columns above repeat it for queries.
    Column("incident", Json, nullable=False),
    Column("extent", Json, nullable=False),
    Column("pool", Text),
    Column("created_by", Text, nullable=False),
    Column("created_at", Instant, nullable=False),
    Column("note", Text, nullable=False),
    Column("ends_at", Instant, nullable=False),
    Column("ended_by", Text),
    Index("lessons_by_end", "ends_at"),
)
