"""Slack messages, in which foreign text stays text and everything stays inside Slack's limits."""

import html
import json
import re
from typing import Any

from schemas.endings import is_recovery
from schemas.incidents import LinkedEvent, PricedIncident, Severity
from schemas.summaries import Brief, Summary, SummaryEvent
from schemas.text import counted
from sinks.alerts.channels import owner_wording, wording
from sinks.alerts.channels.base import Notice
from sinks.alerts.channels.fault_report import FaultReport, fault_report, paginate
from sinks.alerts.channels.next_step import next_step, own_command
from sinks.incidents.links import is_on_web

Json = dict[str, Any]

# Slack refuses a whole message for one section over 3,000 characters, or near 13,000 in all.
_HEADER_CHARS, _TEXT_CHARS, _FIELD_CHARS, _LINK_CHARS = 150, 1_200, 320, 1_200
_COMMAND_CHARS, _BRIEFS, _BRIEF_CHARS = 640, 10, 640
_MESSAGE_CHARS, _SECTION_CHARS, _PIECE_CHARS = 11_500, 2_900, 240
# A message may have 50 blocks, of which a summary's own take 23, and its buttons two.
_FAULT_SECTIONS = 24
# The most that one section may have.
_FIELDS = 10
_DONE = "\N{WHITE HEAVY CHECK MARK}"
_CLOSED = "\N{BLACK SQUARE FOR STOP}"
_MARKS = {
    Severity.INFO: "\N{INFORMATION SOURCE}",
    Severity.WARNING: "\N{WARNING SIGN}",
    Severity.CRITICAL: "\N{POLICE CARS REVOLVING LIGHT}",
}
_PREFIXES = {"update": "Update. ", "reminder": "Not yet acknowledged. "}


def messages(notice: Notice, editable: bool = False) -> list[Json]:
    """The message, and then any that are needed to name the rest of its faults.

    An `editable` message is updated in place, so it doesn't say why it was sent this time.
    """
    if isinstance(notice.event, SummaryEvent):
        return _summary(notice.event, fault_report(notice))
    if notice.to_owner:
        return [_to_owner(notice.event)]
    if notice.reason == "acknowledged" and not editable:
        return follow_up(notice)
    prefix = "" if editable else _PREFIXES.get(notice.reason, "")
    return _incident(notice.event, prefix, fault_report(notice, in_full=editable))


def follow_up(notice: Notice) -> list[Json]:
    """What has changed, in a few lines."""
    if isinstance(notice.event, SummaryEvent):
        return messages(notice)
    incident = notice.event.data
    if notice.to_owner:
        return [_to_owner(notice.event, _PREFIXES.get(notice.reason, ""), in_short=True)]
    title = _PREFIXES.get(notice.reason, "") + _title(incident)
    if incident.handling and notice.reason in ("acknowledged", "resolved") and _ended_by_hand(incident):
        lines = [wording.handled(incident) or "", wording.story(incident)]
    else:
        lines = [wording.story(incident), *([] if incident.resolution else [incident.action])]
    facts, report = wording.facts(incident), fault_report(notice)
    lines += [f"{name}: {facts[name]}" for name in ("Seen", "Cost") if name in facts]
    blocks = [_section(line) for line in (title, *lines) if line]
    return _with_faults(title, lines[0], blocks, report)


def _with_faults(title: str, text: str, blocks: list[Json], report: FaultReport) -> list[Json]:
    """News goes right under the title, and other faults under the sentence that follows it."""
    sections = [
        _section(part, _SECTION_CHARS) for line in report.news + report.others for part in _wrap(line)
    ]
    room = _MESSAGE_CHARS - len(json.dumps(blocks))
    first, *rest = paginate(sections, room, _MESSAGE_CHARS, _FAULT_SECTIONS)
    if rest:
        first.append(_section(f"The list of faults goes on in {counted(len(rest), 'more message')}."))
    at = 1 if report.news else 2
    continued = f"{title}, continued"
    return [
        _whole(f"{title}. {report.lead}{text}", [*blocks[:at], *first, *blocks[at:]]),
        *(_whole(continued, [_section(continued, _HEADER_CHARS), *each]) for each in rest),
    ]


