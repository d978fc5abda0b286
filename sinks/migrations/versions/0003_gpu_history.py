"""Where each GPU has sat, and which GPUs each incident blamed."""

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant

revision = "0003"
down_revision = "0002"

# An alert's `own` part leaves out the GPUs of the incidents that it speaks for.
_BLAMED = {
    "postgresql": """
        SELECT i.id, number - 1, i.cluster, gpu ->> 'node', CAST(gpu ->> 'index' AS integer),
            gpu ->> 'pci', gpu ->> 'uuid', gpu ->> 'uuid'
        FROM incidents i, jsonb_array_elements(COALESCE(i.state #> '{own,gpus}', i.state -> 'gpus'))
            WITH ORDINALITY AS listed (gpu, number)
    """,
    "sqlite": """
        SELECT i.id, gpu.key, i.cluster, json_extract(gpu.value, '$.node'),
            json_extract(gpu.value, '$.index'), json_extract(gpu.value, '$.pci'),
            json_extract(gpu.value, '$.uuid'), json_extract(gpu.value, '$.uuid')
        FROM incidents i,
            json_each(COALESCE(json_extract(i.state, '$.own.gpus'), json_extract(i.state, '$.gpus'))) gpu
    """,
}


def upgrade() -> None:
    op.create_table(
        "gpu_placements",
        sa.Column("key", sa.Text),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("gpu_index", sa.Integer),
        sa.Column("pci", sa.Text),
        sa.Column("uuid", sa.Text),
        sa.Column("serial", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("seen_from", Instant, nullable=False),
        sa.Column("seen_until", Instant),
        sa.Column("closed_at", Instant),
        sa.PrimaryKeyConstraint("key", name="gpu_placements_pkey"),
    )
    op.create_index("gpu_placements_by_node", "gpu_placements", ["node", "cluster"])
    op.create_index("gpu_placements_by_serial", "gpu_placements", ["serial"])
    op.create_index("gpu_placements_by_uuid", "gpu_placements", ["uuid", "seen_from"])
    op.create_table(
        "incident_gpus",
        sa.Column("incident_id", sa.Text),
        sa.Column("number", sa.Integer),
        sa.Column("cluster", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("gpu_index", sa.Integer),
        sa.Column("pci", sa.Text),
        sa.Column("named_uuid", sa.Text),
        sa.Column("uuid", sa.Text),
        sa.Column("placement", sa.Text),
        sa.PrimaryKeyConstraint("incident_id", "number", name="incident_gpus_pkey"),
    )
    # These get their placements when a worker next hears each node's inventory.
    op.execute(
        "INSERT INTO incident_gpus (incident_id, number, cluster, node, gpu_index, pci, named_uuid, uuid)"
        + _BLAMED[op.get_bind().dialect.name]
    )
    op.create_index("incident_gpus_by_node", "incident_gpus", ["node", "cluster"])
    op.create_index("incident_gpus_by_placement", "incident_gpus", ["placement"])
    op.create_index("incident_gpus_by_uuid", "incident_gpus", ["uuid"])
