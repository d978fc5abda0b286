"""The audit log of the dashboard's actions."""

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant, Serial

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    texts = "person", "cluster", "pool", "project", "action", "target", "uid", "outcome", "detail"
    op.create_table(
        "action_log",
        sa.Column("id", Serial, nullable=False),
        sa.Column("at", Instant, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.PrimaryKeyConstraint("id", name="action_log_pkey"),
    )
    op.create_index("action_log_by_time", "action_log", ["at"])
    op.create_index("action_log_by_person", "action_log", ["person", "at"])
