"""Room to update rows in place, and an unlogged table for the latest use of GPUs."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant

revision = "0024"
down_revision = "0023"

# A commit updates every row of a page at once. Only if the new versions fit beside the old does Postgres
# leave the indexes alone, and log just the bytes that changed.
_HALF_FILLED = (
    *("ledger", "ledger_days", "ledger_months", "ledger_pools", "ledger_cursors"),
    *("goodput_hours", "goodput_days"),
)
_HAS_LZ4 = "SELECT 'lz4' = ANY(enumvals) FROM pg_settings WHERE name = 'default_toast_compression'"


def upgrade() -> None:
    is_postgres = op.get_bind().dialect.name == "postgresql"
    op.create_table(
        "fleet_use_latest",
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("as_of", Instant, nullable=False),
        sa.Column("stored_at", Instant, nullable=False),
        sa.Column("packed", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("cluster", name="fleet_use_latest_pkey"),
        prefixes=["UNLOGGED"] if is_postgres else [],
    )
    if not is_postgres:
        return
    for table in _HALF_FILLED:
        op.execute(f"ALTER TABLE {table} SET (fillfactor = 50)")
    op.execute("ALTER TABLE incidents SET (fillfactor = 70)")
    if op.get_bind().scalar(sa.text(_HAS_LZ4)):
        # The default takes most of the time of writing an incident.
        op.execute("ALTER TABLE incidents ALTER COLUMN state SET COMPRESSION lz4")
        op.execute("ALTER TABLE outbox ALTER COLUMN event SET COMPRESSION lz4")
