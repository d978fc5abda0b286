"""Brings nodes' states up to date with what the pipeline has observed, and with people's false positives."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from sqlalchemy import Connection, delete, or_, select

from schemas.clock import to_datetime
from schemas.incidents import Incident
from schemas.nodes import NodeChange, NodeObserved, NodeRecord
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.nodes.changes import Cause, first_seen, on_leaving, with_dismissed, with_observation
from sinks.nodes.records import read_named, write_records


def write_observed(
    database: Database, connection: Connection, cluster: str, observed: Sequence[NodeObserved], is_dated: bool
) -> None:
    """Call in the fenced commit, after its incidents are written."""
    if not observed:
        return
    stored = read_named(connection, cluster, {each.node for each in observed})
    faults = (fault for each in observed if each.observation for fault in each.observation.faults)
    false_ids = _false_positives(connection, {each.incident_id for each in faults})
    records, changes, now = dict(stored), list[NodeChange](), wall_clock()
    for each in observed:
        # A clock that was wrongly ahead must not hold every later entry at its time.
        at = min(to_datetime(each.at_ms), now) if is_dated else to_datetime(each.at_ms)
        closed_at = min(to_datetime(each.closed_ms), at) if each.closed_ms else at
        before, change = records.pop(each.node, None), None
        if each.observation is None:
            change = before and on_leaving(before, at)
        elif before is None:
            records[each.node], change = first_seen(
                cluster, each.node, each.observation, false_ids, closed_at
            )
        else:
            at = at if before.observed.is_closed else closed_at
            records[each.node], change = with_observation(before, each.observation, false_ids, at)
        changes += [change] if change else []
    changed = [record for name, record in records.items() if record != stored.get(name)]
    write_records(database, connection, changed, changes)
    row = tables.node_states.c
    for names in in_chunks(stored.keys() - records.keys()):
        connection.execute(delete(tables.node_states).where(row.cluster == cluster, row.node.in_(names)))


def follow_false_positives(
    database: Database, connection: Connection, incident: Incident, at: datetime, by: str | None = None
) -> None:
    """Call when the incident's mark has been set or taken back, `by` a person or by the trouble's return."""
    names = {*incident.nodes, *(each.node for each in incident.faults if each.node)}
    records = read_named(connection, incident.cluster, names).values()
    false_ids = _false_positives(
        connection, {f.incident_id for each in records for f in each.observed.faults}
    )
    is_false = incident.resolution == "false_positive"
    reason = "Its incident was marked a false positive." if is_false else incident.summary
    cause = Cause("incident", "", reason) if by is None else Cause("person", by, reason)
    updates = [with_dismissed(each, false_ids, at, cause) for each in records]
    changed: list[NodeRecord] = [after for after, _ in updates if after not in records]
    write_records(database, connection, changed, [change for _, change in updates if change])


def _false_positives(connection: Connection, ids: Iterable[str]) -> set[str]:
    """Those of the incidents that are marked so, or are grouped under one that is."""
    own, alert = tables.incidents, tables.incidents.alias("alert")
    query = (
        select(own.c.id)
        .outerjoin(alert, alert.c.id == own.c.caused_by)
        .where(or_(own.c.resolution == "false_positive", alert.c.resolution == "false_positive"))
    )
    return {id for chunk in in_chunks(ids) for id in connection.scalars(query.where(own.c.id.in_(chunk)))}
