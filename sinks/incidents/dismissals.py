"""Which incidents people have marked as false positives, or resolved as repaired."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from sinks.database import tables
from sinks.database.connection import in_chunks

_own, _closed = tables.incidents, tables.incidents.alias("closed")
_DISMISSED = (
    select(_own.c.id, _closed.c.resolution, _closed.c.state)
    .join(_closed, _closed.c.id.in_([_own.c.id, _own.c.caused_by]))
    .where(_closed.c.resolution.in_(("false_positive", "manual")), _own.c.id.in_(bindparam("ids")))
)


class Dismissals(NamedTuple):
    false_ids: set[str]
    repaired_ids: set[str]


def read_dismissals(connection: Connection, ids: Iterable[str]) -> Dismissals:
    """What people have said of those incidents, or of the alerts that they are grouped under."""
    found = Dismissals(set(), set())
    for chunk in in_chunks(set(ids)):
        for id, resolution, state in connection.execute(_DISMISSED, {"ids": chunk}):
            if resolution == "false_positive":
                found.false_ids.add(id)
            elif (state.get("handling") or {}).get("as_repaired"):
                found.repaired_ids.add(id)
    return found
