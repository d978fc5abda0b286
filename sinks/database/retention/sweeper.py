"""Carries the retention rules out in batches, each a short transaction that waits for no worker."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, any_, delete, func, literal_column, select, update

from sinks.clock import wall_clock
from sinks.database.connection import ROUTING_LOCK, Database
from sinks.database.retention.rules import Rules, Sweep
from sinks.database.retention.settings import RetentionSettings

BATCH_ROWS = 2_000
# An incident takes its revisions with it, and alerts wait meanwhile.
BATCH_INCIDENTS = 200
# SQLite has one writer, and the others look only now and then whether it is their turn.
_PAUSE_S, _SQLITE_PAUSE_S = 0.01, 0.1


@dataclass
class Pruned:
    """Rows, by table."""

    deleted: Counter[str] = field(default_factory=Counter)
    closed: Counter[str] = field(default_factory=Counter)


def prune_tables(
    database: Database,
    settings: RetentionSettings,
    with_topics: Collection[str] | None,
    dry_run: bool = False,
    stop: Event | None = None,
) -> Pruned:
    """Any number of processes may do this at once. What `stop` cuts short, the next run takes up."""
    pruned, stop = Pruned(), stop or Event()
    with database.transaction(write=False) as connection:
        sweeps = Rules(settings, wall_clock(), with_topics).sweeps(connection)
    for sweep in sweeps:
        counts = pruned.closed if sweep.values else pruned.deleted
        if dry_run:
            counts += _count(database, sweep)
            continue
        while not stop.is_set():
            done, more = (
                _batch_with_dependents(database, sweep) if sweep.dependents else _batch(database, sweep)
            )
            counts += done
            if not more:
                break
            stop.wait(_SQLITE_PAUSE_S if database.is_sqlite else _PAUSE_S)
    return pruned


def _count(database: Database, sweep: Sweep) -> Counter[str]:
    counts = {sweep.table: select(func.count()).select_from(sweep.table).where(*sweep.conditions)}
    for column in sweep.dependents:
        ids = select(sweep.table.c.id).where(*sweep.conditions)
        counts[column.table] = select(func.count()).select_from(column.table).where(column.in_(ids))
    with database.transaction(write=False) as connection:
        return Counter({table.name: connection.scalar(query) or 0 for table, query in counts.items()})


def _matching(sweep: Sweep, column: ColumnElement[Any], most: int) -> Select[Any]:
    query = select(column).select_from(sweep.table).where(*sweep.conditions, *sweep.after)
    return query.order_by(sweep.order).limit(most).correlate(None)


def _skipping_locked(sweep: Sweep, query: Select[Any]) -> Select[Any]:
    """A row that someone is writing is in use, or another pruner's. SQLite ignores this."""
    return query.with_for_update(skip_locked=True, of=sweep.table)


def _batch(database: Database, sweep: Sweep) -> tuple[Counter[str], bool]:
    """Returns what was done, and whether there may be more."""
    # Neither database has DELETE with LIMIT, but each has a row's address.
    address: ColumnElement[Any] = literal_column("rowid" if database.is_sqlite else "ctid")
    rows = _skipping_locked(sweep, _matching(sweep, address, BATCH_ROWS))
    chosen = address.in_(rows) if database.is_sqlite else address == any_(func.array(rows.scalar_subquery()))
    statement = update(sweep.table).values(sweep.values) if sweep.values else delete(sweep.table)
    with database.transaction(ROUTING_LOCK if sweep.locks_routing else None) as connection:
        if sweep.on_deleted:
            rows_gone = connection.execute(delete(sweep.table).where(chosen).returning(sweep.table)).all()
            sweep.on_deleted(connection, rows_gone)
            count = len(rows_gone)
        else:
            count = connection.execute(statement.where(chosen)).rowcount
    return Counter({sweep.table.name: count}), count == BATCH_ROWS


def _batch_with_dependents(database: Database, sweep: Sweep) -> tuple[Counter[str], bool]:
    key = sweep.table.c.id
    # The search may be long, so it is made without the lock, and its finds are checked again with it.
    with database.transaction(write=False) as connection:
        found = connection.scalars(_matching(sweep, key, BATCH_INCIDENTS)).all()
    if not found:
        return Counter(), False
    with database.transaction(ROUTING_LOCK if sweep.locks_routing else None) as connection:
        checked = select(key).where(key.in_(found), *sweep.conditions)
        ids = connection.scalars(_skipping_locked(sweep, checked)).all()
        done = Counter(
            {column.table.name: _delete(connection, column, ids) for column in (*sweep.dependents, key)}
        )
    # With none of them left, another pruner is ahead of us, and will see to the rest.
    return done, bool(ids) and len(found) == BATCH_INCIDENTS


def _delete(connection: Connection, column: Any, ids: Collection[str]) -> int:
    return connection.execute(delete(column.table).where(column.in_(ids))).rowcount
