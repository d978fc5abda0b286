"""Reads a log of actions' steps. Rows are only added, and an action's newest row is its state."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, Protocol, TypeVar

import msgspec
from sqlalchemy import ColumnElement, Connection, Table, func, or_, select

from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.database.queries import Scope

EntryT = TypeVar("EntryT")


class Logged(Protocol):
    @property
    def id(self) -> str: ...


@dataclass(frozen=True)
class StepLog(Generic[EntryT]):
    table: Table
    entry_type: type[EntryT]
    # What an error calls the process that writes it.
    writer: str
    last_steps: tuple[str, ...]
    # How long an action that has ended bears on later ones, and the last step after which it always does.
    remembered: timedelta
    never_forgotten: str

    def states(self, connection: Connection, cluster: str, *conditions: ColumnElement[bool]) -> list[EntryT]:
        """The newest entry of each action that goes on or is remembered, oldest first."""
        row = self.table.c
        newest = select(func.max(row.id)).where(row.cluster == cluster, *conditions).group_by(row.action_id)
        matters = or_(
            row.step.not_in(self.last_steps),
            row.step == self.never_forgotten,
            row.at > wall_clock() - self.remembered,
        )
        return self._read(connection, row.id.in_(newest), matters)

    def find(self, database: Database, scope: Scope, limit: int) -> list[EntryT]:
        """The newest `limit`, oldest first."""
        row = self.table.c
        conditions = [row.cluster == scope.cluster] if scope.cluster else []
        conditions += [row.at >= scope.since] if scope.since else []
        conditions += [row.at < scope.until] if scope.until else []
        with database.transaction(write=False) as connection:
            return self._read(connection, *conditions, limit=limit)

    def _read(
        self, connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None
    ) -> list[EntryT]:
        query = select(self.table).where(*conditions).order_by(self.table.c.id.desc()).limit(limit)
        rows = connection.execute(query)
        return [msgspec.convert(row, self.entry_type, from_attributes=True) for row in rows][::-1]
