"""What a worker needs to reopen an incident that recovered within the last day."""

from datetime import timedelta

import sqlalchemy as sa
from alembic import op

from schemas.clock import to_datetime
from sinks.database.column_types import Instant

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("incidents", sa.Column("recovered_at", Instant))
    op.add_column("incidents", sa.Column("recovered_state", sa.Text))
    # Older rows can't reopen, and rewriting them all would lock the table for minutes.
    fill = sa.text(
        "UPDATE incidents SET recovered_at = resolved_at"
        " WHERE resolved_at >= :since AND cluster = :cluster AND resolution = 'recovered'"
    ).bindparams(sa.bindparam("since", type_=Instant))
    connection = op.get_bind()
    clusters = sa.text("SELECT name, last_time_ms FROM clusters WHERE last_time_ms IS NOT NULL")
    for cluster, last_time_ms in connection.execute(clusters).all():
        connection.execute(fill, {"cluster": cluster, "since": to_datetime(last_time_ms) - timedelta(days=1)})
    recovered = sa.text("recovered_at IS NOT NULL")
    op.create_index(
        "incidents_recovered",
        "incidents",
        ["cluster", "recovered_at"],
        postgresql_where=recovered,
        sqlite_where=recovered,
    )
