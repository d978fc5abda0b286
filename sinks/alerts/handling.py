"""Records that a person has acknowledged an incident, resolved it, or found it false."""

from collections.abc import Sequence

from msgspec.structs import replace
from sqlalchemy import select, update

from schemas.incidents import NOTICE_KINDS, WATCHDOG_KINDS, Action, Handling, PricedIncident
from sinks import tables
from sinks.alerts.desk import Desk, open_desk
from sinks.database import Database
from sinks.history import ids_meant_by
from sinks.incident_rows import Stored, add_to_outbox, as_event, read_incidents, write_stored


def handle(
    database: Database, id_prefixes: Sequence[str], action: Action, by: str, note: str
) -> list[tuple[PricedIncident, bool]]:
    """All or none. A summary's id stands for its incidents. Returns each, and whether it changed."""
    with open_desk(database) as desk:
        ids = [id for prefix in id_prefixes for id in ids_meant_by(desk.connection, prefix)]
        # A worker's commit holds its cluster's row, so neither of us can overwrite the other.
        names = sorted({each.cluster for each in desk.incidents(ids).values()})
        cluster = tables.clusters.c.name
        desk.connection.execute(select(cluster).where(cluster.in_(names)).order_by(cluster).with_for_update())
        stored, handling = read_incidents(desk.connection, ids), Handling(action, by, desk.now, note)
        outcomes = {id: _apply(desk, stored[id], handling) for id in dict.fromkeys(ids)}
        return [(stored[id].shown, changed) for id, changed in outcomes.items()]


def _apply(desk: Desk, stored: Stored, handling: Handling) -> bool:
    before, action = stored.shown, handling.action
    if (before.handling and before.handling.action == action) or (
        before.resolved_at and action != "false_positive"
    ):
        return False
    after = replace(before, revision=before.revision + 1, handling=handling)
    if action != "acknowledged":
        after = replace(
            after,
            resolved_at=before.resolved_at or max(handling.at, before.updated_at),
            resolution="manual" if action == "resolved" else "false_positive",
            losing_gpus={},
            usd_per_hour=before.usd_per_hour * 0,
        )
        if before.kind not in WATCHDOG_KINDS + NOTICE_KINDS:
            stored.hidden = stored.unhandled
        elif before.kind in WATCHDOG_KINDS and not before.resolved_at:
            _stop_watching(desk, before)
    stored.shown, stored.extra_revisions = after, stored.extra_revisions + 1
    write_stored(desk.database, desk.connection, [stored])
    event = as_event("resolved" if after.resolved_at else "changed", after, handling.at)
    add_to_outbox(desk.database, desk.connection, [(event, handling.at)])
    return True


def _stop_watching(desk: Desk, incident: PricedIncident) -> None:
    """Until the cluster's next record, or the channel's next failure."""
    if incident.kind == "channel_failing":
        desk.update_channel(incident.subject, failing_since=None, refused=False)
    else:
        retired = tables.clusters.c.name.in_(incident.facts)
        desk.connection.execute(update(tables.clusters).where(retired).values(live=None))
