"""Silences as one caller may see them. A project learns of those that cover it, without others' names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from msgspec.structs import asdict, replace

from schemas.incidents import Incident
from schemas.matching import WORK_FIELDS, as_tuple, is_among
from sinks.alerts.silenced import ListedSilence, with_incidents
from sinks.alerts.silences import Silence, find_silences
from sinks.incidents.faults import as_incident
from sinks.incidents.matching import Matcher, names_of
from sinks.incidents.search import Sought, find_incident, search_incidents
from warpvane.web.views.fleet import FleetView

# The conditions whose values may be another project's names.
_WORK_FIELDS = (*WORK_FIELDS, "id")
_NAME_FIELDS = ("cluster", "pool", "node", *_WORK_FIELDS)


class ShownSilence(ListedSilence, frozen=True):
    may_end: bool


class SilenceView:
    def __init__(self, view: FleetView, may_operate: Callable[[str], bool]) -> None:
        self._view, self._may_operate = view, may_operate

    def project_of(self, silence: Silence) -> str:
        """Only a silence of one incident is a project's own."""
        view, ids = self._view, as_tuple(silence.matcher.id)
        is_single = len(ids) == len(silence.matcher.conditions().keys() - {"severity"}) == 1
        incident = find_incident(view.database, ids[0]) if is_single else None
        return (
            view.project_of(incident.cluster, incident.pool)
            if incident and view.shows_incident(incident)
            else ""
        )

    def is_own(self, silence: Silence) -> bool:
        return self._view.scope is None or bool(self.project_of(silence))

    def may_end(self, silence: Silence) -> bool:
        return self._may_operate("") or self._may_operate(self.project_of(silence))

    def unended(self) -> Iterator[ShownSilence]:
        view = self._view
        if not (silences := find_silences(view.database)):
            return
        found = search_incidents(view.database, Sought("open", pools=view.pool_names()))
        found = [view.redacted(each) for each in found if view.shows_incident(each)]
        still_open = {each.id: each for each in found}
        for silence, listed in zip(silences, with_incidents(silences, found), strict=True):
            covered = [still_open[each.id] for each in listed.incidents]
            if covered or self.is_own(silence) or self._own_nodes_in(silence.matcher):
                seen = asdict(self.as_seen(silence, covered))
                yield ShownSilence(**seen, incidents=listed.incidents, may_end=self.may_end(silence))

    def as_seen(self, silence: Silence, covered: Sequence[Incident]) -> Silence:
        """A silence that isn't the caller's keeps only the caller's names, and loses its free-text reason."""
        if self.is_own(silence):
            return silence
        matcher, names = silence.matcher, defaultdict[str, set[str | None]](set)
        for place in self._own_nodes_in(matcher):
            for field, name in place.items():
                names[field].add(name)
        for incident in covered:
            for part in (incident, *(as_incident(each, incident) for each in incident.faults)):
                for field in _NAME_FIELDS:
                    names[field].update(names_of(part, field))
        narrowed = {
            field: tuple(sorted(name for name in names[field] if name and is_among(name, patterns)))
            for field, patterns in matcher.conditions().items()
            if field in _NAME_FIELDS
        }
        if not matcher.id:
            return replace(silence, matcher=replace(matcher, **narrowed), reason="")
        # It may be of another project's alert, by one of that project's people.
        narrowed["id"] = tuple(each.id for each in covered)
        nameless = {"reason": "", "created_by": "", "ended_by": silence.ended_by and ""}
        return replace(silence, matcher=replace(matcher, **narrowed), **nameless)

    def _own_nodes_in(self, matcher: Matcher) -> list[dict[str, str]]:
        """The caller's nodes that match, with pool and cluster. A silence of some work matches none."""
        given = matcher.conditions()
        if given.keys() & _WORK_FIELDS:
            return []
        return [each for each in self._nodes if all(is_among(each[o], given[o]) for o in given.keys() & each)]

    @cached_property
    def _nodes(self) -> list[dict[str, str]]:
        return [
            {"cluster": each.node.cluster, "pool": pool.card.name, "node": each.node.name}
            for pool in self._view.pools
            for each in pool.nodes
        ]
