"""The audit log of `reclaim`."""

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant, Json, Serial

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "reclaim_log",
        sa.Column("id", Serial, nullable=False),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("action_id", sa.Text, nullable=False),
        sa.Column("at", Instant, nullable=False),
        sa.Column("step", sa.Text, nullable=False),
        sa.Column("account", sa.Text, nullable=False),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("action", Json, nullable=False),
        sa.PrimaryKeyConstraint("id", name="reclaim_log_pkey"),
    )
    op.create_index("reclaim_log_by_action", "reclaim_log", ["cluster", "action_id", "id"])
    op.create_index("reclaim_log_by_time", "reclaim_log", ["at"])
