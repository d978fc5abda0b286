"""A Slack incoming webhook."""

import html
import re
from typing import Any

from schemas.incidents import LinkedEvent, PricedIncident, Severity, encode_json
from schemas.text import counted
from sinks.channels.http import HttpChannel
from sinks.prices import describe_loss

# Slack refuses a whole message for one section over 3,000 characters or one field over 2,000.
_TEXT_CHARS = 1_900
_MARKS = {
    Severity.INFO: "\N{INFORMATION SOURCE}",
    Severity.WARNING: "\N{WARNING SIGN}",
    Severity.CRITICAL: "\N{POLICE CARS REVOLVING LIGHT}",
}


class SlackWebhook(HttpChannel):
    name = "slack"

    async def send(self, event: LinkedEvent, body: bytes) -> None:
        await self.post(
            encode_json(slack_message(event.data, event.docsurl)), {"content-type": "application/json"}
        )


def slack_message(incident: PricedIncident, docs_url: str) -> dict[str, Any]:
    kind = incident.kind.replace("_", " ")
    if incident.resolution:
        state = f"\N{WHITE HEAVY CHECK MARK} Resolved ({incident.resolution.replace('_', ' ')})"
    else:
        state = f"{_MARKS[incident.severity]} {incident.severity.capitalize()}"
    title = f"{state}: {kind} in {incident.cluster}"
    facts = {
        "Workload": incident.job,
        "Team": incident.team,
        "Blocks": incident.blocked_gpus and counted(incident.blocked_gpus, "GPU"),
        "Cost": describe_loss(incident),
        "Since": f"{incident.started_at:%Y-%m-%d %H:%M} UTC",
    }
    blocks: list[dict[str, Any]] = [
        {"type": "header", "text": _plain(title)},
        {"type": "section", "text": _plain(incident.summary)},
        {"type": "section", "fields": [_plain(f"{name}: {value}") for name, value in facts.items() if value]},
    ]
    if not incident.resolution:
        # The action is our own text, and its backticks mark commands.
        action = {"type": "mrkdwn", "verbatim": True, "text": _escape(f"*What to do:* {incident.action}")}
        blocks.append({"type": "section", "text": action})
    about = _plain(f"About {kind}: {docs_url}")
    if "://" in docs_url:
        about = {"type": "mrkdwn", "verbatim": True, "text": f"<{_escape(docs_url)}|About {kind}>"}
    blocks.append(
        {"type": "context", "elements": [about, _plain(f"warpvane incidents explain {incident.id}")]}
    )
    return {"text": _escape(f"{title}. {incident.summary}"), "mrkdwn": False, "blocks": blocks}


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "emoji": False, "text": _escape(text)}


def _escape(text: str) -> str:
    """Otherwise `<!channel>` in a workload's name would ping everyone."""
    escaped = html.escape(text, quote=False)
    if len(escaped) <= _TEXT_CHARS:
        return escaped
    return re.sub(r"&[a-z]*$", "", escaped[: _TEXT_CHARS - 1]) + "\N{HORIZONTAL ELLIPSIS}"
