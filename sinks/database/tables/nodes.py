"""Each node's state, and its history."""

from sqlalchemy import Boolean, Column, Index, Table, Text

from sinks.database.column_types import Instant, Json, Serial
from sinks.database.tables.base import metadata

node_states = Table(
    "node_states",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("state", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("since", Instant, nullable=False),
    Column("out_since", Instant),
    # The whole `NodeRecord`. The columns above repeat its main fields for queries.
    Column("record", Json, nullable=False),
    Index("node_states_by_node", "node"),
)

# Rows are only added, and a node's are in the order of their ids and of their times alike.
node_changes = Table(
    "node_changes",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("at", Instant, nullable=False),
    Column("previous_state", Text),
    Column("state", Text),
    Column("out_of_service", Boolean, nullable=False),
    Column("source", Text, nullable=False),
    Column("by", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("incident_ids", Json, nullable=False),
    Column("pool", Text, nullable=False),
    Column("step", Text),
    # By the wall clock, which retention goes by.
    Column("stored_at", Instant, nullable=False),
    Index("node_changes_by_node", "node", "cluster", "id"),
    Index("node_changes_by_storing", "stored_at"),
)
