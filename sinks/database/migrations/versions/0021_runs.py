"""Each attempt at a run, and the names by which it is found."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant, Json

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.create_table(
        "run_attempts",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("run", sa.Text, nullable=False),
        sa.Column("namespace", sa.Text, nullable=False),
        sa.Column("workload", sa.Text, nullable=False),
        sa.Column("team", sa.Text, nullable=False),
        sa.Column("gpus", sa.Float, nullable=False),
        sa.Column("restarts", sa.Integer, nullable=False),
        sa.Column("queued_at", Instant),
        sa.Column("started_at", Instant, nullable=False),
        sa.Column("ended_at", Instant),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("cause", sa.Text),
        sa.Column("is_followed", sa.Boolean, nullable=False),
        sa.Column("attempt", Json, nullable=False),
        sa.Column("verdict", Json, nullable=False),
        sa.Column("stored_at", Instant, nullable=False),
        sa.PrimaryKeyConstraint("id", name="run_attempts_pkey"),
    )
    op.create_index("run_attempts_by_run", "run_attempts", ["run"])
    op.create_index("run_attempts_by_workload", "run_attempts", ["workload", "started_at"])
    op.create_index("run_attempts_by_storing", "run_attempts", ["stored_at"])
    for name, column, condition in (
        ("run_attempts_failed", "ended_at", sa.text("cause IS NOT NULL")),
        ("run_attempts_followed", "cluster", sa.text("is_followed")),
    ):
        op.create_index(name, "run_attempts", [column], postgresql_where=condition, sqlite_where=condition)
    op.create_table(
        "attempt_names",
        sa.Column("attempt_id", sa.Text, nullable=False),
        sa.Column("field", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("at", Instant, nullable=False),
        sa.PrimaryKeyConstraint("attempt_id", "field", "name", name="attempt_names_pkey"),
    )
    op.create_index("attempt_names_by_name", "attempt_names", ["field", "name", "at"])
