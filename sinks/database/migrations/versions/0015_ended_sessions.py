"""The dashboard's sessions that were signed out of."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "ended_sessions",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("expires_at", Instant, nullable=False),
        sa.PrimaryKeyConstraint("id", name="ended_sessions_pkey"),
    )
