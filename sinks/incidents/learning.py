"""Learns a lesson when a person marks an incident, and takes one back."""

from collections.abc import Sequence

from msgspec import Struct
from sqlalchemy import ColumnElement, or_, update

from schemas.errors import UserError
from schemas.incidents import Handling, Incident, Severity
from schemas.text import counted
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.extent import why_never_quiet
from sinks.incidents.lessons import Lesson, Lessons, read_lessons
from sinks.incidents.rows import add_to_outbox, as_event, lock_clusters, read_stored, write_stored


class Unlearned(Struct):
    changed: bool
    message: str
    # The ids of the incidents that alert now.
    alerting: list[str]


def learn(
    transaction: AlertTransaction, seen: Incident, now: Incident, mark: Handling, only_its_pool: bool
) -> str:
    """Returns a sentence on what came of it."""
    why_not = why_never_quiet(seen) or why_never_quiet(now)
    if why_not or seen.severity is Severity.INFO:
        return f"Nothing is learned from it, as {why_not or 'it was no alert'}."
    lesson = Lessons(transaction.connection, ()).learn(seen, now, mark, only_its_pool)
    return (
        f"The same trouble on {seen.job} stays quiet until {lesson.until}, unless it is worse"
        f" (lesson {lesson.id})."
    )


def end_lessons(transaction: AlertTransaction, by: str, which: ColumnElement[bool]) -> list[Lesson]:
    in_force = which, tables.lessons.c.ends_at > transaction.now
    ended = read_lessons(transaction.connection, *in_force)
    change = update(tables.lessons).where(*in_force)
    transaction.connection.execute(change.values(ends_at=transaction.now, ended_by=by))
    return ended


def release(transaction: AlertTransaction, ended: Sequence[Lesson]) -> list[str]:
    """Makes alerts of the open incidents that only those lessons kept quiet, and returns their ids."""
    row, connection, now = tables.incidents.c, transaction.connection, transaction.now
    was_quieted = row.resolved_at.is_(None) & row.quieted_by.in_([each.id for each in ended])
    # Trouble that came back to the marked incident itself was kept closed.
    was_closed = row.hidden_state.is_not(None) & row.id.in_([each.incident.id for each in ended])
    stored = read_stored(connection, or_(was_quieted, was_closed))
    lessons = Lessons(connection, [each.unhandled for each in stored])
    changed = [each for each in stored if each.follow(None, each.unhandled, lessons)]
    write_stored(transaction.database, connection, stored)
    add_to_outbox(
        transaction.database, connection, [(as_event("changed", o.shown, now), now) for o in changed]
    )
    return [each.shown.id for each in changed]


def undo_lesson(database: Database, id: int, by: str) -> Unlearned:
    """The incident that it was learned from stays marked."""
    own = tables.lessons.c.id == id
    with alert_transaction(database) as transaction:
        if not (found := read_lessons(transaction.connection, own)):
            raise UserError(f"there is no lesson {id}; `warpvane lessons` lists them")
        lock_clusters(transaction.connection, [found[0].incident.cluster])
        if not (ended := end_lessons(transaction, by, own)):
            return Unlearned(False, f"Nothing to do. Lesson {id} ended at {found[0].until}.", [])
        alerting = release(transaction, ended)
    return Unlearned(True, f"Lesson {id} is undone.{now_alerting(alerting)}", alerting)


def now_alerting(ids: Sequence[str]) -> str:
    verb = "alerts" if len(ids) == 1 else "alert"
    return f" {counted(len(ids), 'incident')} that it kept quiet {verb} now." * bool(ids)
