"""Each node's state, and its history."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant, Json, Serial

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.create_table(
        "node_states",
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("pool", sa.Text, nullable=False),
        sa.Column("since", Instant, nullable=False),
        sa.Column("out_since", Instant),
        sa.Column("record", Json, nullable=False),
        sa.PrimaryKeyConstraint("cluster", "node", name="node_states_pkey"),
    )
    op.create_index("node_states_by_node", "node_states", ["node"])
    op.create_table(
        "node_changes",
        sa.Column("id", Serial, nullable=False),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("at", Instant, nullable=False),
        sa.Column("previous_state", sa.Text),
        sa.Column("state", sa.Text),
        sa.Column("out_of_service", sa.Boolean, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("by", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("incident_ids", Json, nullable=False),
        sa.Column("pool", sa.Text, nullable=False),
        sa.Column("step", sa.Text),
        sa.Column("stored_at", Instant, nullable=False),
        sa.PrimaryKeyConstraint("id", name="node_changes_pkey"),
    )
    op.create_index("node_changes_by_node", "node_changes", ["node", "cluster", "id"])
    op.create_index("node_changes_by_storing", "node_changes", ["stored_at"])
