"""Warns people: with an Event on each object, and with an incident, which `notify` routes like any other."""

from datetime import datetime
from typing import Any

from collectors.cluster.api import Api
from schemas.incidents import MAX_PODS_LISTED, Resolution
from schemas.text import digest
from sinks.alerts.transaction import AlertTransaction
from sinks.database.connection import Database
from sinks.database.reclaim_log import Action, Cordon
from warpvane.control.cordoning import RECLAIM_SOURCE
from warpvane.control.notices import AlertStatus, close_notices, open_notices, post_event, status_of
from warpvane.control.reclaim import wording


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
    open_notices(transaction, cluster, _parts(action))


def close_alerts(transaction: AlertTransaction, action: Action, resolution: Resolution, summary: str) -> None:
    close_notices(transaction, _parts(action), resolution, summary)


def alert_status(database: Database, action: Action) -> AlertStatus:
    return status_of(database, set(_parts(action)))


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
        post_event(api, RECLAIM_SOURCE, action.id, regarding, reason, text, now)
