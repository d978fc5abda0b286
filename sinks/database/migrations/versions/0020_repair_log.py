"""The audit log of `repair`."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant, Json, Serial

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.create_table(
        "repair_log",
        sa.Column("id", Serial, nullable=False),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("action_id", sa.Text, nullable=False),
        sa.Column("at", Instant, nullable=False),
        sa.Column("step", sa.Text, nullable=False),
        sa.Column("account", sa.Text, nullable=False),
        sa.Column("summary", sa.Text, nullable=False),
        sa.Column("action", Json, nullable=False),
        sa.PrimaryKeyConstraint("id", name="repair_log_pkey"),
    )
    op.create_index("repair_log_by_action", "repair_log", ["cluster", "action_id", "id"])
    op.create_index("repair_log_by_time", "repair_log", ["at"])
