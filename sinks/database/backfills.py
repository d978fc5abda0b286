"""Stores a new cluster's past, one stretch after another, while the cluster's owner stores its present.

The past ends at the owner's first sample. Ledger rows, metric history and ended incidents are written with
each stretch. What must be joined to the owner's rows waits in `Carried` until the last one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, and_, delete, func, select, update

from schemas.clock import DAY_MS, to_datetime, to_ms
from schemas.cluster import FleetObject
from schemas.incidents import Incident
from schemas.ledger import PoolChange
from schemas.store import Baseline, FencedError, NodeGpus, Output
from sinks.database import tables
from sinks.database.account_fences import lock_accounts
from sinks.database.connection import Database
from sinks.database.fleet_objects import read_objects
from sinks.goodput.writing import write_run_times
from sinks.history.earlier_baselines import write_earlier_baselines
from sinks.history.gpu_placements import write_earlier_placements
from sinks.history.metric_writer import write_earlier_steps
from sinks.incidents.rows import read_stored, write_incidents, write_past_incidents
from sinks.ledger.joining import first_booked_ms, join_ledgers
from sinks.ledger.prices import Prices
from sinks.ledger.rows import write_ledger
from sinks.runs.writing import write_past_attempts

_row = tables.backfills.c

# From the owner's incidents and its cluster's objects, the incidents that the owner is to take over.
Announce = Callable[[Sequence[Incident], Sequence[FleetObject]], Output]


class Backfill(NamedTuple):
    """The time after `since_ms` and up to `until_ms`, which is stored up to `reached_ms`."""

    cluster: str
    since_ms: int
    until_ms: int
    reached_ms: int


class Carried(Struct):
    """All that a restart needs to go on from the end of a stretch."""

    snapshot: bytes = b""
    baselines: list[Baseline] = []
    cursors: dict[str, int] = {}
    open_incidents: dict[str, Incident] = {}
    pool_changes: list[PoolChange] = []
    inventories: list[NodeGpus] = []

    def take_in(self, output: Output) -> None:
        self.cursors = {node: ms for node, ms in (self.cursors | output.cursors).items() if ms is not None}
        known = self.open_incidents | output.incidents
        self.open_incidents = {id: each for id, each in known.items() if not each.resolved_at}
        self.pool_changes += output.pool_changes
        self.inventories += output.inventories


def ask_for_backfill(database: Database, connection: Connection, cluster: str, days: int) -> None:
    """Call it in the transaction that adds the cluster, the only time at which it is known to be new."""
    database.upsert(connection, tables.backfills, [{"cluster": cluster, "days": days}])


def due_backfills(database: Database) -> list[Backfill]:
    """A cluster is not among them until its owner has booked something, which fixes where its past ends."""
    query = select(_row.cluster, _row.days, _row.until_ms, _row.reached_ms).order_by(_row.cluster)
    due = []
    with database.transaction(write=False) as connection:
        for cluster, days, until_ms, reached_ms in connection.execute(query).all():
            if until_ms := until_ms or min(first_booked_ms(connection, cluster).values(), default=None):
                # The period's first sample books nothing, so the one at its very start is needed too.
                since_ms = until_ms - days * DAY_MS - 1
                due.append(Backfill(cluster, since_ms, until_ms, reached_ms or since_ms))
    return due


class BackfillStore:
    """After any error it must be thrown away, since the fate of its last write is unknown."""

    def __init__(self, database: Database, prices: Prices, backfill: Backfill) -> None:
        self._database, self._prices = database, prices
        self.backfill = backfill

    def carried(self) -> Carried:
        with self._database.transaction(write=False) as connection:
            state = connection.scalar(select(_row.state).where(self._is_unmoved()))
        return msgspec.msgpack.decode(state, type=Carried) if state else Carried()

    def store_stretch(self, reached_ms: int, output: Output, carried: Carried) -> None:
        progress = {"until_ms": self.backfill.until_ms, "reached_ms": reached_ms}
        fence = update(tables.backfills).where(self._is_unmoved())
        fence = fence.values(**progress, state=msgspec.msgpack.encode(carried))
        with self._database.transaction() as connection:
            self._lock_cluster(connection)
            self._check(connection.execute(fence).rowcount)
            self._write(connection, output)
        self.backfill = self.backfill._replace(reached_ms=reached_ms)

    def finish(self, output: Output, carried: Carried, announce: Announce) -> None:
        """Joins the past to the present, and makes the owner load the cluster again."""
        database, (cluster, _, until_ms, _) = self._database, self.backfill
        with database.transaction() as connection:
            self._lock_cluster(connection, ends_epoch=True)
            self._check(connection.execute(delete(tables.backfills).where(self._is_unmoved())).rowcount)
            self._write(connection, output)
            gaps = join_ledgers(database, connection, cluster, carried.cursors, carried.pool_changes)
            write_ledger(database, connection, self._prices, cluster, gaps)
            last_ms = {each.node: carried.cursors.get(each.node, until_ms) for each in carried.inventories}
            write_earlier_placements(database, connection, cluster, carried.inventories, last_ms)
            write_earlier_baselines(database, connection, cluster, carried.baselines)
            self._hand_over(connection, announce)

    def present_ms(self) -> int:
        """How far the owner has come."""
        row = tables.clusters.c
        with self._database.transaction(write=False) as connection:
            reached_ms = connection.scalar(select(row.last_time_ms).where(row.name == self.backfill.cluster))
        return max(reached_ms or 0, self.backfill.until_ms)

    def _hand_over(self, connection: Connection, announce: Announce) -> None:
        row, (cluster, _, until_ms, _), price = tables.incidents.c, self.backfill, self._prices.apply
        found = read_stored(connection, row.cluster == cluster, row.opened_at >= to_datetime(until_ms))
        output = announce([each.unhandled for each in found], read_objects(connection, cluster))
        changes = [(each.type, price(each.incident)) for each in output.changes]
        write_incidents(
            self._database, connection, [*map(price, output.incidents.values())], changes, live=False
        )

    def _is_unmoved(self) -> ColumnElement[bool]:
        cluster, since_ms, _, reached_ms = self.backfill
        return and_(_row.cluster == cluster, func.coalesce(_row.reached_ms, since_ms) == reached_ms)

    def _check(self, fenced_rows: int) -> None:
        if not fenced_rows:
            raise FencedError(f"another process reads the past of cluster {self.backfill.cluster}")

    def _lock_cluster(self, connection: Connection, ends_epoch: bool = False) -> None:
        """Its row comes first, as in the owner's commits and people's actions, so that all take turns."""
        row = tables.clusters.c
        epoch = row.epoch + int(ends_epoch)
        values = {"epoch": epoch, "reset_epoch": epoch if ends_epoch else row.reset_epoch}
        connection.execute(update(tables.clusters).where(row.name == self.backfill.cluster).values(values))
        lock_accounts(connection, self.backfill.cluster)

    def _write(self, connection: Connection, output: Output) -> None:
        database, (cluster, _, until_ms, _) = self._database, self.backfill
        # One that opens at the very boundary is the owner's, and may have the same id there.
        ended = (each for each in output.incidents.values() if each.resolved_at)
        own = [self._prices.apply(each) for each in ended if to_ms(each.opened_at) < until_ms]
        write_past_incidents(database, connection, own)
        write_ledger(database, connection, self._prices, cluster, output.ledger)
        # A stretch is stored with its snapshot, so no loss comes twice.
        times = [*output.run_times, *(time for window in output.losses for time in window.times)]
        write_run_times(database, connection, self._prices, cluster, times)
        write_earlier_steps(connection, cluster, output.metric_steps, until_ms)
        write_past_attempts(database, connection, output.attempts, own)
