"""An index of each incident's nodes, workloads, teams and users. The views gain its user and its pods."""

import sqlalchemy as sa
from alembic import op

from sinks.database.column_types import Instant

revision = "0017"
down_revision = "0016"

_NODES = {
    "postgresql": "jsonb_array_elements_text(i.state -> 'nodes') node(value)",
    "sqlite": "json_each(i.state, '$.nodes') node",
}


def upgrade() -> None:
    op.create_table(
        "incident_names",
        sa.Column("incident_id", sa.Text, nullable=False),
        sa.Column("field", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("opened_at", Instant, nullable=False),
        sa.PrimaryKeyConstraint("incident_id", "field", "name", name="incident_names_pkey"),
    )
    # No earlier incident has a user.
    for field, name, source in (
        ("node", "node.value", f", {_NODES[op.get_bind().dialect.name]}"),
        ("team", "i.team", ""),
        ("workload", "i.workload", ""),
        ("workload", "NULLIF(i.namespace, '') || '/' || i.workload", ""),
    ):
        op.execute(
            "INSERT INTO incident_names (incident_id, field, name, opened_at)"
            f" SELECT DISTINCT i.id, '{field}', {name}, i.opened_at FROM incidents i{source}"
            f" WHERE {name} <> ''"
        )
    op.create_index("incident_names_by_name", "incident_names", ["field", "name", "opened_at", "incident_id"])
    if op.get_bind().dialect.name == "postgresql":
        # Without figures, Postgres reads all of a busy node's incidents for each page.
        op.execute("ANALYZE incident_names")
