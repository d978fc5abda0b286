"""Periods in which people hear nothing new of the incidents that match."""

from datetime import datetime

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, insert, select, update

from schemas.errors import UserError
from schemas.incidents import Incident
from sinks import tables
from sinks.clock import wall_clock
from sinks.database import Database
from sinks.matching import Matcher

MAX_SILENCES = 1_000


class Silence(Struct, frozen=True):
    id: int
    matcher: Matcher
    starts_at: datetime
    ends_at: datetime
    reason: str
    created_by: str
    created_at: datetime
    ended_by: str | None

    def covers(self, incident: Incident, since: datetime, until: datetime) -> bool:
        return self.starts_at <= until and self.ends_at > since and self.matcher.matches(incident)


def _read(connection: Connection, *conditions: ColumnElement[bool]) -> list[Silence]:
    rows = connection.execute(select(tables.silences).where(*conditions).order_by(tables.silences.c.id))
    return [msgspec.convert(row, Silence, from_attributes=True) for row in rows]


def silences_after(connection: Connection, moment: datetime) -> list[Silence]:
    """Those that hadn't ended by then."""
    silence = tables.silences.c
    return _read(connection, silence.ends_at > moment, silence.ends_at > silence.starts_at)


def find_silences(database: Database, ended_too: bool = False) -> list[Silence]:
    with database.transaction(write=False) as connection:
        return _read(connection) if ended_too else silences_after(connection, wall_clock())


def add_silence(
    database: Database, matcher: Matcher, starts_at: datetime, ends_at: datetime, reason: str, by: str
) -> Silence:
    row = {"matcher": msgspec.to_builtins(matcher), "starts_at": starts_at, "ends_at": ends_at}
    with database.transaction() as connection:
        if len(silences_after(connection, now := wall_clock())) >= MAX_SILENCES:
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
