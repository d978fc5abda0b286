"""Puts incidents that are one fault in several places under one alert, for a fixed time from the first."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from detectors.registry import BY_KIND
from schemas.incidents import Incident, Link
from stream_jobs.pipeline.incidents.correlation import MAX_MEMBERS, has_room, is_drill
from stream_jobs.pipeline.incidents.index import Index, group_key, start
from stream_jobs.pipeline.settings import DetectionSettings

# This leaves room for three symptoms of each grouped incident.
MAX_ALIKE = MAX_MEMBERS // 4


class GroupMatch(NamedTuple):
    alert: Incident
    link: Link
    # Where the new member makes the fault fleet-wide: that member, and the incidents that had it before.
    fleet_wide: tuple[Incident, ...] = ()


def nodes_of(incidents: Iterable[Incident]) -> set[str]:
    return {node for incident in incidents for node in incident.nodes}


class Grouping:
    def __init__(self, index: Index, settings: DetectionSettings) -> None:
        self._index = index
        self._fleet_wide_nodes = settings.fleet_wide_nodes
        self._window = timedelta(seconds=settings.fleet_wide_within_s)
        self._gather = timedelta(seconds=settings.gather_s)

    def match_for(self, own: Incident, at: datetime) -> GroupMatch | None:
        """The group that the incident joins, or None where it is an alert of its own."""
        index = self._index
        is_bug = own.blame == "application"
        within = BY_KIND[own.kind].same_bug_within if is_bug else self._window
        alike = index.alike(own, start(own) - within, start(own) + within)
        alike = [each for each in alike if is_drill(each) == is_drill(own)]
        if is_bug:
            twin = next((each for each in alike if has_room(each, own, index)), None)
            return GroupMatch(twin, "same_fault") if twin else None
        alike = [each for each in alike if self._is_open_to(each, own, at)]
        # Xids are already evaluated node by node, but each run on a node has its own throttling.
        if not own.xids and (
            twin := next((each for each in alike if set(each.nodes) & set(own.nodes)), None)
        ):
            return GroupMatch(index.alert_for(twin) or twin, "same_fault")
        if (first := next((each for each in alike if not each.caused_by), None)) is None:
            return None
        grouped = [each for alert in alike for each in self._same_fault(alert)]
        if len(nodes_of([own, *alike, *grouped])) >= self._fleet_wide_nodes:
            return GroupMatch(
                first, "same_fault", (own, *(alike if len(grouped) < self._fleet_wide_nodes else ()))
            )
        # The first incident has paged at once. Those close behind are named in updates, in case more follow.
        is_close = at - max(each.raised_at or at for each in alike) < self._gather
        return GroupMatch(first, "gathering") if is_close else None

    def _same_fault(self, alert: Incident) -> list[Incident]:
        return [each for each in self._index.members(alert.id) if each.link == "same_fault"]

    def _is_open_to(self, other: Incident, own: Incident, at: datetime) -> bool:
        alert = self._index.alert_for(other)
        if not (alert and alert.raised_at and at - alert.raised_at <= self._window):
            return False
        # An alert whose own fault has changed still lists the old one, and takes no more members of either.
        shared = [alert, *(alike := self._same_fault(alert))[:1]]
        has_space = len(alike) < MAX_ALIKE and has_room(alert, own, self._index)
        return has_space and all(group_key(each) == group_key(own) for each in shared)

    def done_gathering(
        self, now: datetime, pending_nodes: Callable[[str], set[str]] | None
    ) -> Iterator[tuple[Incident, datetime]]:
        """The members that stop waiting for the fault to spread, and when.

        With no `pending_nodes`, all stop.
        """
        waiting: dict[str, list[Incident]] = defaultdict(list)
        for own in self._index.gathering():
            waiting[own.caused_by or ""].append(own)
        for alert_id, alike in waiting.items():
            alert = self._index.by_id.get(alert_id)
            due = now
            if alert and alert.raised_at and pending_nodes:
                closes = alert.raised_at + self._window
                due = min(max(each.raised_at or now for each in alike) + self._gather, closes)
                suspects = pending_nodes(alike[0].kind) if due <= now else set()
                if len(suspects | nodes_of([alert, *alike])) >= self._fleet_wide_nodes:
                    due = closes
                elif not alike[0].xids:
                    # They may have been waiting for other suspects until now.
                    due = max(due, now)
            yield from ((own, due) for own in alike if due <= now)
