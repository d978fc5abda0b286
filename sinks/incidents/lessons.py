"""Lessons: what was learned from "not a problem", and which incidents that keeps quiet.

They are applied as incidents are stored, so every reader agrees and the pipeline knows nothing of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, insert, select, update

from schemas.incidents import Handling, Incident, PricedIncident, QuietEnd
from schemas.store import StoreUnavailableError
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.incidents.extent import Extent, extent_of, why_never_quiet

LASTS = timedelta(days=30)
# What two incidents must share to be the same trouble on the same workload. A run is not among them.
# The user is, since many people's Slurm jobs are called `bash`.
_SAME = ("cluster", "kind", "namespace", "workload", "team", "user")

_row = tables.lessons.c


class Lesson(Struct, frozen=True):
    id: int
    # The incident as it was when it was marked.
    incident: Incident
    extent: Extent
    # The only pool in which it holds, if it came from someone who may not act on all.
    pool: str | None
    created_by: str
    created_at: datetime
    note: str
    ends_at: datetime
    ended_by: str | None

    @property
    def until(self) -> str:
        return f"{self.ends_at:%Y-%m-%d %H:%M} UTC"

    @property
    def reason(self) -> str:
        return (
            f"{self.created_by} called the same trouble not a problem (lesson {self.id}, until {self.until})"
        )

    def holds_in(self, pool: str) -> bool:
        return self.pool in (None, pool)


def read_lessons(connection: Connection, *conditions: ColumnElement[bool]) -> list[Lesson]:
    rows = connection.execute(select(tables.lessons).where(*conditions).order_by(_row.id))
    return [msgspec.convert(row, Lesson, from_attributes=True) for row in rows]


def find_lessons(database: Database, ended_too: bool = False) -> list[Lesson]:
    with database.transaction(write=False) as connection:
        return read_lessons(connection, *[_row.ends_at > wall_clock()] * (not ended_too))


def why_quieted(database: Database, incident_id: str) -> str | None:
    """None also while the database is away."""
    incident = tables.incidents.c
    its_lesson = select(incident.quieted_by).where(incident.id == incident_id)
    with suppress(StoreUnavailableError), database.transaction(write=False) as connection:
        return next((each.reason for each in read_lessons(connection, _row.id.in_(its_lesson))), None)
    return None


def _same(incident: Incident) -> tuple[str | None, ...]:
    return tuple(getattr(incident, name) for name in _SAME)


class Lessons:
    """The lessons in force for some incidents' workloads. The caller holds their clusters' rows."""

    def __init__(self, connection: Connection, incidents: Iterable[Incident]) -> None:
        """`incidents` are newer than their stored rows, the last of each id being the newest."""
        self._connection, self._now = connection, wall_clock()
        given = list(incidents)
        self._newest = {each.id: each for each in given}
        self._by_trouble: dict[tuple[str | None, ...], list[Lesson]] = defaultdict(list)
        for workloads in in_chunks({each.workload for each in given if each.workload}):
            for lesson in read_lessons(connection, _row.workload.in_(workloads), _row.ends_at > self._now):
                self._by_trouble[_same(lesson.incident)].append(lesson)

    def about(self, incident: Incident) -> Sequence[Lesson]:
        return self._by_trouble.get(_same(incident), ())

    def covering(self, incident: Incident) -> Lesson | None:
        lessons = [each for each in self.about(incident) if each.holds_in(incident.pool)]
        if not lessons or why_never_quiet(incident):
            return None
        extent = self._extent(incident)
        return next((each for each in reversed(lessons) if not extent.excess_over(each.extent)), None)

    def taught_by(self, incident: Incident) -> Lesson | None:
        own = (each for each in reversed(self.about(incident)) if each.incident.id == incident.id)
        return next(own, None)

    def _extent(self, incident: Incident) -> Extent:
        ids = {each.incident_id for each in incident.faults if each.link not in (None, "symptom")}
        alike = [self._newest[id] for id in ids & self._newest.keys()]
        for chunk in in_chunks(ids - self._newest.keys()):
            states = select(tables.incidents.c.state).where(tables.incidents.c.id.in_(chunk))
            alike += msgspec.convert(self._connection.scalars(states).all(), list[Incident])
        return extent_of(incident, [each for each in alike if not each.resolved_at])

    def quieted(self, found: PricedIncident) -> PricedIncident:
        if not (found.is_alert and not found.resolved_at and (lesson := self.covering(found))):
            return found
        return replace(found, muted=lesson.reason, quieted_by=lesson.id)

    def quiet_end(self, lesson_id: int, found: Incident) -> QuietEnd:
        """Why that lesson no longer keeps the incident quiet."""
        lesson, name = (
            next(iter(read_lessons(self._connection, _row.id == lesson_id)), None),
            f"lesson {lesson_id}",
        )
        if lesson is None or lesson.ends_at <= self._now:
            ended_by = lesson and lesson.ended_by
            return QuietEnd(self._now, f"{ended_by} undid {name}" if ended_by else f"{name} ran out")
        why = why_never_quiet(found) or self._extent(found).excess_over(lesson.extent)
        return QuietEnd(found.updated_at, why or f"it is no longer the trouble of {name}")

    def learn(self, seen: Incident, now: Incident, mark: Handling, only_its_pool: bool) -> Lesson:
        """`seen` is the incident as the person saw it, and `now` as it stands."""
        values = {
            **{name: getattr(seen, name) for name in ("cluster", "kind", "namespace", "workload", "team")},
            "user_name": seen.user,
            "incident_id": seen.id,
            "incident": msgspec.to_builtins(replace(seen, evidence=())),
            "extent": msgspec.to_builtins(self._extent(seen).as_long_as(now)),
            "pool": seen.pool if only_its_pool else None,
            "created_by": mark.by,
            "created_at": mark.at,
            "note": mark.note,
            "ends_at": mark.at + LASTS,
        }
        id = self._connection.scalar(insert(tables.lessons).values(values).returning(_row.id))
        return read_lessons(self._connection, _row.id == id)[0]

    def follow_marked(self, found: Incident) -> None:
        """A pause that was marked in its first minutes is no problem for as long as that one goes on."""
        lesson = self.taught_by(found)
        if lesson is None or found.occurrences != lesson.incident.occurrences:
            return
        if (extent := lesson.extent.as_long_as(found)) != lesson.extent:
            own = update(tables.lessons).where(_row.id == lesson.id)
            self._connection.execute(own.values(extent=msgspec.to_builtins(extent)))
            known = self._by_trouble[_same(found)]
            known[known.index(lesson)] = replace(lesson, extent=extent)
