"""Metric history, and more of each card's identity. A worker fills that in for the cards that are present."""

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "metric_history",
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("shard", sa.Integer, nullable=False),
        sa.Column("start_ms", sa.BigInteger, nullable=False),
        sa.Column("stored_at", Instant, nullable=False),
        sa.Column("packed", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("cluster", "subject", "shard", "start_ms", name="metric_history_pkey"),
    )
    op.create_index("metric_history_by_time", "metric_history", ["cluster", "start_ms"])
    op.create_index("metric_history_by_storing", "metric_history", ["stored_at"])
    for name in ("gpu_id", "driver", "vbios"):
        op.add_column("gpu_placements", sa.Column(name, sa.Text))
