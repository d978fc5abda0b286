"""How far the past of each new cluster has been read from Prometheus."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.create_table(
        "backfills",
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("days", sa.Integer, nullable=False),
        sa.Column("until_ms", sa.BigInteger),
        sa.Column("reached_ms", sa.BigInteger),
        sa.Column("state", sa.LargeBinary),
        sa.PrimaryKeyConstraint("cluster", name="backfills_pkey"),
    )
