"""Records that a person has acknowledged an incident, resolved it, found it false, or taken that back."""

from collections.abc import Sequence
from itertools import pairwise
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
from sinks.goodput.excusing import excuse_marked
from sinks.incidents.learning import end_lessons, learn, now_alerting, release
from sinks.incidents.lessons import Lessons
from sinks.incidents.reopening import drops_acknowledgement, reopens
from sinks.incidents.rows import (
    Stored,
    add_to_outbox,
    as_event,
    lock_clusters,
    read_incidents,
    read_stored,
    write_stored,
)
from sinks.incidents.timeline import ids_meant_by
from sinks.nodes.following import follow_handling, is_under_repair
from sinks.runs.writing import judge_again

Decision = Action | Literal["false_positive_undone"]
OUTGROWN = "The incident has got worse or come back since you saw it, so look at it again."


class Outcome(Struct):
    incident: PricedIncident
    # False if nothing was recorded, not even the note.
    changed: bool
    # What came of it, for whoever asked.
    message: str


def handle(
    database: Database,
    id_prefixes: Sequence[str],
    action: Decision,
    by: str,
    note: str,
    seen_revision: int | None = None,
    only_its_pool: bool = False,
) -> list[Outcome]:
    """All or none. A summary's id stands for its incidents. `only_its_pool` confines what is learned."""
    with alert_transaction(database) as transaction:
        ids = [id for prefix in id_prefixes for id in ids_meant_by(transaction.connection, prefix)]
        lock_clusters(transaction.connection, (each.cluster for each in transaction.incidents(ids).values()))
        outcomes = []
        for id in dict.fromkeys(ids):
            # Each is read in its turn, since undoing one's lesson may have changed the next.
            stored = read_incidents(transaction.connection, [id])[id]
            if action == "false_positive_undone":
                outcomes.append(_undo_false_positive(transaction, stored, Undoing(by, transaction.now, note)))
            else:
                handling = Handling(action, by, transaction.now, note)
                outcomes.append(apply(transaction, stored, handling, seen_revision, only_its_pool))
        return outcomes


def as_seen(
    transaction: AlertTransaction, incident: PricedIncident, revision: int, to_close: bool
) -> PricedIncident | None:
    """That revision, or None if the incident has trouble by now that its reader couldn't know of."""
    outbox = tables.outbox.c
    since = select(outbox.event).where(outbox.incident_id == incident.id, outbox.revision >= revision)
    bodies = transaction.connection.scalars(since.order_by(outbox.revision)).all()
    states = [decode_event(body).data for body in bodies]
    if not states or (seen := states[0]).revision != revision:
        return None
    if any(one.resolved_at and not following.resolved_at for one, following in pairwise(states)):
        return None
    would_reopen = to_close and reopens(incident, replace(seen, resolution="false_positive"))
    return None if would_reopen or drops_acknowledgement(incident, seen) else seen


def apply(
    transaction: AlertTransaction,
    stored: Stored,
    handling: Handling,
    seen_revision: int | None,
    only_its_pool: bool = False,
) -> Outcome:
    """The caller has locked the incident's cluster. With no `seen_revision`, it was seen as it stands."""
    before, action = stored.shown, handling.action
    earlier = before.handling if before.handling and before.handling.action == action else None
    is_over = before.resolution not in (None, "manual", "false_positive")
    if before.resolved_at and action != "false_positive" and (is_over or not earlier):
        return _unchanged(
            before, "The incident is over already." if is_over else str(handled(before)), handling
        )
    if action == "resolved" and (
        (earlier and earlier.as_repaired) or is_under_repair(transaction.connection, stored.unhandled)
    ):
        handling = replace(handling, as_repaired=True)
    if earlier and replace(earlier, at=handling.at) == replace(handling, note=handling.note or earlier.note):
        return Outcome(before, False, f"Nothing to do. {handled(before)}")
    seen: PricedIncident | None = before
    if seen_revision is not None:
        seen = as_seen(transaction, before, seen_revision, to_close=action != "acknowledged")
    if seen is None:
        return _unchanged(before, OUTGROWN, handling)
    after = replace(before, handling=handling, false_positive_undone=None, quiet_ended=None)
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
            stop_watching(transaction, after)
    _record(transaction, stored, after)
    if action != "acknowledged":
        _follow_mark(transaction, stored.shown, handling.by)
    if not earlier and action == "false_positive":
        learned = learn(transaction, seen, before, handling, only_its_pool)
        return Outcome(stored.shown, True, f"{str(handled(after)).rstrip('.')}. {learned}")
    if not earlier:
        return Outcome(stored.shown, True, str(handled(after)))
    first = str(handled(before))
    return Outcome(stored.shown, True, f"Added to the timeline. Already {first[0].lower()}{first[1:]}")


def _follow_mark(transaction: AlertTransaction, incident: PricedIncident, by: str) -> None:
    follow_handling(transaction.database, transaction.connection, incident, transaction.now, by)
    judge_again(transaction.database, transaction.connection, incident)
    excuse_marked(transaction.database, transaction.connection, incident)


def _unchanged(incident: PricedIncident, why: str, asked: Handling | Undoing) -> Outcome:
    dropped = ", so your note was not saved" * bool(asked.note)
    return Outcome(incident, False, f"Nothing to do{dropped}. {why}")


def _undo_false_positive(transaction: AlertTransaction, stored: Stored, undoing: Undoing) -> Outcome:
    """The incident becomes what it would be now if nobody had marked it."""
    marked, found = stored.shown, stored.hidden
    if marked.resolution != "false_positive":
        return _unchanged(marked, "The incident is not marked as a false positive.", undoing)
    ended = end_lessons(transaction, undoing.by, tables.lessons.c.incident_id == marked.id)
    unmarked = _before_marking(transaction, marked)
    restored = replace(marked, handling=unmarked.handling, resolution=unmarked.resolution)
    if unmarked.resolution == "manual" or (unmarked.resolved_at and not found):
        stored.shown = restored
    elif found:
        # An acknowledgement doesn't cover trouble that came back after it had ended.
        came_back = unmarked.resolved_at and not found.resolved_at
        restored = replace(restored, resolved_at=None, handling=None if came_back else restored.handling)
        stored.shown, stored.hidden = restored, None
        stored.follow(None, found, Lessons(transaction.connection, [found]))
    elif marked.kind in WATCHDOG_KINDS and not _has_successor(transaction, marked):
        stored.shown = replace(restored, resolved_at=None)
        resume_watching(transaction, marked)
    else:
        # Nothing follows it any more, so nothing would ever end it. A notice's veto stands too.
        closing = Handling("resolved", undoing.by, undoing.at, undoing.note)
        stored.shown = replace(marked, handling=closing, resolution="manual")
    _record(transaction, stored, replace(stored.shown, false_positive_undone=undoing))
    state = "stays closed" if stored.shown.resolved_at else "is open again"
    message = f"The false positive is undone. The incident {state}, and its loss counts."
    if ended:
        message += f" What was learned from it is undone too.{now_alerting(release(transaction, ended))}"
    _follow_mark(transaction, stored.shown, undoing.by)
    return Outcome(stored.shown, True, message)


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
