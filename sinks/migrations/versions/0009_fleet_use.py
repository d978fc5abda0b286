"""What each cluster's GPUs are doing now."""

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "fleet_use",
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("as_of", Instant, nullable=False),
        sa.Column("stored_at", Instant, nullable=False),
        sa.Column("packed", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("cluster", name="fleet_use_pkey"),
    )
