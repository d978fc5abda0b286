"""Silences: periods in which the incidents that match send no new notifications."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, insert, select, update

from schemas.errors import UserError
from schemas.incidents import Incident
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.faults import as_incident, is_on_hardware, open_faults, own_faults
from sinks.incidents.matching import Matcher, names_of

MAX_SILENCES = 1_000
LONGEST = timedelta(days=366)
_DEFAULT_LENGTH = timedelta(hours=2)


class Silence(Struct, frozen=True):
    id: int
    matcher: Matcher
    starts_at: datetime
    ends_at: datetime
    reason: str
    created_by: str
    created_at: datetime
    ended_by: str | None

    def covers(self, part: "_Part") -> bool:
        if part.is_on_hardware and not self.matcher.means_hardware(part.alone):
            return False
        if not self.matcher.id:
            return self.matcher.matches(part.alone)
        # Whoever names an incident means the faults that it has, and can't know of later ones.
        if part.raised_at and part.raised_at > self.created_at:
            return False
        return self.matcher.matches(part.alone) or self.matcher.matches(replace(part.alone, id=part.alert_id))

    def overlaps(self, since: datetime, until: datetime) -> bool:
        return self.starts_at <= until and self.ends_at > since


class _Part(NamedTuple):
    """Something that a silence must match if its alert is to be hidden."""

    alone: Incident
    alert_id: str
    raised_at: datetime | None
    is_on_hardware: bool


def _parts(incident: Incident) -> Iterator[_Part]:
    faults, own = open_faults(incident), own_faults(incident)
    is_over = bool(own) and all(each.resolved_at for each in own)
    # A silence of an alert covers the incidents that were grouped under it by then.
    alert_id, joined_at = (
        (incident.caused_by, incident.opened_at) if incident.caused_by else (incident.id, None)
    )
    if not faults:
        yield _Part(incident, alert_id, joined_at, is_on_hardware(incident))
    elif not is_over and all(each.link for each in faults):
        # As published it also has its members' nodes and severity, and they are matched by themselves.
        found = incident.own or incident
        alone = replace(incident, nodes=found.nodes, severity=incident.set_severity or found.severity)
        yield _Part(alone, alert_id, joined_at, is_on_hardware(incident))
    for each in faults:
        yield _Part(as_incident(each, incident), alert_id, each.raised_at, is_on_hardware(each))


def _read(connection: Connection, *conditions: ColumnElement[bool]) -> list[Silence]:
    rows = connection.execute(select(tables.silences).where(*conditions).order_by(tables.silences.c.id))
    return [msgspec.convert(row, Silence, from_attributes=True) for row in rows]


def _unended(connection: Connection, moment: datetime) -> list[Silence]:
    """Those that hadn't ended by then."""
    silence = tables.silences.c
    return _read(connection, silence.ends_at > moment, silence.ends_at > silence.starts_at)


class Silences:
    """Silences, indexed so that an incident is tried against few of them."""

    def __init__(self, silences: Sequence[Silence]) -> None:
        self.all = silences
        self._patterned: list[Silence] = []
        self._by_name: dict[tuple[str, str | None], list[Silence]] = defaultdict(list)
        for silence in self.all:
            plain = [
                (field, names)
                for field, names in silence.matcher.conditions().items()
                if not any(re.search(r"[*?\[]", name) for name in names)
            ]
            # The later fields are the more telling.
            for field, names in plain[-1:]:
                for name in names:
                    self._by_name[field, name].append(silence)
            self._patterned += [] if plain else [silence]

    @classmethod
    def unended(cls, connection: Connection, moment: datetime) -> "Silences":
        return cls(_unended(connection, moment))

    def by_part(self, incident: Incident) -> list[list[Silence]]:
        """For each part of the incident, the silences that match. It is hidden only if every part has one."""
        parts = _parts(incident) if self.all else ()
        return [[each for each in self._candidates(part) if each.covers(part)] for part in parts]

    def cover(self, incident: Incident, since: datetime, until: datetime) -> bool:
        return bool(self.all) and all(
            any(each.overlaps(since, until) and each.covers(part) for each in self._candidates(part))
            for part in _parts(incident)
        )

    def _candidates(self, part: _Part) -> Iterator[Silence]:
        named = (
            self._by_name.get((field, name), ())
            for field in Matcher.__struct_fields__
            for name in names_of(part.alone, field)[:2]
        )
        return chain(self._patterned, self._by_name.get(("id", part.alert_id), ()), *named)


def find_silences(database: Database, ended_too: bool = False) -> list[Silence]:
    with database.transaction(write=False) as connection:
        return _read(connection) if ended_too else _unended(connection, wall_clock())


def silence_period(
    starts_at: datetime | None, length: timedelta | None, ends_at: datetime | None
) -> tuple[datetime, datetime]:
    """A start that is missing or has passed is now."""
    now = wall_clock()
    starts_at = max(starts_at or now, now)
    if starts_at - now > LONGEST:
        raise UserError(f"a silence must start within {LONGEST.days} days")
    if ends_at and length is not None:
        raise UserError("give a silence a length or an end, but not both")
    lasts = ends_at - starts_at if ends_at else _DEFAULT_LENGTH if length is None else length
    if not timedelta() < lasts <= LONGEST:
        raise UserError(f"a silence must end after it starts, and within {LONGEST.days} days")
    return starts_at, starts_at + lasts


def add_silence(
    database: Database, matcher: Matcher, starts_at: datetime, ends_at: datetime, reason: str, by: str
) -> Silence:
    with database.transaction() as connection:
        return insert_silence(connection, matcher, starts_at, ends_at, reason, by)


def insert_silence(
    connection: Connection, matcher: Matcher, starts_at: datetime, ends_at: datetime, reason: str, by: str
) -> Silence:
    row = {"matcher": msgspec.to_builtins(matcher), "starts_at": starts_at, "ends_at": ends_at}
    if len(_unended(connection, now := wall_clock())) >= MAX_SILENCES:
        raise UserError(f"there are {MAX_SILENCES:,} silences already, which is the limit; end some")
    statement = insert(tables.silences).values(**row, reason=reason, created_by=by, created_at=now)
    id = connection.scalar(statement.returning(tables.silences.c.id))
    return _read(connection, tables.silences.c.id == id)[0]


def end_silence(database: Database, id: int, by: str) -> Silence:
    own, now = tables.silences.c.id == id, wall_clock()
    with database.transaction() as connection:
        if not (found := _read(connection, own)):
            raise UserError(f"there is no silence {id}; `warpvane silence list` shows them")
        if found[0].ends_at > now:
            connection.execute(update(tables.silences).where(own).values(ends_at=now, ended_by=by))
        return _read(connection, own)[0]