def _wrap(text: str) -> list[str]:
    """Into parts that each fit a section once they are escaped, broken after a comma where there is one."""
    pieces = [
        piece[start : start + _PIECE_CHARS]
        for piece in re.split(r"(?<=[,;.] )", text)
        for start in range(0, len(piece), _PIECE_CHARS)
    ]
    escaped = [html.escape(each, quote=False) for each in pieces]
    return [html.unescape("".join(each)) for each in paginate(escaped, _SECTION_CHARS, _SECTION_CHARS)]


def _ended_by_hand(incident: PricedIncident) -> bool:
    return incident.resolution in (None, "manual", "false_positive")


def _title(incident: PricedIncident, to_owner: bool = False) -> str:
    if incident.resolution:
        state = f"{_DONE if is_recovery(incident.resolution) else _CLOSED} {wording.state(incident)}"
    else:
        state = f"{_MARKS[incident.severity]} {wording.state(incident)}"
        state += ", acknowledged" * bool(incident.handling)
    return f"{state}: {owner_wording.topic(incident) if to_owner else wording.topic(incident)}"


def _incident(event: LinkedEvent, prefix: str, report: FaultReport) -> list[Json]:
    incident = event.data
    title = prefix + _title(incident)
    blocks = [_header(title), _section(wording.story(incident))]
    if not incident.resolution:
        blocks.append({"type": "section", "text": _action(incident)})
        blocks += _next(incident)
    blocks += _fields(wording.facts(incident))
    if handled := wording.handled(incident):
        blocks.append(_section(handled, _FIELD_CHARS * 2))
    explain = _plain(f"warpvane incidents explain {incident.id}")
    links = [_link(event.incidenturl, "Incident") if event.incidenturl else explain]
    links.append(_link(event.docsurl, "Runbook"))
    if not incident.resolution and not incident.handling:
        links.append(_plain(f"warpvane incidents ack {incident.id}"))
    # A phone's lock screen shows only this.
    text = wording.story(incident) + ("" if incident.resolution else f" {incident.action}")
    return _with_faults(title, text, [*blocks, {"type": "context", "elements": links}], report)


def _to_owner(event: LinkedEvent, prefix: str = "", in_short: bool = False) -> Json:
    """Whoever wrote the names may not be the reader, so nothing but the command is marked up."""
    incident = event.data
    title = prefix + _title(incident, to_owner=True)
    lines = [wording.story(incident), *([] if incident.resolution else [owner_wording.advice(incident)])]
    blocks = [_section(title, _HEADER_CHARS) if in_short else _header(title), *map(_section, lines)]
    if not incident.resolution and (command := own_command(incident)):
        blocks.append({"type": "section", "text": _marked_up(_escape(f"*Next*: `{command}`", _TEXT_CHARS))})
    if handled := wording.handled(incident):
        blocks.append(_section(handled, _FIELD_CHARS * 2))
    if not in_short:
        links = [_link(event.incidenturl, "Incident")] if event.incidenturl else []
        blocks += _fields(owner_wording.facts(incident))
        blocks.append({"type": "context", "elements": [*links, _plain(owner_wording.why_you(incident))]})
    return _whole(f"{title}. {' '.join(lines)}", blocks)


def _fields(facts: dict[str, str]) -> list[Json]:
    fields = [_plain(f"{name}: {value}", _FIELD_CHARS) for name, value in facts.items()]
    return [{"type": "section", "fields": fields[at : at + _FIELDS]} for at in range(0, len(fields), _FIELDS)]


def _next(incident: PricedIncident) -> list[Json]:
    step = next_step(incident)
    # Half a command is worse than none.
    if len(html.escape(str(step))) > _COMMAND_CHARS:
        return []
    if "`" in str(step):
        return [_section(f"Next: {step}")]
    where = f", on `{step.node}`" if step.node else ""
    return [{"type": "section", "text": _marked_up(_escape(f"*Next*{where}: `{step.command}`", _TEXT_CHARS))}]


