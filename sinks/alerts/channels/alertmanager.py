"""Alertmanager's API, version 2. It groups and reminds by itself, and needs firing alerts to be resent."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from schemas.incidents import Fault, Incident, LinkedEvent, PricedIncident, encode_json
from sinks.alerts.channels import wording
from sinks.alerts.channels.base import Notice
from sinks.alerts.channels.fault_report import fault_report, lead
from sinks.alerts.channels.http import HttpChannel
from sinks.alerts.channels.next_step import next_step
from sinks.clock import wall_clock
from sinks.incidents.fault_groups import describe, group_faults
from sinks.incidents.faults import as_incident, open_faults
from sinks.settings import ChannelSettings

_PATH = "/api/v2/alerts"
# So that an outage of ours isn't taken for a recovery, and yet a channel that was removed falls silent.
_VALID_FOR = timedelta(hours=1)
# One for each severity. Trouble that keeps returning would otherwise add one for each time.
_LABEL_SETS_KEPT = 3


class Alertmanager(HttpChannel):
    wanted_reasons = frozenset(("alert", "update", "edit", "acknowledged", "resolved"))
    backlog = "latest"
    keeps_state = resolves_blindly = True

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings)
        self.resend_s = settings.resend_s

    async def send(self, notice: Notice) -> None:
        assert isinstance(notice.event, LinkedEvent)
        if _add_alert(notice, notice.event.data):
            await notice.remember()
        await self.resend([notice])
        # Their ends have now arrived.
        notice.memo["updates"] = _firing_updates(notice)
        del notice.memo["labels"][:-_LABEL_SETS_KEPT]

    async def resend(self, notices: Sequence[Notice]) -> None:
        if alerts := [alert for notice in notices for alert in _alerts(notice)]:
            parts = urlsplit(self.url)
            url = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
            await self.post(encode_json(alerts), url=url)


def _add_alert(notice: Notice, incident: PricedIncident) -> bool:
    """An alert is its labels, and only new labels notify anyone. Returns whether the memo has gained some."""
    memo, labels = notice.memo, _labels(incident)
    sent: list[dict[str, str]] = memo.setdefault("labels", [])
    if incident.resolved_at or memo.get("revision") == incident.revision:
        return False
    new = [each for each in notice.unsent_faults if not each.resolved_at]
    has_reopened = notice.reason == "alert" and sent[-1:] != [labels]
    if has_reopened or incident.severity not in [each["severity"] for each in sent]:
        sent.append(labels)
    elif new:
        # Beside the first alert, since ending that one would tell people that its fault is over.
        alone = [_labels(as_incident(each, incident)) for each in new]
        shared = {name: value for name, value in alone[0].items() if all(o.get(name) == value for o in alone)}
        same = {name: labels[name] for name in ("alertname", "incident", "kind", "severity", "blame")}
        update = {"labels": same | shared | {"incident": incident.id, "update": str(incident.revision)}}
        memo.setdefault("updates", []).append(update | {"faults": sorted(_keys(new))})
    else:
        return False
    memo["revision"] = incident.revision
    return True


def _keys(faults: Iterable[Fault]) -> set[str]:
    return {
        f"{each.incident_id} {each.node} {gpu}"
        for each in faults
        for gpu in [gpu.label for gpu in each.gpus] or [""]
    }


def _firing_updates(notice: Notice) -> list[dict[str, Any]]:
    """An update fires while one of its faults is open and no later update stands for that fault."""
    assert isinstance(notice.event, LinkedEvent)
    left = set() if _has_ended(notice, notice.event.data) else _keys(open_faults(notice.event.data))
    firing = []
    for update in reversed(notice.memo.get("updates", [])):
        if not left.isdisjoint(update["faults"]):
            firing.append(update)
            left.difference_update(update["faults"])
    return firing[::-1]


def _has_ended(notice: Notice, incident: Incident) -> bool:
    return notice.reason == "resolved" or incident.resolved_at is not None


def _labels(incident: Incident) -> dict[str, str]:
    labels = {
        "alertname": "Warpvane"
        + "".join(word[:1].upper() + word[1:] for word in re.split("[ _-]", incident.title)),
        "incident": incident.id,
        "severity": incident.severity.value,
        "node": incident.nodes[0] if len(incident.nodes) == 1 else None,
        "occurrence": str(incident.occurrences) if incident.occurrences > 1 else None,
        **{
            name: getattr(incident, name)
            for name in ("kind", "cluster", "blame", "namespace", "workload", "team", "user", "pool")
        },
    }
    return {name: value for name, value in labels.items() if value}


def _alerts(notice: Notice) -> Iterator[dict[str, Any]]:
    """The alert under its present labels, an end to it under any earlier ones, and its updates."""
    event, now = notice.event, wall_clock()
    assert isinstance(event, LinkedEvent)
    incident, sent = event.data, notice.memo.get("labels", [])
    facts = [f"{name}: {value}" for name, value in wording.facts(incident).items()]
    report = fault_report(notice)
    annotations = {
        "summary": wording.story(incident),
        "description": "\n".join([*report.news, *report.others, *facts]),
        "action": incident.action,
        "next_command": str(next_step(incident)),
        "runbook_url": event.docsurl,
        "pods": " ".join(incident.pods),
        "slurm_job": incident.slurm_job,
        "resolution": incident.resolution,
        "handled": wording.handled(incident),
    }

    def alert(labels: dict[str, str], is_firing: bool, **texts: str) -> dict[str, Any]:
        return {
            "labels": labels,
            "annotations": {name: text for name, text in (annotations | texts).items() if text},
            "startsAt": min(incident.started_at, now - timedelta(minutes=1)),
            # An end is a little in the past, in case Alertmanager's clock is behind ours.
            "endsAt": now + _VALID_FOR if is_firing else now - timedelta(seconds=1),
            **({"generatorURL": event.incidenturl} if event.incidenturl else {}),
        }

    firing = [] if _has_ended(notice, incident) else sent[-1:]
    yield from (alert(each, each in firing) for each in sent)
    firing_updates = _firing_updates(notice)
    by_key = {key: each for each in incident.faults for key in _keys([each])}
    for update in notice.memo.get("updates", []):
        faults = {id(by_key[key]): by_key[key] for key in update["faults"] if key in by_key}.values()
        groups = group_faults((incident.cluster, each) for each in faults)
        yield alert(
            update["labels"],
            update in firing_updates,
            summary=lead(groups).strip() or "A fault that joined this incident has ended.",
            description="\n".join(map(describe, groups)),
            action=" ".join(dict.fromkeys(each.action for each in groups)),
            next_command=f"warpvane incidents explain {incident.id}",
        )
