"""A worker from before the ledger's sums would leave them short, so it may neither commit nor claim."""

from alembic import op

from sinks.column_types import Instant

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("UPDATE clusters SET epoch = epoch + 1")
    # Its claim gives this no value. It then waits, and its records with it, until it is replaced.
    with op.batch_alter_table("clusters") as clusters:
        clusters.alter_column("stored_at", existing_type=Instant, nullable=False)
