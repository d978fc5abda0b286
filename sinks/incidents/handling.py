"""Records that a person has acknowledged an incident, resolved it, found it false, or taken that back."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import select

from schemas.incidents import NOTICE_KINDS, WATCHDOG_KINDS, Action, Handling, PricedIncident, Undoing
from sinks.alerts.channels.wording import handled
from sinks.alerts.transaction import AlertTransaction, alert_transaction, decode_event
from sinks.alerts.watchdog import resume_watching, stop_watching
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.rows import Stored, add_to_outbox, as_event, read_incidents, read_stored, write_stored
from sinks.incidents.timeline import ids_meant_by
from sinks.nodes.following import follow_false_positives

Decision = Action | Literal["false_positive_undone"]


class Outcome(Struct):
    incident: PricedIncident
    # False if nothing was recorded, not even the note.
    changed: bool
    # What came of it, for whoever asked.
    message: str


def handle(
    database: Database, id_prefixes: Sequence[str], action: Decision, by: str, note: str
) -> list[Outcome]:
    """All or none. A summary's id stands for its incidents."""
    with alert_transaction(database) as transaction:
        ids = [id for prefix in id_prefixes for id in ids_meant_by(transaction.connection, prefix)]
        # A worker's commit holds its cluster's row, so neither of us can overwrite the other.
        names = sorted({each.cluster for each in transaction.incidents(ids).values()})
        cluster = tables.clusters.c.name
        transaction.connection.execute(
            select(cluster).where(cluster.in_(names)).order_by(cluster).with_for_update()
        )
        stored = read_incidents(transaction.connection, ids)
        outcomes = [
            _undo_false_positive(transaction, stored[id], Undoing(by, transaction.now, note))
            if action == "false_positive_undone"
            else _apply(transaction, stored[id], Handling(action, by, transaction.now, note))
            for id in dict.fromkeys(ids)
        ]
        for each in outcomes if action in ("false_positive", "false_positive_undone") else ():
            follow_false_positives(database, transaction.connection, each.incident, transaction.now, by)
        return outcomes


def _apply(transaction: AlertTransaction, stored: Stored, handling: Handling) -> Outcome:
    before, action = stored.shown, handling.action
    earlier = before.handling if before.handling and before.handling.action == action else None
    is_over = before.resolution not in (None, "manual", "false_positive")
    if before.resolved_at and action != "false_positive" and (is_over or not earlier):
        return _unchanged(
            before, "The incident is over already." if is_over else str(handled(before)), handling
        )
    if earlier and earlier.by == handling.by and handling.note in ("", earlier.note):
        return Outcome(before, False, f"Nothing to do. {handled(before)}")
    after = replace(before, handling=handling, false_positive_undone=None)
    if action != "acknowledged" and not earlier:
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
            stop_watching(transaction, before)
    _record(transaction, stored, after)
    if not earlier:
        return Outcome(stored.shown, True, str(handled(after)))
    first = str(handled(before))
    return Outcome(stored.shown, True, f"Added to the timeline. Already {first[0].lower()}{first[1:]}")


def _unchanged(incident: PricedIncident, why: str, asked: Handling | Undoing) -> Outcome:
    dropped = ", so your note was not saved" * bool(asked.note)
    return Outcome(incident, False, f"Nothing to do{dropped}. {why}")


def _undo_false_positive(transaction: AlertTransaction, stored: Stored, undoing: Undoing) -> Outcome:
    """The incident becomes what it would be now if nobody had marked it."""
    marked, found = stored.shown, stored.hidden
    if marked.resolution != "false_positive":
        return _unchanged(marked, "The incident is not marked as a false positive.", undoing)
    unmarked = _before_marking(transaction, marked)
    restored = replace(marked, handling=unmarked.handling, resolution=unmarked.resolution)
    if unmarked.resolution == "manual" or (unmarked.resolved_at and not found):
        stored.shown = restored
    elif found:
        # An acknowledgement doesn't cover trouble that came back after it had ended.
        came_back = unmarked.resolved_at and not found.resolved_at
        restored = replace(restored, resolved_at=None, handling=None if came_back else restored.handling)
        stored.shown, stored.hidden = restored, None
        stored.follow(None, found)
    elif marked.kind in WATCHDOG_KINDS and not _has_successor(transaction, marked):
        stored.shown = replace(restored, resolved_at=None)
        resume_watching(transaction, marked)
    else:
        # Nothing follows it any more, so nothing would ever end it. A notice's veto stands too.
        closing = Handling("resolved", undoing.by, undoing.at, undoing.note)
        stored.shown = replace(marked, handling=closing, resolution="manual")
    _record(transaction, stored, replace(stored.shown, false_positive_undone=undoing))
    state = "stays closed" if stored.shown.resolved_at else "is open again"
    return Outcome(
        stored.shown, True, f"The false positive is undone. The incident {state}, and its loss counts."
    )


def _before_marking(transaction: AlertTransaction, marked: PricedIncident) -> PricedIncident:
    outbox = tables.outbox.c
    bodies = select(outbox.event).where(outbox.incident_id == marked.id).order_by(outbox.revision.desc())
    revisions = (decode_event(body).data for body in transaction.connection.scalars(bodies).all())
    untouched = replace(marked, handling=None, resolved_at=None, resolution=None)
    return next((each for each in revisions if each.resolution != "false_positive"), untouched)


def _has_successor(transaction: AlertTransaction, incident: PricedIncident) -> bool:
    row = tables.incidents.c
    same = row.cluster == incident.cluster, row.kind == incident.kind, row.subject == incident.subject
    return bool(read_stored(transaction.connection, row.resolved_at.is_(None), *same))


def _record(transaction: AlertTransaction, stored: Stored, after: PricedIncident) -> None:
    stored.shown = replace(after, revision=after.revision + 1)
    stored.extra_revisions += 1
    write_stored(transaction.database, transaction.connection, [stored])
    event = as_event("resolved" if after.resolved_at else "changed", stored.shown, transaction.now)
    add_to_outbox(transaction.database, transaction.connection, [(event, transaction.now)])
