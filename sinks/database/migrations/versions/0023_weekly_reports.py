"""When each channel was last sent the weekly report."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.add_column("channels", sa.Column("report_at", Instant))
