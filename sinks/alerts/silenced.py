"""Which silences cover which incidents, for the lists and pages that people read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import asdict

from schemas.incidents import Incident, PricedIncident, Severity
from schemas.text import listed
from sinks.alerts.silences import Silence, Silences, find_silences
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.incidents.timeline import History


class ListedIncident(PricedIncident, frozen=True, kw_only=True):
    # Set while silences hide the whole of an open incident.
    silenced_until: datetime | None = None
    # Silences match only some of its faults, so it is sent all the same.
    partly_silenced: bool = False


class Covered(Struct, frozen=True):
    """An open incident that a silence matches."""

    id: str
    kind: str
    severity: Severity
    place: str
    # It has other faults, which this silence doesn't match.
    partly: bool


class ListedSilence(Silence, frozen=True):
    incidents: list[Covered]


def mark_silenced(database: Database, incidents: Iterable[PricedIncident]) -> list[ListedIncident]:
    silences = in_force(find_silences(database))
    return [marked(each, silences) for each in incidents]


def in_force(silences: Iterable[Silence]) -> Silences:
    now = wall_clock()
    return Silences([each for each in silences if each.overlaps(now, now)])


def marked(incident: PricedIncident, silences: Silences) -> ListedIncident:
    by_part = [] if incident.resolved_at else silences.by_part(incident)
    is_hidden = bool(by_part) and all(by_part)
    until = min(max(each.ends_at for each in own) for own in by_part) if is_hidden else None
    return ListedIncident(
        **asdict(incident), silenced_until=until, partly_silenced=any(by_part) and not is_hidden
    )


def with_incidents(silences: Sequence[Silence], still_open: Iterable[Incident]) -> list[ListedSilence]:
    """One that is yet to begin lists what it would cover, and one that has ended lists nothing."""
    now = wall_clock()
    unended = Silences([each for each in silences if each.ends_at > now])
    covered: dict[int, list[Covered]] = defaultdict(list)
    for incident in sorted(still_open, key=lambda each: (-each.severity.rank, each.caused_by is not None)):
        by_part = [{each.id for each in own} for own in unended.by_part(incident)]
        place = listed(incident.nodes, 3) or incident.job or incident.cluster
        for id in set().union(*by_part):
            partly = not all(id in ids for ids in by_part)
            covered[id].append(Covered(incident.id, incident.kind, incident.severity, place, partly))
    return [ListedSilence(**asdict(each), incidents=covered[each.id]) for each in silences]


def silences_in(history: History, silences: Iterable[Silence]) -> list[Silence]:
    """Those that covered the incident at some time, or are planned and will if it stays open."""
    incident = history.incident
    # Its faults come and go, so a silence may have matched only an earlier revision.
    states = [*(each.incident for each in history.revisions if not each.incident.resolved_at), incident]
    starts = [incident.opened_at, *(each.updated_at for each in states[1:])]
    ends = [*starts[1:], incident.resolved_at]
    left = {each.id: each for each in silences if each.ends_at > max(each.starts_at, incident.opened_at)}
    found: list[Silence] = []
    for state, since, until in zip(states, starts, ends, strict=True):
        if then := [each for each in left.values() if each.overlaps(since, until or each.starts_at)]:
            matched = {each.id for own in Silences(then).by_part(state) for each in own}
            found += (left.pop(id) for id in matched)
    return sorted(found, key=lambda each: each.id)
