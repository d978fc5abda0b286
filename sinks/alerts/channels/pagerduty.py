"""PagerDuty's Events API, version 2. It has reminders and escalation of its own."""

import json
import re
from datetime import datetime
from typing import Any

from schemas.incidents import LinkedEvent, Severity, encode_json
from schemas.summaries import SummaryEvent
from sinks.alerts.channels import wording
from sinks.alerts.channels.base import Notice
from sinks.alerts.channels.fault_report import fault_report, paginate
from sinks.alerts.channels.http import HttpChannel
from sinks.alerts.channels.next_step import next_step
from sinks.alerts.channels.secrets import Secret
from sinks.clock import wall_clock
from sinks.incidents.links import is_on_web
from sinks.settings import ChannelSettings

_SUMMARY_CHARS, _NAME_CHARS, _BRIEFS = 1_024, 255, 50
# An event may have 512 KB in all.
_FAULT_BYTES = 300_000
_ACTIONS = {"acknowledged": "acknowledge", "resolved": "resolve"}
# Only its webhook tells of an acknowledgement. By this time, its default for escalating, one is likely.
_LIKELY_ACKNOWLEDGED_S = 1_800
# One failure logs Xids on several GPUs within this, while its page is still being read.
_SAME_BURST_S = 180
# What begins the id of each request that its webhook makes.
REQUEST_PREFIX = "pagerduty "


def _check_key(name: str, key: str) -> None:
    if not re.fullmatch("[A-Za-z0-9]{32}", key):
        raise ValueError(f"{name} must be an Events API v2 integration key, of 32 letters and digits")


def key_in_title(title: str) -> str | None:
    """A webhook doesn't always carry the `dedup_key`, so each title ends with it."""
    return found[1] if (found := re.search(r" \[([0-9a-f]{16})\]\Z", title)) else None


def was_paged_after(memo: str | None, at: datetime) -> bool:
    return bool(json.loads(memo or "{}").get("paged_s", 0) > at.timestamp())


class PagerDuty(HttpChannel):
    default_url = "https://events.pagerduty.com/v2/enqueue"
    wanted_reasons = frozenset(("alert", "update", "acknowledged", "resolved"))
    keeps_state = resolves_blindly = takes_acknowledgements = True

    def __init__(self, settings: ChannelSettings) -> None:
        self._routing_key = Secret(settings, "routing_key", _check_key)
        super().__init__(settings)

    async def send(self, notice: Notice) -> None:
        event, action = notice.event, _ACTIONS.get(notice.reason, "trigger")
        body: dict[str, Any] = {"routing_key": self._routing_key.get(), "dedup_key": event.subject}
        if isinstance(event, LinkedEvent):
            if action == "trigger" and not event.data.handling:
                await self._end_acknowledgement(notice, event.data.severity, body)
            notice.memo["acknowledged"] = event.data.handling is not None
        body["event_action"] = action
        if action != "trigger":
            await self.post(encode_json(body))
            return
        report = fault_report(notice)
        body |= _summary(event) if isinstance(event, SummaryEvent) else _incident(event, report.lead)
        tag = f" [{event.subject}]"
        body["payload"]["summary"] = (
            wording.shorten(body["payload"]["summary"], _SUMMARY_CHARS - len(tag)) + tag
        )
        details = body["payload"]["custom_details"]
        # A further trigger under the same key adds to the alert, and pages nobody again.
        for page in paginate([*report.news, *report.others], _FAULT_BYTES, _FAULT_BYTES):
            body["payload"]["custom_details"] = ({"Faults": page} if page else {}) | details
            await self.post(encode_json(body))

    async def _end_acknowledgement(self, notice: Notice, severity: Severity, body: dict[str, Any]) -> None:
        """One that was made here or there doesn't cover this news, but would keep it from paging anyone."""
        memo, last, now_s = notice.memo, notice.last_acknowledgement, wall_clock().timestamp()
        may_be_acknowledged = (
            memo.get("acknowledged")
            or last not in (None, memo.get("last_acknowledgement"))
            or (notice.reason == "update" and _must_page(notice, severity, now_s))
        )
        if may_be_acknowledged:
            await self.post(encode_json(body | {"event_action": "resolve"}))
        if may_be_acknowledged or notice.reason == "alert":
            memo.update(last_acknowledgement=last, paged_s=now_s, severity=severity.value)


def _must_page(update: Notice, severity: Severity, now_s: float) -> bool:
    """Whether to page again, in case somebody has acknowledged the alert there without our knowing."""
    since_page_s = now_s - update.memo.get("paged_s", 0)
    # A symptom, or the same cause on another node, is what the person who was paged is already looking at.
    has_other_fault = any(
        each.link is None and each.severity is Severity.CRITICAL and not each.resolved_at
        for each in update.unsent_faults
    )
    # A warning may have had a low urgency, and woken nobody.
    has_worsened = severity.rank > Severity(update.memo.get("severity", severity)).rank
    return has_worsened or since_page_s > (_SAME_BURST_S if has_other_fault else _LIKELY_ACKNOWLEDGED_S)


def _incident(event: LinkedEvent, lead: str) -> dict[str, Any]:
    incident = event.data
    source = incident.nodes[0] if len(incident.nodes) == 1 else incident.cluster
    advice = {"What to do": incident.action, "Next": str(next_step(incident)), "Runbook": event.docsurl}
    links = {"Incident": event.incidenturl, "Runbook": event.docsurl}
    payload = {
        # A text message or a call gives only this.
        "summary": f"{wording.topic(incident)}: {lead}{incident.summary} {incident.action}",
        "source": source,
        "severity": incident.severity,
        "timestamp": incident.started_at,
        "component": wording.shorten(incident.job or source, _NAME_CHARS),
        "group": incident.cluster,
        "class": incident.kind,
        "custom_details": wording.facts(incident) | advice | {"Incident": incident.id},
    }
    return {
        "payload": payload,
        "client": "Warpvane",
        "links": [{"href": url, "text": text} for text, url in links.items() if url and is_on_web(url)],
    }


def _summary(event: SummaryEvent) -> dict[str, Any]:
    summary = event.data
    payload = {
        "summary": f"{wording.occasion(summary)}: {summary.summary}",
        "source": "warpvane",
        "severity": summary.severity,
        "class": summary.occasion,
        "custom_details": {
            brief.id: f"{wording.brief_heading(brief)}. {brief.summary} {brief.action}"
            for brief in summary.incidents[:_BRIEFS]
        },
    }
    return {"payload": payload, "client": "Warpvane"}
