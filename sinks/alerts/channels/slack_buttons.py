"""The buttons under a Slack bot's message, and the signed ticket that says what a press of one is about."""

import hmac
import html
from typing import Any, NamedTuple

from schemas.incidents import WATCHDOG_KINDS, PricedIncident
from schemas.summaries import SummaryEvent
from sinks.alerts.channels.base import Notice
from sinks.alerts.channels.wording import shorten
from sinks.incidents.extent import is_only_in_work, why_never_quiet

_LABELS = {"acknowledged": "Acknowledge", "snoozed": "Snooze", "false_positive": "Not a problem"}
# Closing a notice is a veto.
_CALLED_OFF = {
    "cordon": ("Call off the cordon?", "The node will go on taking work, with its fault."),
    "reclaim": ("Call off the eviction?", "The work that waits for these GPUs will go on waiting."),
    "repair": ("Call off the repair?", "The node stays out of service until a person puts it back."),
}
_REMARK_CHARS, _SIGNATURE_CHARS = 200, 24


class Ticket(NamedTuple):
    channel: str
    # An incident's id and revision, or a summary's id and time in microseconds.
    key: str
    version: int
    is_summary: bool

    def signed(self, secret: str) -> str:
        text = f"{self.channel} {self.key} {self.version} {int(self.is_summary)}"
        return f"{text} {hmac.new(secret.encode(), text.encode(), 'sha256').hexdigest()[:_SIGNATURE_CHARS]}"

    @classmethod
    def read(cls, text: str) -> "Ticket | None":
        """Its signature is yet to be checked, with the secret of the channel that it names."""
        try:
            channel, key, version, is_summary, _ = text.split(" ")
            return cls(channel, key, int(version), is_summary == "1")
        except ValueError:
            return None

    def is_signed_in(self, text: str, secret: str) -> bool:
        return text.isascii() and hmac.compare_digest(text, self.signed(secret))


def with_buttons(message: dict[str, Any], notice: Notice, channel: str, secret: str) -> dict[str, Any]:
    event, blocks = notice.event, list(message["blocks"])
    if isinstance(event, SummaryEvent):
        # Nobody should call incidents not a problem by the dozen, unread.
        actions = ["acknowledged", "snoozed"] * (
            event.type == "warpvane.summary.opened" and bool(event.data.open_count)
        )
        ticket = Ticket(channel, event.subject, round(event.time.timestamp() * 1e6), True)
    else:
        is_operators = notice.is_for_operators and not notice.to_owner
        actions = _actions(event.data) if is_operators or is_only_in_work(event.data) else []
        ticket = Ticket(channel, event.subject, event.data.revision, False)
    if notice.remark:
        remark = _text(html.escape(shorten(notice.remark, _REMARK_CHARS), quote=False))
        blocks.append({"type": "context", "elements": [remark]})
    if actions:
        buttons = [{"type": "button", "action_id": each, "text": _text(_LABELS[each])} for each in actions]
        if not isinstance(event, SummaryEvent):
            buttons[-1] |= _closing(event.data)
        blocks.append({"type": "actions", "block_id": ticket.signed(secret), "elements": buttons})
    return message | {"blocks": blocks}


def _closing(incident: PricedIncident) -> dict[str, Any]:
    """What the button that closes it says and asks, where "Not a problem" would hide what it does."""
    if incident.kind in _CALLED_OFF:
        label, (title, text) = "Call off", _CALLED_OFF[incident.kind]
    elif is_only_in_work(incident):
        return {}
    else:
        label, title, text = _LABELS["false_positive"], "Close this alert?", "Nobody will be reminded of it."
        if incident.kind not in WATCHDOG_KINDS:
            text = f"It may be a fault in a GPU, a driver or a node. {text}"
    question = {"title": title, "text": text, "confirm": label, "deny": "Go back"}
    return {"text": _text(label), "confirm": {name: _text(each) for name, each in question.items()}}


def _actions(incident: PricedIncident) -> list[str]:
    if not incident.resolved_at:
        return [each for each in _LABELS if not (incident.handling and each == "acknowledged")]
    # Trouble that passed before anyone looked can still teach a lesson.
    return ["false_positive"] * (incident.resolution != "false_positive" and not why_never_quiet(incident))


def _text(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": text, "emoji": False}
