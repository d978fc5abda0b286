"""What each run's GPU time was spent on."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant, Usd

revision = "0022"
down_revision = "0021"

_NAMES = "model namespace workload team user_name cost_centre pool capacity project"
_MEASURES = (
    "busy idle unmeasured waiting slowdown redone hardware hang start_up "
    "excused_waiting excused_slowdown excused_hang"
)


def _create(table: str, period: sa.Column[Any], *more: sa.Column[Any]) -> None:
    op.create_table(
        table,
        period,
        *(sa.Column(name, sa.Text, nullable=False) for name in ("cluster", "key", *_NAMES.split())),
        sa.Column("usd_per_hour", Usd, nullable=False),
        sa.Column("priced", sa.Boolean, nullable=False),
        sa.Column("currency", sa.Text, nullable=False),
        *(sa.Column(f"{name}_ms", sa.BigInteger, nullable=False) for name in _MEASURES.split()),
        sa.Column("stored_at", Instant, nullable=False),
        *more,
        sa.PrimaryKeyConstraint(period.name, "cluster", "key", name=f"{table}_pkey"),
    )
    op.create_index(f"{table}_by_workload", table, ["workload", period.name])
    op.create_index(f"{table}_by_storing", table, ["stored_at"])


def upgrade() -> None:
    _create(
        "goodput_hours",
        sa.Column("hour", Instant, nullable=False),
        sa.Column("minute", sa.Integer, nullable=False),
        sa.Column("minutes", sa.Integer, nullable=False),
        sa.Column("run", sa.Text, nullable=False),
    )
    op.create_index("goodput_hours_by_run", "goodput_hours", ["run"])
    _create("goodput_days", sa.Column("day", sa.Date, nullable=False))
    op.create_table(
        "goodput_cursors",
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("end_ms", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("cluster", name="goodput_cursors_pkey"),
    )
