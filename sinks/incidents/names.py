"""The index of incidents by node, workload, team and user."""

from collections.abc import Iterable, Iterator

from sqlalchemy import Connection

from schemas.incidents import AffectedWork, Incident
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.name_search import own_nodes

# Those that narrow a search most come first.
INDEXED_FIELDS = ("node", "user", "workload", "team")


def _names(incident: Incident) -> Iterator[tuple[str, str | None]]:
    yield from (("node", node) for node in own_nodes(incident))
    work: tuple[Incident | AffectedWork, ...] = incident, *incident.affected
    for each in work:
        yield from (("workload", each.workload), ("workload", each.job))
        yield from (("team", each.team), ("user", each.user))


def write_names(database: Database, connection: Connection, incidents: Iterable[Incident]) -> None:
    """Names are only added, so a fault that has hit one job after another is found by each."""
    rows = [
        {"incident_id": each.id, "field": field, "name": name, "opened_at": each.opened_at}
        for each in incidents
        for field, name in set(_names(each))
        if name
    ]
    if rows:
        connection.execute(database.insert(tables.incident_names).on_conflict_do_nothing(), rows)
