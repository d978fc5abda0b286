"""Which faults a message names, and in what order."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from schemas.incidents import Fault, Incident
from schemas.summaries import FaultGroup, SummaryEvent
from sinks.alerts.channels.base import Notice
from sinks.alerts.channels.wording import shorten
from sinks.incidents.fault_groups import describe, group_faults, title, where
from sinks.incidents.faults import open_faults

_LEAD_CHARS = 400

_Item = TypeVar("_Item")


class FaultReport(NamedTuple):
    # A sentence on what is new, to go before the message's own, and a paragraph for each group of faults.
    lead: str
    news: list[str]
    others: list[str]


def fault_report(notice: Notice, in_full: bool = False) -> FaultReport:
    """An update names only its new faults, unless it is wanted `in_full`."""
    if isinstance(notice.event, SummaryEvent):
        return FaultReport("", [], [describe(each, with_cluster=True) for each in notice.event.data.faults])
    incident = notice.event.data

    def grouped(faults: Iterable[Fault]) -> list[FaultGroup]:
        return group_faults((incident.cluster, each) for each in faults)

    if notice.reason == "update" and notice.unsent_faults and not in_full:
        groups = grouped(notice.unsent_faults)
        return FaultReport(lead(groups), [f"New. {describe(each)}" for each in groups], [])
    is_quiet = incident.resolved_at or (notice.reason == "acknowledged" and not in_full)
    faults = [] if is_quiet else open_faults(incident)
    faults += [each for each in notice.unsent_faults if is_quiet or each.resolved_at]
    return FaultReport("", [], [] if _says_it_all(incident) else [describe(each) for each in grouped(faults)])


def _says_it_all(incident: Incident) -> bool:
    """Whether its own fields already give its only fault's place, cause and remedy."""
    if len(incident.faults) != 1:
        return False
    (only,) = incident.faults
    own = (only.node,), only.gpus, only.cause, only.action
    return own == (incident.nodes, incident.gpus, incident.cause, incident.action)


def lead(groups: Sequence[FaultGroup]) -> str:
    text = "; ".join(f"{title(each)}: {where(each)}" for each in groups)
    return f"New: {shorten(text, _LEAD_CHARS)}. " if text else ""


def paginate(
    items: Iterable[_Item], first_bytes: int, later_bytes: int, most_items: int | None = None
) -> list[list[_Item]]:
    """Into pages of at most those sizes as JSON. There is always a first page, which may be empty."""
    pages: list[list[_Item]] = [[]]
    room = first_bytes
    for item in items:
        size = len(json.dumps(item)) + len(", ")
        if size > room or len(pages[-1]) == most_items:
            pages.append([])
            room = later_bytes
        pages[-1].append(item)
        room -= size
    return pages
