"""Which incidents people have marked as false positives."""

from collections.abc import Iterable

from sqlalchemy import Connection, or_, select

from sinks.database import tables
from sinks.database.connection import in_chunks


def false_positives(connection: Connection, ids: Iterable[str]) -> set[str]:
    """Those of the incidents that are marked so, or are grouped under one that is."""
    own, alert = tables.incidents, tables.incidents.alias("alert")
    query = (
        select(own.c.id)
        .outerjoin(alert, alert.c.id == own.c.caused_by)
        .where(or_(own.c.resolution == "false_positive", alert.c.resolution == "false_positive"))
    )
    return {id for chunk in in_chunks(ids) for id in connection.scalars(query.where(own.c.id.in_(chunk)))}