def _action(incident: PricedIncident) -> Json:
    """The action is our own text, whose backticks mark commands, but a name in it may hold markup."""
    prose = re.sub(r"`[^`]*`", "", incident.action)
    if re.search(r"[*~`]|(?<!\w)_", prose):
        return _plain(f"What to do: {incident.action}")
    return _marked_up(_escape(f"*What to do:* {incident.action}", _TEXT_CHARS))


def _summary(event: SummaryEvent, report: FaultReport) -> list[Json]:
    if event.type == "warpvane.report":
        return [_weekly_report(event.data)]
    summary, is_digest = event.data, event.type == "warpvane.digest"
    mark = _DONE if all(is_recovery(each.resolution) for each in summary.incidents) else _CLOSED
    if summary.open_count or is_digest:
        mark = _MARKS[summary.severity]
    title = f"{mark} {wording.occasion(summary)}"
    if event.type == "warpvane.summary.resolved":
        return [_whole(f"{title}. {summary.summary}", [_header(f"{title}: over"), _section(summary.summary)])]
    blocks = [_header(title), _section(summary.summary)]
    for brief in summary.incidents[:_BRIEFS]:
        blocks += _brief(brief, is_digest)
    hints = []
    if (more := len(summary.incident_ids) - _BRIEFS) > 0:
        hints.append(f"{counted(more, 'more incident')}: warpvane incidents --since 1d")
    if summary.open_count and not is_digest:
        hints.append(f"To acknowledge them all: warpvane incidents ack {summary.id}")
    if hints:
        blocks.append({"type": "context", "elements": [_plain(hint) for hint in hints]})
    return _with_faults(title, summary.summary, blocks, report)


def _weekly_report(summary: Summary) -> Json:
    title = wording.occasion(summary)
    blocks = [_header(title), _section(summary.summary)]
    for section in summary.sections:
        heading, lines = section.title, section.lines
        # A line is cut by itself, so that one long name doesn't push out the lines after it.
        most = max(_TEXT_CHARS // len(lines) - 1, 1)
        blocks.append({"type": "context", "elements": [_marked_up(f"*{heading}*")]})
        blocks.append(_section("\n".join(wording.shorten(each, most) for each in lines)))
    blocks.append({"type": "context", "elements": [_plain("In full: warpvane report --since 7d")]})
    return _whole(f"{title}. {summary.summary}", blocks)


def _brief(brief: Brief, in_digest: bool) -> list[Json]:
    lines = [
        wording.shorten(wording.brief_heading(brief, in_digest), 160),
        wording.shorten(brief.summary, 300),
    ]
    lines += [] if brief.resolved_at else [brief.action]
    about = _plain(f"warpvane incidents explain {brief.id}")
    if brief.url and len(brief.url) < 200:
        about = _link(brief.url, "Incident")
    return [_section("\n".join(lines), _BRIEF_CHARS), {"type": "context", "elements": [about]}]


def _whole(text: str, blocks: list[Json]) -> Json:
    quiet = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return {"text": _escape(text, _TEXT_CHARS), "blocks": blocks, **quiet}


def _header(text: str) -> Json:
    return {"type": "header", "text": _plain(text, _HEADER_CHARS)}


def _section(text: str, most: int = _TEXT_CHARS) -> Json:
    return {"type": "section", "text": _plain(text, most)}


def _link(url: str, label: str) -> Json:
    if not is_on_web(url):
        return _plain(f"{label}: {url}")
    return _marked_up(f"<{_escape(url, _LINK_CHARS)}|{label}>")


def _marked_up(text: str) -> Json:
    # Without `verbatim`, Slack would turn a name such as @here into a mention.
    return {"type": "mrkdwn", "verbatim": True, "text": text}


def _plain(text: str, most: int = _TEXT_CHARS) -> Json:
    return {"type": "plain_text", "emoji": False, "text": _escape(text, most)}


def _escape(text: str, most: int) -> str:
    """Otherwise `<!channel>` in a workload's name would ping everyone."""
    escaped = html.escape(text, quote=False)
    if len(escaped) <= most:
        return escaped
    return re.sub(r"&[a-z]*$", "", escaped[: most - 1]) + "\N{HORIZONTAL ELLIPSIS}"
