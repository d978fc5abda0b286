"""What is learned from "not a problem", and the audit log's entries by incident."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant, Json, Serial

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.create_table(
        "lessons",
        sa.Column("id", Serial, nullable=False),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("namespace", sa.Text),
        sa.Column("workload", sa.Text, nullable=False),
        sa.Column("team", sa.Text),
        sa.Column("user_name", sa.Text),
        sa.Column("incident_id", sa.Text, nullable=False),
        sa.Column("incident", Json, nullable=False),
        sa.Column("extent", Json, nullable=False),
        sa.Column("pool", sa.Text),
        sa.Column("created_by", sa.Text, nullable=False),
        sa.Column("created_at", Instant, nullable=False),
        sa.Column("note", sa.Text, nullable=False),
        sa.Column("ends_at", Instant, nullable=False),
        sa.Column("ended_by", sa.Text),
        sa.PrimaryKeyConstraint("id", name="lessons_pkey"),
    )
    op.create_index("lessons_by_end", "lessons", ["ends_at"])
    op.add_column("incidents", sa.Column("quieted_by", sa.BigInteger))
    is_quieted = sa.text("quieted_by IS NOT NULL")
    op.create_index(
        "incidents_quieted", "incidents", ["quieted_by"], postgresql_where=is_quieted, sqlite_where=is_quieted
    )
    op.create_index("action_log_by_target", "action_log", ["target"], postgresql_using="hash")
