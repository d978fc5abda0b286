"""A second fence for each cluster, under which its ledger is written beside its alerts."""

import sqlalchemy as sa
from alembic import op

revision = "0025"
down_revision = "0024"


def upgrade() -> None:
    op.create_table(
        "account_fences",
        sa.Column("cluster", sa.Text, primary_key=True),
        sa.Column("commits", sa.BigInteger, nullable=False),
    )
