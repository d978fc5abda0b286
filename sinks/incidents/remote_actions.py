"""What people do to incidents from Slack or PagerDuty, where a request may come late, or twice.

A request and its entry in the audit log are one transaction, and that entry is what makes a repeat harmless.
"""

from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from sqlalchemy import func, select

from schemas.incidents import SEVERITIES, Handling, PricedIncident
from schemas.text import counted, duration
from sinks.alerts.silences import Silences, insert_silence
from sinks.alerts.transaction import AlertTransaction
from sinks.database import action_log, tables
from sinks.incidents.extent import is_only_in_work
from sinks.incidents.handling import OUTGROWN, apply, as_seen
from sinks.incidents.matching import Matcher
from sinks.incidents.rows import Stored, lock_clusters, read_incidents

RemoteAction = Literal["acknowledged", "snoozed", "false_positive"]
# By cluster and pool.
ProjectOf = Callable[[str, str], str]

SNOOZE = timedelta(hours=4)
_NOT_YOURS = "Only the platform's operators may act on a fault that may be in a GPU, a driver or a node."

_delivery = tables.deliveries.c


class Request(NamedTuple):
    # The same on each delivery of one press or one event.
    id: str
    by: str
    action: RemoteAction
    # An incident's or a summary's id.
    key: str
    # What the person saw: this revision, or else what these channels had been sent by then.
    revision: int | None
    channels: Collection[str]
    seen_at: datetime
    # Whether the person may act on more than a workload's own trouble.
    is_operator: bool


class Answer(NamedTuple):
    changed: bool
    message: str


def carry_out(transaction: AlertTransaction, request: Request, project_of: ProjectOf) -> Answer | None:
    """None for a repeat."""
    connection = transaction.connection
    if action_log.has_entry(connection, request.key, request.id):
        return None
    entries = transaction.log_entries(tables.notification_log.c.key == request.key)
    members = next((each.members.split() for each in entries if each.members), [])
    if not (found := transaction.incidents(members or [request.key])):
        return Answer(False, "Nothing to do. Warpvane doesn't have that incident.")
    lock_clusters(connection, (each.cluster for each in found.values()))
    stored = read_incidents(connection, found)
    answers = [
        _act(transaction, stored[id], request, _seen_revision(transaction, request, id))
        for id in sorted(found)
    ]
    answer = _together(answers, request, transaction.now) if members else answers[0]
    places = [(each.cluster, each.pool, project_of(each.cluster, each.pool)) for each in found.values()]
    # A summary that spans projects is no project's to see.
    cluster, pool, project = (names[0] if len(set(names)) == 1 else "" for names in zip(*places, strict=True))
    attempt = action_log.Attempt(request.by, cluster, pool, project, request.action, request.key, request.id)
    action_log.add_entry(connection, attempt, "done" if answer.changed else "refused", answer.message)
    return answer


def _seen_revision(transaction: AlertTransaction, request: Request, incident_id: str) -> int:
    """0 if the person can't have seen any."""
    if request.revision is not None:
        return request.revision
    connection, there = transaction.connection, _delivery.channel.in_(request.channels)
    until: datetime | None = request.seen_at
    if is_member := incident_id != request.key:
        made = select(func.max(_delivery.created_at)).where(
            _delivery.key == request.key, there, _delivery.reason == "alert", _delivery.created_at <= until
        )
        if (until := connection.scalar(made)) is None:
            return 0
    # Once a delivery is finished, `not_before` is when it was sent or put in a summary.
    named = select(func.max(_delivery.revision)).where(
        _delivery.key == incident_id,
        there,
        _delivery.reason.in_(("alert", "update", "reminder")),
        _delivery.state == ("folded" if is_member else "sent"),
        _delivery.not_before <= until,
    )
    return connection.scalar(named) or 0


def _act(transaction: AlertTransaction, stored: Stored, request: Request, revision: int) -> Answer:
    if not (request.is_operator or is_only_in_work(stored.shown)):
        return Answer(False, _NOT_YOURS)
    if request.action == "snoozed":
        return _snooze(transaction, stored.shown, request.by, revision)
    outcome = apply(transaction, stored, Handling(request.action, request.by, transaction.now), revision)
    return Answer(outcome.changed, outcome.message)


def _snooze(transaction: AlertTransaction, incident: PricedIncident, by: str, revision: int) -> Answer:
    now = transaction.now
    if incident.resolved_at:
        return Answer(False, "Nothing to do. The incident is over already.")
    if as_seen(transaction, incident, revision, to_close=False) is None:
        return Answer(False, f"Nothing to do. {OUTGROWN}")
    if Silences.unended(transaction.connection, now).cover(incident, now, now):
        return Answer(False, "Nothing to do. It is silenced already.")
    # Whoever snoozes a warning must still hear that it has become critical.
    matcher = Matcher(id=incident.id, severity=SEVERITIES[: incident.severity.rank])
    silence = insert_silence(transaction.connection, matcher, now, now + SNOOZE, "snoozed", by)
    return Answer(True, f"{_signed('snoozed', by, now)} (silence {silence.id}).")


def _signed(action: RemoteAction, by: str, at: datetime) -> str:
    length = f", for {duration(SNOOZE.total_seconds())}" * (action == "snoozed")
    return f"{action.capitalize()} by {by} at {at:%Y-%m-%d %H:%M} UTC{length}"


def _together(answers: Sequence[Answer], request: Request, now: datetime) -> Answer:
    if not (done := sum(each.changed for each in answers)):
        return answers[0]
    return Answer(
        True, f"{_signed(request.action, request.by, now)}: {done:,} of {counted(len(answers), 'incident')}."
    )
