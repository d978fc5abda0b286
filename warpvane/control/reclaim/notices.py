"""Warns people: with an Event on each object, and with an incident, which `notify` routes like any other."""

from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import select

from collectors.cluster.api import CONFLICT, Api, ApiError
from schemas.incidents import MAX_PODS_LISTED, Resolution, Severity
from schemas.text import digest, listed
from sinks.alerts.channels.shadow import SHADOW_SUFFIX
from sinks.alerts.channels.wording import handled, shorten
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.reclaim_log import Action, Cordon
from sinks.incidents.wall_clock import new_incident, read_open, resolved, write
from sinks.settings import TOPIC
from warpvane.control.reclaim import wording

_MAX_NOTE_CHARS = 1_000


class AlertStatus(NamedTuple):
    """What has become of an action's alerts."""

    # Whether anybody runs `notify` with a channel.
    has_channels: bool
    delivered: bool
    # What a person said in closing one of the alerts, which cancels the action.
    veto: str


def _parts(action: Action) -> dict[str, dict[str, Any]]:
    """By the incident's id: one for a node, or one for each victim, since each has its own owner."""
    if isinstance(action, Cordon):
        about = {"kind": "cordon", "subject": action.node, "nodes": (action.node,)}
        words = {"summary": wording.cordon_warning(action), "action": wording.cordon_advice(action)}
        return {digest(action.id): about | words}
    return {
        digest(action.id, victim.pods[0].uid): {
            "kind": "reclaim",
            "subject": f"{action.id}/{victim.pods[0].uid}",
            "blame": "application",
            "namespace": victim.namespace,
            "workload": victim.workload,
            "team": victim.team or None,
            "user": victim.user or None,
            "pods": tuple(pod.name for pod in victim.pods[:MAX_PODS_LISTED]),
            "pod_count": len(victim.pods),
            "nodes": tuple(sorted({pod.node for pod in victim.pods})),
            "summary": wording.eviction_warning(action, victim),
            "action": wording.eviction_advice(victim),
        }
        for victim in action.victims
    }


def open_alerts(transaction: AlertTransaction, cluster: str, action: Action) -> None:
    common = {"cluster": cluster, "severity": Severity.WARNING}
    write(
        transaction,
        [new_incident(transaction.now, id=id, **common, **own) for id, own in _parts(action).items()],
    )


def close_alerts(transaction: AlertTransaction, action: Action, resolution: Resolution, summary: str) -> None:
    still_open = read_open(transaction, tables.incidents.c.id.in_(_parts(action)))
    write(
        transaction,
        [
            resolved(each, transaction.now, resolution, summary=summary, action="Nothing.")
            for each in still_open
        ],
    )


def alert_status(database: Database, action: Action) -> AlertStatus:
    ids, channel, conversation = set(_parts(action)), tables.channels.c, tables.notification_log.c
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


def post_events(api: Api, action: Action, reason: str, now: datetime, note: str = "") -> None:
    """Posts an Event on each pod, or on the node. With no `note`, its text is the warning."""
    if isinstance(action, Cordon):
        node = {"kind": "Node", "name": action.node, "uid": action.node_uid}
        notes = [(node, note or f"{wording.cordon_warning(action)} {wording.cordon_advice(action)}")]
    else:
        notes = [
            (
                {"kind": "Pod", "namespace": victim.namespace, "name": pod.name, "uid": pod.uid},
                note or f"{wording.eviction_warning(action, victim)} {wording.eviction_advice(victim)}",
            )
            for victim in action.victims
            for pod in victim.pods
        ]
    for regarding, text in notes:
        post_event(api, "warpvane-reclaim", action.id, regarding, reason, text, now)


def post_event(
    api: Api, source: str, action_id: str, regarding: dict[str, str], reason: str, text: str, now: datetime
) -> None:
    """An Event's name is fixed by its meaning, so a repeat adds nothing."""
    stamp = f"{now:%Y-%m-%dT%H:%M:%SZ}"
    event = {
        "metadata": {"name": f"warpvane-{digest(action_id, reason, regarding['uid'])}"},
        "involvedObject": {"apiVersion": "v1", **regarding},
        "type": "Normal" if reason.endswith("Withdrawn") else "Warning",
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
