"""Warns people: with an Event on each object, and with an incident, which `notify` routes like any other."""

from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import select

from collectors.cluster.api import CONFLICT, Api, ApiError
from schemas.incidents import PricedIncident, Resolution, Severity
from schemas.text import digest, listed
from sinks import tables
from sinks.alerts.desk import Desk, open_desk
from sinks.channels.shadow import SHADOW_SUFFIX
from sinks.channels.wording import handled, shorten
from sinks.database import Database
from sinks.incident_rows import Stored, add_to_outbox, as_event, read_incidents, write_stored
from sinks.reclaim_log import Action, Cordon
from sinks.settings import TOPIC
from warpvane.reclaim import wording

_MAX_NOTE_CHARS = 1_000


class Hearing(NamedTuple):
    """What has become of an action's alerts."""

    # Whether anybody runs `notify` with a channel.
    has_channels: bool
    delivered: bool
    # What a person said in closing one of them.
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
            "nodes": tuple(sorted({pod.node for pod in victim.pods})),
            "summary": wording.eviction_warning(action, victim),
            "action": wording.eviction_advice(victim),
        }
        for victim in action.victims
    }


def open_alerts(desk: Desk, cluster: str, action: Action) -> None:
    # The waste is already counted by the incident that found it.
    free = {"wasted_usd": Decimal(0), "usd_per_hour": Decimal(0), "unpriced": False}
    times = dict.fromkeys(("started_at", "opened_at", "alerted_at", "updated_at"), desk.now)
    common: dict[str, Any] = {"cluster": cluster, "revision": 1, "severity": Severity.WARNING} | times | free
    _publish(desk, [Stored(PricedIncident(id=id, **common, **own)) for id, own in _parts(action).items()])


def close_alerts(desk: Desk, action: Action, resolution: Resolution, summary: str) -> None:
    still_open = read_incidents(desk.connection, _parts(action), tables.incidents.c.resolved_at.is_(None))
    for each in still_open.values():
        each.shown = replace(
            each.shown,
            revision=each.shown.revision + 1,
            updated_at=desk.now,
            resolved_at=desk.now,
            resolution=resolution,
            summary=summary,
            action="Nothing.",
        )
    _publish(desk, list(still_open.values()))


def _publish(desk: Desk, stored: list[Stored]) -> None:
    write_stored(desk.database, desk.connection, stored)
    events = [as_event("resolved" if s.shown.resolved_at else "opened", s.shown, desk.now) for s in stored]
    add_to_outbox(desk.database, desk.connection, [(event, desk.now) for event in events])


def hear(database: Database, action: Action) -> Hearing:
    ids, channel, conversation = set(_parts(action)), tables.channels.c, tables.conversations.c
    with open_desk(database, write=False) as desk:
        names = desk.connection.scalars(select(channel.name).where(channel.missing_since.is_(None))).all()
        going_on = desk.conversations(
            conversation.ended_at.is_(None),
            conversation.key.in_(ids) | conversation.members.is_not(None),
            ~conversation.channel.endswith(SHADOW_SUFFIX),
        )
        closed = [each for each in desk.incidents(ids).values() if each.resolved_at and each.handling]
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
    return Hearing(bool(set(names) - {TOPIC}), delivered, listed([str(handled(each)) for each in closed]))


def post_events(api: Api, action: Action, reason: str, now: datetime, note: str = "") -> None:
    """With no `note`, the warning."""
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
