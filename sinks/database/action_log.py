"""The audit log of actions from the dashboard, Slack and PagerDuty. Hourly caps are counted from it too."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from msgspec import Struct
from sqlalchemy import Connection, func, insert, select, update

from schemas.text import printable
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import ACTIONS_LOCK, Database

# What is still `started` was cut short by a crash. It may have been done, as may what is `unknown`.
Outcome = Literal["started", "done", "refused", "failed", "unknown"]
# Without this cap, anyone who can log in could fill the table.
REFUSALS_PER_HOUR = 200
_MAX_CHARS = 2_000

_row = tables.action_log.c


class Attempt(NamedTuple):
    person: str
    cluster: str
    pool: str
    project: str
    action: str
    target: str
    uid: str


class AuditEntry(Struct, frozen=True):
    at: datetime
    by: str
    cluster: str
    pool: str
    action: str
    # The work, or the incident's id for a button in Slack or an acknowledgement in PagerDuty.
    target: str
    # `done`: it was accepted. `refused`: Warpvane or Kubernetes said no. `failed`: the cluster couldn't be
    # reached, and nothing changed. `unknown`: a change got no clear answer, or only part of a gang was
    # evicted. `started`: it is under way, or the server stopped before it could record the outcome.
    outcome: Outcome
    detail: str


class Cap(NamedTuple):
    actions: Collection[str]
    per_hour: int


class CapError(Exception):
    """A person has asked for too much within the hour."""


def begin(database: Database, attempt: Attempt, cap: Cap, detail: str, is_refused: bool = False) -> int:
    """Returns the row's id. One lock covers the count and the row, so the cap holds across servers."""
    now, texts = wall_clock(), {key: _storable(text) for key, text in attempt._asdict().items()}
    with database.transaction(ACTIONS_LOCK) as connection:
        counts = select(
            func.count().filter(_row.outcome == "refused"),
            func.count().filter(_row.outcome != "refused", _row.action.in_(cap.actions)),
        )
        lately = _row.person == texts["person"], _row.at > now - timedelta(hours=1)
        refused, used = connection.execute(counts.where(*lately)).one()
        if refused >= REFUSALS_PER_HOUR:
            raise CapError(f"You have been refused {refused} times within the hour, so try again later.")
        if is_over := not is_refused and used >= cap.per_hour:
            detail = f"You may do no more than {cap.per_hour:,} such actions in an hour."
        outcome = "refused" if is_refused or is_over else "started"
        row = insert(tables.action_log).values(**texts, at=now, outcome=outcome, detail=_storable(detail))
        id: int = connection.execute(row.returning(_row.id)).scalar_one()
    if is_over:
        raise CapError(detail)
    return id


def finish(database: Database, id: int, outcome: Outcome, detail: str) -> None:
    with database.transaction() as connection:
        change = update(tables.action_log).where(_row.id == id)
        connection.execute(change.values(outcome=outcome, detail=_storable(detail)))


def add_entry(connection: Connection, attempt: Attempt, outcome: Outcome, detail: str) -> None:
    """For an action that is done in the caller's transaction, and so needs no `begin`."""
    texts = {key: _storable(text) for key, text in (attempt._asdict() | {"detail": detail}).items()}
    connection.execute(insert(tables.action_log).values(**texts, at=wall_clock(), outcome=outcome))


def has_entry(connection: Connection, target: str, uid: str) -> bool:
    return connection.scalar(select(_row.id).where(_row.target == target, _row.uid == uid)) is not None


def last_from(connection: Connection, target: str, uid_prefix: str) -> int | None:
    """The id of the newest such entry, whatever its outcome."""
    own = _row.target == target, _row.uid.startswith(uid_prefix)
    id: int | None = connection.scalar(select(func.max(_row.id)).where(*own))
    return id


def last_done(connection: Connection, target: str, actions: Collection[str]) -> str:
    """The detail of the newest such entry, or an empty text."""
    done = select(_row.detail).where(_row.target == target, _row.action.in_(actions), _row.outcome == "done")
    return connection.scalar(done.order_by(_row.id.desc()).limit(1)) or ""


def find_entries(
    database: Database, where: Mapping[str, Collection[str] | None], offset: int, limit: int
) -> tuple[list[AuditEntry], int]:
    """Newest first, and how many there are. `where` has the values that each column may have, or None."""
    conditions = [_row[name].in_(values) for name, values in where.items() if values is not None]
    columns = (
        _row.person.label("by") if name == "by" else _row[name] for name in AuditEntry.__struct_fields__
    )
    page = select(*columns).where(*conditions).order_by(_row.id.desc()).offset(offset).limit(limit)
    with database.transaction(write=False) as connection:
        total = connection.scalar(select(func.count(_row.id)).where(*conditions)) or 0
        return [AuditEntry(*row) for row in connection.execute(page)], total


def _storable(text: str) -> str:
    return printable(text[:_MAX_CHARS])
