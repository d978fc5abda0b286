"""Alertmanager's API, version 2. It groups and reminds by itself, and must hear again of what still fires."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from schemas.incidents import LinkedEvent, encode_json
from sinks.channels import wording
from sinks.channels.base import Notice
from sinks.channels.http import HttpChannel
from sinks.channels.next_step import next_step
from sinks.clock import wall_clock
from sinks.settings import ChannelSettings

_PATH = "/api/v2/alerts"
# So that an outage of ours isn't taken for a recovery, and yet a channel that was removed falls silent.
_VALID_FOR = timedelta(hours=1)


class Alertmanager(HttpChannel):
    hears = frozenset(("alert", "update", "edit", "acknowledged", "resolved"))
    backlog = "latest"
    keeps_state = resolves_blindly = True

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings)
        self.resend_s = settings.resend_s

    async def send(self, notice: Notice) -> None:
        assert isinstance(notice.event, LinkedEvent)
        # An alert is its labels. So they stay as they were first sent, unless the severity must change.
        sent: list[dict[str, str]] = notice.memo.setdefault("labels", [])
        if notice.reason != "resolved" and notice.event.data.severity not in [
            each["severity"] for each in sent
        ]:
            sent.append(_labels(notice.event))
            await notice.remember()
        await self.resend([notice])

    async def resend(self, notices: Sequence[Notice]) -> None:
        if alerts := [alert for notice in notices for alert in _alerts(notice)]:
            parts = urlsplit(self.url)
            url = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()
            await self.post(encode_json(alerts), url=url)


def _labels(event: LinkedEvent) -> dict[str, str]:
    incident = event.data
    labels = {
        "alertname": "Warpvane" + incident.kind.title().replace("_", ""),
        "incident": incident.id,
        "severity": incident.severity.value,
        "node": incident.nodes[0] if len(incident.nodes) == 1 else None,
        **{
            name: getattr(incident, name)
            for name in ("kind", "cluster", "blame", "namespace", "workload", "team")
        },
    }
    return {name: value for name, value in labels.items() if value}


def _alerts(notice: Notice) -> list[dict[str, Any]]:
    """The alert under its present labels, and an end to it under any earlier ones."""
    event, now = notice.event, wall_clock()
    assert isinstance(event, LinkedEvent)
    incident, sent = event.data, notice.memo.get("labels", [])
    annotations = {
        "summary": incident.summary,
        "description": "\n".join(f"{name}: {value}" for name, value in wording.facts(incident).items()),
        "action": incident.action,
        "next_command": str(next_step(incident)),
        "runbook_url": event.docsurl,
        "handled": wording.handled(incident),
    }
    common = {
        "annotations": {name: text for name, text in annotations.items() if text},
        "startsAt": min(incident.started_at, now - timedelta(minutes=1)),
        **({"generatorURL": event.incidenturl} if event.incidenturl else {}),
    }
    firing = sent[-1:] if notice.reason != "resolved" else []
    # A little in the past, in case Alertmanager's clock is behind ours.
    ended_at = now - timedelta(seconds=1)
    return [
        {**common, "labels": each, "endsAt": now + _VALID_FOR if each in firing else ended_at}
        for each in sent
    ]
