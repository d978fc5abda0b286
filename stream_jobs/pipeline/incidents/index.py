"""The open incidents as they were last published, indexed so that linking one doesn't mean reading all."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from schemas.incidents import Incident, Severity
from stream_jobs.pipeline.incidents import correlation as links
from stream_jobs.pipeline.incidents.grouping import is_lingering, own_part


class Register:
    """Apart from `published`, it hands out each incident's own part."""

    def __init__(self) -> None:
        self.published: dict[str, Incident] = {}
        self._shelves: dict[Hashable, dict[str, Incident]] = defaultdict(dict)

    def file(self, incident: Incident) -> None:
        if before := self.published.pop(incident.id, None):
            for shelf in _shelves_of(before):
                del self._shelves[shelf][before.id]
                if not self._shelves[shelf]:
                    del self._shelves[shelf]
        if incident.resolved_at is None:
            self.published[incident.id], own = incident, own_part(incident)
            for shelf in _shelves_of(incident):
                self._shelves[shelf][incident.id] = own

    def _on(self, shelves: Iterable[Hashable]) -> list[Incident]:
        found = {id: each for shelf in shelves for id, each in self._shelves.get(shelf, {}).items()}
        return sorted(found.values(), key=lambda each: (each.opened_at, *links.causes_first(each)))

    def members(self, root: str) -> list[Incident]:
        return self._on([("member", root)])

    def member_count(self, root: str) -> int:
        return len(self._shelves.get(("member", root), ()))

    def gathering(self) -> list[Incident]:
        return self._on(["gathering"])

    def beside(self, incident: Incident, nodes: Iterable[str], kinds: Iterable[str]) -> list[Incident]:
        """Those above `info` and of these kinds, that are on these nodes or share its run or workload."""
        places = [*(("node", node) for node in nodes), ("run", incident.run), ("job", incident.job)]
        return [
            each
            for each in self._on((kind, place) for kind in kinds for place in places)
            if each.id != incident.id
        ]

    def alike(self, incident: Incident) -> list[Incident]:
        """Alerts, and those waiting to be, whose trouble could be the same as this one's."""
        return [each for each in self._on([("alike", links.trouble_key(incident))]) if each.id != incident.id]

    def root_of(self, incident: Incident) -> Incident | None:
        """The incident that speaks for it; None for a symptom whose cause is over."""
        return self.published.get(
            incident.caused_by or "" if incident.link in ("symptom", "same_fault") else incident.id
        )


def _shelves_of(incident: Incident) -> Iterator[Hashable]:
    own = incident.own or incident
    if incident.link == "gathering":
        yield "gathering"
    elif incident.caused_by:
        yield "member", incident.caused_by
    if own.severity is incident.severity is Severity.INFO:
        return
    if incident.link in (None, "gathering") and not incident.muted and (key := links.trouble_key(incident)):
        yield "alike", key
    # An alert whose own trouble is over explains nothing more.
    if not is_lingering(incident):
        yield from ((incident.kind, ("node", node)) for node in own.nodes)
        for place in (("run", incident.run), ("job", incident.job)):
            if place[1]:
                yield incident.kind, place
