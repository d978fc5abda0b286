"""The index of incidents by node, workload, team and user."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, bindparam, delete, select

from schemas.incidents import AffectedWork, Incident
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.incidents.name_search import own_nodes

# Those that narrow a search most come first.
INDEXED_FIELDS = ("node", "user", "workload", "team")
_STORED = select(tables.incident_names).where(tables.incident_names.c.incident_id.in_(bindparam("ids")))


def _names(incident: Incident) -> Iterator[tuple[str, str | None]]:
    yield from (("node", node) for node in own_nodes(incident))
    work: tuple[Incident | AffectedWork, ...] = incident, *incident.affected
    for each in work:
        yield from (("workload", each.workload), ("workload", each.job))
        yield from (("team", each.team), ("user", each.user))


def write_names(database: Database, connection: Connection, incidents: Sequence[Incident]) -> None:
    """Most writes of an incident change only its figures, and so no row here."""
    table = tables.incident_names
    wanted = {
        (each.id, field, name, each.opened_at) for each in incidents for field, name in _names(each) if name
    }
    stored = {
        tuple(row)
        for ids in in_chunks(each.id for each in incidents)
        for row in connection.execute(_STORED, {"ids": ids})
    }
    for id, field, name, _ in stored - wanted:
        own = table.c.incident_id == id, table.c.field == field, table.c.name == name
        connection.execute(delete(table).where(*own))
    database.upsert(
        connection, table, [dict(zip(table.c.keys(), row, strict=True)) for row in wanted - stored]
    )
