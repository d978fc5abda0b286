"""Which incidents people have marked as false positives, or resolved as repaired."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, select

from sinks.database import tables
from sinks.database.connection import in_chunks


class Dismissals(NamedTuple):
    false_ids: set[str]
    repaired_ids: set[str]


def read_dismissals(connection: Connection, ids: Iterable[str]) -> Dismissals:
    """What people have said of those incidents, or of the alerts that they are grouped under."""
    own, closed = tables.incidents, tables.incidents.alias("closed")
    query = (
        select(own.c.id, closed.c.resolution, closed.c.state)
        .join(closed, closed.c.id.in_([own.c.id, own.c.caused_by]))
        .where(closed.c.resolution.in_(("false_positive", "manual")))
    )
    found = Dismissals(set(), set())
    for chunk in in_chunks(set(ids)):
        for id, resolution, state in connection.execute(query.where(own.c.id.in_(chunk))):
            if resolution == "false_positive":
                found.false_ids.add(id)
            elif (state.get("handling") or {}).get("as_repaired"):
                found.repaired_ids.add(id)
    return found
