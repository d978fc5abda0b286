"""The open incidents' own parts, indexed so that classifying one doesn't mean reading them all."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from datetime import datetime

from detectors.registry import BY_KIND
from schemas.clock import HOUR_MS, to_ms
from schemas.incidents import Incident, Severity
from stream_jobs.pipeline.incidents.faults import is_hardware_fault
from stream_jobs.pipeline.incidents.lifecycle import State, state_of
from stream_jobs.pipeline.incidents.muting import BY_SETTINGS
from stream_jobs.pipeline.incidents.recurrence import QUIET_RETURNS


def causes_first(own: Incident) -> tuple[object, ...]:
    return BY_KIND[own.kind].precedence, -own.severity.rank, own.started_at, own.subject, own.id


def group_key(own: Incident) -> Hashable | None:
    return BY_KIND[own.kind].group_key(own)


def start(own: Incident) -> datetime:
    """What a group's time is counted from. A bug shows in each replica long after it began."""
    return own.began_at if own.blame == "application" else own.raised_at or own.opened_at


def _hour(moment: datetime) -> int:
    return to_ms(moment) // HOUR_MS


class Index:
    def __init__(self) -> None:
        # Each of these sets is given the nodes whose hardware incidents have changed.
        self.change_sets: list[set[str]] = []
        self.clear()

    def clear(self) -> None:
        self.by_id: dict[str, Incident] = {}
        # The nodes whose incidents have changed. `Allocator.mark_broken` reads and clears this.
        self.changed_nodes: set[str] = set()
        self._firing: dict[str, dict[str, Incident]] = defaultdict(dict)
        self._ids: dict[Hashable, set[str]] = defaultdict(set)
        self._keys: dict[str, frozenset[Hashable]] = {}

    def put(self, own: Incident) -> None:
        self._replace(own.id, None if own.resolved_at else own)

    def remove(self, id: str) -> None:
        self._replace(id, None)

    def _replace(self, id: str, own: Incident | None) -> None:
        if before := self.by_id.pop(id, None):
            if self._firing[before.kind].get(before.subject) is before:
                del self._firing[before.kind][before.subject]
            self.changed_nodes.update(before.nodes)
        for each in (before, own):
            for changed in self.change_sets if each and is_hardware_fault(each) else ():
                changed.update(each.nodes if each else ())
        old_keys, keys = self._keys.pop(id, frozenset()), frozenset(_keys_of(own) if own else ())
        for key in old_keys - keys:
            self._ids[key].remove(id)
            if not self._ids[key]:
                del self._ids[key]
        for key in keys - old_keys:
            self._ids[key].add(id)
        if own:
            self.by_id[id], self._keys[id] = own, keys
            self.changed_nodes.update(own.nodes)
            if state_of(own) is State.FIRING:
                self._firing[own.kind][own.subject] = own

    def _under(self, keys: Iterable[Hashable]) -> list[Incident]:
        """Oldest first."""
        if not self._ids:
            return []
        found = [self.by_id[id] for id in {id for key in keys for id in self._ids.get(key, ())}]
        return sorted(found, key=lambda each: (each.opened_at, *causes_first(each))) if found[1:] else found

    def firing(self, kind: str) -> Mapping[str, Incident]:
        """By subject."""
        return self._firing[kind]

    def firing_on(self, kind: str, node: str) -> list[Incident]:
        return self._under([(kind, "node", node)])

    def hardware_on(self, node: str) -> list[Incident]:
        """The firing incidents of its hardware or driver, muted or not."""
        return self._under([("hardware", node)])

    def cleared(self, kind: str, subject: str) -> Incident | None:
        return next(iter(self._under([(kind, "cleared", subject)])), None)

    def all_cleared(self) -> list[Incident]:
        return self._under(["cleared"])

    def members(self, alert_id: str) -> list[Incident]:
        return self._under([("member", alert_id)])

    def member_count(self, alert_id: str) -> int:
        return len(self._ids.get(("member", alert_id), ()))

    def gathering(self) -> list[Incident]:
        return self._under(["gathering"])

    def muted_for_now(self) -> list[Incident]:
        """The incidents that are muted for a reason that can end with no new finding."""
        return self._under(["muted"])

    def beside(self, own: Incident, nodes: Iterable[str], kinds: Iterable[str]) -> list[Incident]:
        """The other firing incidents of these kinds on these nodes, or in the same run or workload."""
        places = [*(("node", node) for node in nodes), ("run", own.run), ("job", own.job)]
        return [
            each
            for each in self._under((kind, *place) for kind in kinds for place in places)
            if each.id != own.id
        ]

    def alike(self, own: Incident, since: datetime, until: datetime) -> list[Incident]:
        """Alerts and gathering incidents that have the same group key, and `start` in this period."""
        key, hours = group_key(own), range(_hour(since), _hour(until) + 1)
        found = self._under(("alike", key, hour) for hour in hours)
        return [each for each in found if each.id != own.id and since <= start(each) <= until]

    def alert_for(self, own: Incident) -> Incident | None:
        """The incident that inhibits it, or itself. None for a symptom whose cause is over."""
        return self.by_id.get(own.caused_by or own.id)


def _keys_of(own: Incident) -> Iterator[Hashable]:
    if own.caused_by:
        yield "member", own.caused_by
    if own.link == "gathering":
        yield "gathering"
    if own.raised_at and own.link in (None, "gathering") and not own.muted and (key := group_key(own)):
        yield "alike", key, _hour(start(own))
    if (state := state_of(own)) is State.CLEARED:
        yield from ("cleared", (own.kind, "cleared", own.subject))
    if state is State.FIRING:
        yield from ((own.kind, "node", node) for node in own.nodes)
        if is_hardware_fault(own):
            yield from (("hardware", node) for node in own.nodes)
        if own.severity is not Severity.INFO:
            yield from ((own.kind, *place) for place in (("run", own.run), ("job", own.job)) if place[1])
        if own.muted not in (None, BY_SETTINGS, *QUIET_RETURNS):
            yield "muted"
