"""Tells people of an action: with an incident, which `notify` routes like any other, and with an Event."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import select

from collectors.cluster.api import CONFLICT, Api, ApiError
from schemas.incidents import NO_ACTION, Resolution, Severity
from schemas.text import digest, listed
from sinks.alerts.channels.shadow import SHADOW_SUFFIX
from sinks.alerts.channels.wording import handled, shorten
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.wall_clock import new_incident, read_open, resolved, revised, write
from sinks.settings import TOPIC

_MAX_NOTE_CHARS = 1_000


class AlertStatus(NamedTuple):
    """What has become of an action's alerts."""

    # Whether anybody runs `notify` with a channel.
    has_channels: bool
    delivered: bool
    # What a person said in closing one of the alerts, which cancels the action.
    veto: str


def clock(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M} UTC"


def open_notices(transaction: AlertTransaction, cluster: str, by_id: Mapping[str, dict[str, Any]]) -> None:
    common = {"cluster": cluster, "severity": Severity.WARNING}
    write(transaction, [new_incident(transaction.now, id=id, **common, **own) for id, own in by_id.items()])


def close_notices(
    transaction: AlertTransaction,
    ids: Collection[str],
    resolution: Resolution,
    summary: str,
    action: str = NO_ACTION,
) -> None:
    still_open = read_open(transaction, tables.incidents.c.id.in_(ids))
    write(
        transaction,
        [resolved(each, transaction.now, resolution, summary=summary, action=action) for each in still_open],
    )


def reword_notice(transaction: AlertTransaction, id: str, action: str) -> None:
    """It notifies nobody."""
    still_open = read_open(transaction, tables.incidents.c.id == id)
    write(transaction, [revised(each, transaction.now, action=action) for each in still_open])


def status_of(database: Database, ids: set[str]) -> AlertStatus:
    channel, conversation = tables.channels.c, tables.notification_log.c
    with alert_transaction(database, write=False) as transaction:
        names = transaction.connection.scalars(
            select(channel.name).where(channel.missing_since.is_(None))
        ).all()
        going_on = transaction.log_entries(
            conversation.ended_at.is_(None),
            conversation.key.in_(ids) | conversation.members.is_not(None),
            ~conversation.channel.endswith(SHADOW_SUFFIX),
        )
        closed = [each for each in transaction.incidents(ids).values() if each.resolved_at and each.handling]
    routed = {(each.key, each.channel) for each in going_on if not each.members}
    # An alert that went out in a summary has arrived too.
    arrived = {
        (id, each.channel)
        for each in going_on
        if each.state == "told"
        for id in (each.members or each.key).split()
    }
    # The channel that is down may be the owner's.
    delivered = ids <= {id for id, _ in routed} and routed <= arrived
    return AlertStatus(bool(set(names) - {TOPIC}), delivered, listed([str(handled(each)) for each in closed]))


def post_event(
    api: Api, source: str, action_id: str, regarding: dict[str, str], reason: str, text: str, now: datetime
) -> None:
    """An Event's name is fixed by its meaning, so a repeat adds nothing."""
    stamp = f"{now:%Y-%m-%dT%H:%M:%SZ}"
    event = {
        "metadata": {"name": f"warpvane-{digest(action_id, reason, regarding['uid'])}"},
        "involvedObject": {"apiVersion": "v1", **regarding},
        "type": "Normal" if reason.endswith(("Withdrawn", "Returned")) else "Warning",
        "reason": reason,
        "message": shorten(text, _MAX_NOTE_CHARS),
        "source": {"component": source},
        "firstTimestamp": stamp,
        "lastTimestamp": stamp,
        "count": 1,
    }
    try:
        api.send("POST", f"/api/v1/namespaces/{regarding.get('namespace', 'default')}/events", event)
    except ApiError as error:
        if error.status != CONFLICT:
            raise
