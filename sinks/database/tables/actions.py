"""What people have asked the dashboard to do to workloads, and Slack and PagerDuty to do to incidents."""

from sqlalchemy import Column, Index, Table, Text

from sinks.database.column_types import Instant, Serial
from sinks.database.tables.base import metadata

# A row is added before Kubernetes is called, and gets its outcome afterwards.
action_log = Table(
    "action_log",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("at", Instant, nullable=False),
    Column("person", Text, nullable=False),
    Column("cluster", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("project", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("uid", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Index("action_log_by_time", "at"),
    Index("action_log_by_person", "person", "at"),
    # A target's name may be too long for a B-tree.
    Index("action_log_by_target", "target", postgresql_using="hash"),
)
