"""What each run's GPU time was spent on."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant, Usd

revision = "0022"
down_revision = "0021"

_NAMES = "run model namespace workload team user_name cost_centre pool capacity project"
_MEASURES = "busy idle unmeasured waiting slowdown redone hardware hang start_up"


def upgrade() -> None:
    op.create_table(
        "run_hours",
        sa.Column("hour", Instant, nullable=False),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("minute", sa.Integer, nullable=False),
        sa.Column("minutes", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in _NAMES.split()),
        sa.Column("usd_per_hour", Usd, nullable=False),
        sa.Column("priced", sa.Boolean, nullable=False),
        sa.Column("currency", sa.Text, nullable=False),
        *(sa.Column(f"{name}_ms", sa.BigInteger, nullable=False) for name in _MEASURES.split()),
        sa.Column("stored_at", Instant, nullable=False),
        sa.PrimaryKeyConstraint("hour", "cluster", "key", name="run_hours_pkey"),
    )
    op.create_index("run_hours_by_workload", "run_hours", ["workload", "hour"])
    op.create_index("run_hours_by_run", "run_hours", ["run"])
    op.create_index("run_hours_by_storing", "run_hours", ["stored_at"])
    op.create_table(
        "goodput_cursors",
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("end_ms", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("cluster", name="goodput_cursors_pkey"),
    )
