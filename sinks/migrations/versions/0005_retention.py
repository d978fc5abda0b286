"""When rows were stored, by the wall clock, which is what their retention counts from."""

from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("channels", sa.Column("missing_since", Instant))
    # Nothing says when the rows that exist were stored, so their time starts now.
    for table, column, condition in (
        ("incidents", "closed_at", "resolved_at IS NOT NULL"),
        ("clusters", "stored_at", "true"),
        ("dead_letters", "stored_at", "true"),
    ):
        op.add_column(table, sa.Column(column, Instant))
        rows = sa.table(table, sa.column(column, Instant)).update().where(sa.text(condition))
        op.execute(rows.values({column: datetime.now(UTC)}))
    op.create_index("incidents_by_closing", "incidents", ["closed_at"])
