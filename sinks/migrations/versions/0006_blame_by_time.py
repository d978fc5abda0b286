"""What is asked about the fleet's cards, beside the blame itself, so that no incident need be read."""

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("incident_gpus", sa.Column("opened_at", Instant))
    op.add_column("incident_gpus", sa.Column("blame", sa.Text))
    op.add_column("incident_gpus", sa.Column("adds_up", sa.Boolean))
    op.execute(
        """
        UPDATE incident_gpus SET (opened_at, blame, adds_up) = (
            SELECT i.opened_at, i.blame,
                i.caused_by IS NULL AND COALESCE(i.resolution, '') <> 'false_positive'
            FROM incidents i WHERE i.id = incident_gpus.incident_id
        )
        """
    )
    op.create_index("incident_gpus_by_blame", "incident_gpus", ["blame", "opened_at"])
    op.drop_index("incidents_of_hardware", "incidents")
