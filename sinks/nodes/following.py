"""Brings nodes' states up to date with what the pipeline has observed, and with what people have said."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, delete, select

from schemas.clock import to_datetime
from schemas.incidents import REPAIR_ACTOR, Incident, Resolution
from schemas.nodes import ChangeSource, NodeChange, NodeObserved, NodeRecord
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.incidents.dismissals import read_dismissals
from sinks.nodes.changes import Cause, first_seen, on_leaving, with_dismissed, with_observation
from sinks.nodes.records import read_named, write_changes, write_records

_REASONS: dict[Resolution | None, str] = {
    "false_positive": "Its incident was marked a false positive.",
    "manual": "Its incident was resolved as repaired.",
}


def write_observed(
    database: Database, connection: Connection, cluster: str, observed: Sequence[NodeObserved], is_dated: bool
) -> None:
    """Call in the fenced commit, after its incidents are written."""
    if not observed:
        return
    stored = read_named(connection, cluster, {each.node for each in observed})
    faults = (fault for each in observed if each.observation for fault in each.observation.faults)
    dismissals = read_dismissals(connection, (each.incident_id for each in faults))
    records, changes, now = dict(stored), list[NodeChange](), wall_clock()
    for each in observed:
        # A clock that was wrongly ahead must not hold every later entry at its time.
        at = min(to_datetime(each.at_ms), now) if is_dated else to_datetime(each.at_ms)
        closed_at = min(to_datetime(each.closed_ms), at) if each.closed_ms else at
        before, change = records.pop(each.node, None), None
        if each.observation is None:
            change = before and on_leaving(before, at, "It has left the cluster.")
        elif before is None:
            records[each.node], change = first_seen(
                cluster, each.node, each.observation, dismissals, closed_at
            )
        else:
            at = at if before.observed.is_closed else closed_at
            records[each.node], change = with_observation(before, each.observation, dismissals, at)
        changes += [change] if change else []
    changed = [record for name, record in records.items() if record != stored.get(name)]
    write_records(database, connection, changed, changes)
    row = tables.node_states.c
    for names in in_chunks(stored.keys() - records.keys()):
        connection.execute(delete(tables.node_states).where(row.cluster == cluster, row.node.in_(names)))


def end_histories(connection: Connection, deleted: Sequence[Row[Any]]) -> None:
    """For the rows of retired clusters' nodes, whose histories end at their cluster's last record."""
    cluster = tables.clusters.c
    last_ms = {
        row.name: row.last_time_ms for row in connection.execute(select(cluster.name, cluster.last_time_ms))
    }
    records = msgspec.convert([each.record for each in deleted], list[NodeRecord])
    why = "Its cluster has been retired."
    write_changes(
        connection, [on_leaving(each, to_datetime(last_ms.get(each.cluster) or 0), why) for each in records]
    )


def follow_handling(
    database: Database, connection: Connection, incident: Incident, at: datetime, by: str | None = None
) -> None:
    """Call when the incident has been closed or opened again, `by` a person or by the trouble's return."""
    names = {*incident.nodes, *(each.node for each in incident.faults if each.node)}
    records = read_named(connection, incident.cluster, names).values()
    ids = (fault.incident_id for each in records for fault in each.observed.faults)
    dismissals = read_dismissals(connection, ids)
    reason = _REASONS.get(incident.resolution, incident.summary)
    source: ChangeSource = "incident" if by is None else "automation" if by == REPAIR_ACTOR else "person"
    updates = [with_dismissed(each, dismissals, at, Cause(source, by or "", reason)) for each in records]
    changed: list[NodeRecord] = [after for after, _ in updates if after not in records]
    write_records(database, connection, changed, [change for _, change in updates if change])


def is_under_repair(connection: Connection, incident: Incident) -> bool:
    """Whether each of its faulty nodes is out of service, or has come back with no repair seen."""
    faults = [each for each in incident.faults if each.node and not (each.resolved_at or each.is_in_work)]
    records = read_named(connection, incident.cluster, {each.node or "" for each in faults})
    out = {name for name, each in records.items() if each.observed.is_closed or each.repair}
    return bool(faults) and all(each.node in out or each.may_be_repaired for each in faults)
