"""The `Store` protocol on SQL. Prices are applied here, as rows are written."""

from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec
from sqlalchemy import Boolean, Column, Connection, bindparam, delete, func, insert, select, update

from schemas.clock import DAY_MS, to_datetime, to_ms
from schemas.cluster import FleetObject
from schemas.events import SourceStatus
from schemas.store import (
    AccountsCommit,
    Blindness,
    Checkpoint,
    Claim,
    Commit,
    DeadLetter,
    FencedError,
    Lag,
    Output,
)
from schemas.text import digest, printable
from sinks.alerts.watchdog import write_blindness, write_source_status
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.account_fences import claim_accounts, count_commit, lock_accounts
from sinks.database.backfills import ask_for_backfill
from sinks.database.connection import Database
from sinks.database.fleet_objects import read_objects
from sinks.goodput.excusing import excuse_marked
from sinks.goodput.writing import write_goodput
from sinks.history.baselines import BaselineScope, BaselinesResetError, changed_rows, read_baselines
from sinks.history.gpu_placements import read_listed_gpus, write_placements
from sinks.history.metric_writer import write_steps
from sinks.history.usage import write_usage
from sinks.incidents.rows import recovered_since, still_followed, write_incidents
from sinks.ledger.pool_changes import write_pool_changes
from sinks.ledger.prices import Prices
from sinks.ledger.rows import write_ledger
from sinks.nodes.following import follow_handling, write_observed
from sinks.runs.reading import followed_attempts
from sinks.runs.writing import judge_again, write_attempts

DEAD_LETTERS_KEPT = 1_000

_cluster = tables.clusters.c
# These also set each column that a parameter is named after.
_UPDATE = update(tables.clusters).where(_cluster.name == bindparam("cluster"))
_UPDATE_OWNED = _UPDATE.where(_cluster.epoch == bindparam("owner"))
_PROGRESS = {
    "undecodable_messages": _cluster.undecodable_messages + bindparam("undecodable"),
    "live": func.coalesce(bindparam("is_live", type_=Boolean), _cluster.live),
}
# The fence: nobody has claimed the cluster since, and this commit hasn't landed before.
_FENCE = (
    _UPDATE_OWNED.where(_cluster.next_offset == bindparam("from_offset"))
    .values(_PROGRESS)
    .returning(_cluster.live)
)
# Nobody has claimed the cluster since, and the commit that covered some accounts' records is still there.
_STILL_OWNED = select(_cluster.name).where(
    _cluster.name == bindparam("cluster"),
    _cluster.epoch == bindparam("owner"),
    _cluster.next_offset >= bindparam("to_offset"),
)


class SqlStore:
    def __init__(self, database: Database, prices: Prices, history_days: int = 0) -> None:
        """`history_days` is how much of its past a cluster gets, if this store is the first to claim it."""
        self._database = database
        self._prices = prices
        self._history_days = history_days

    def claim(self, cluster: str) -> Claim:
        clusters, cursors = tables.clusters.c, tables.ledger_cursors.c
        stored = {"stored_at": wall_clock(), "own_settings": " ".join(self._prices.own_settings)}
        take = (
            self._database.insert(tables.clusters)
            .values(name=cluster, epoch=1, next_offset=0, undecodable_messages=0, **stored)
            .on_conflict_do_update(index_elements=["name"], set_={"epoch": clusters.epoch + 1} | stored)
            .returning(clusters.epoch, clusters.next_offset, clusters.last_time_ms, clusters.live)
        )
        with self._database.transaction() as connection:
            # From here the cluster's rows are locked, so the old owner can't commit between these reads.
            epoch, offset, last_time_ms, live = connection.execute(take).one()
            claim_accounts(self._database, connection, cluster)
            if epoch == 1 and self._history_days:
                ask_for_backfill(self._database, connection, cluster, self._history_days)
            booked = select(cursors.node, cursors.booked_until).where(cursors.cluster == cluster)
            return Claim(
                epoch,
                offset,
                last_time_ms,
                still_followed(connection, cluster),
                read_objects(connection, cluster),
                {node: to_ms(until) for node, until in connection.execute(booked)},
                self._read_checkpoint(connection, cluster, offset),
                bool(live),
                recovered_since(connection, cluster, to_datetime(last_time_ms - DAY_MS))
                if last_time_ms
                else (),
                read_listed_gpus(connection, cluster),
                followed_attempts(connection, cluster),
            )

    def owns(self, cluster: str, epoch: int) -> bool:
        clusters = tables.clusters.c
        with self._database.transaction(write=False) as connection:
            return bool(connection.scalar(select(clusters.epoch).where(clusters.name == cluster)) == epoch)

    def commit(self, commit: Commit) -> None:
        cluster, output = commit.cluster, commit.output
        progress = {
            "cluster": cluster,
            "owner": commit.epoch,
            "from_offset": commit.from_offset,
            "next_offset": commit.to_offset,
            "last_time_ms": commit.last_time_ms,
            "undecodable": len(commit.dead_letters),
            "is_live": commit.live,
            "stored_at": wall_clock(),
        }
        incidents = [self._prices.apply(incident) for incident in output.incidents.values()]
        changes = [(change.type, self._prices.apply(change.incident)) for change in output.changes]
        with self._database.transaction() as connection:
            if (fenced := connection.execute(_FENCE, progress).first()) is None:
                _refuse(connection, cluster)
            if commit.accounts_commits and lock_accounts(connection, cluster) != commit.accounts_commits:
                _refuse(connection, cluster)
            is_dated = commit.is_dated or bool(fenced.live)
            write_placements(self._database, connection, cluster, output.inventories)
            reopened = write_incidents(self._database, connection, incidents, changes, is_dated)
            write_observed(self._database, connection, cluster, output.nodes, is_dated)
            for incident in reopened:
                follow_handling(self._database, connection, incident, incident.updated_at)
                judge_again(self._database, connection, incident)
                excuse_marked(self._database, connection, incident)
            revised = {each.id: each for _, each in changes}.values()
            write_attempts(self._database, connection, output.attempts, revised)
            self._write_objects(connection, cluster, output.objects)
            _set_aside(connection, cluster, commit.dead_letters)
            self._write_accounts(connection, cluster, output, commit.checkpoint)

    def commit_accounts(self, commit: AccountsCommit) -> None:
        cluster = commit.cluster
        with self._database.transaction() as connection:
            if not count_commit(connection, cluster, commit.number):
                _refuse(connection, cluster)
            self._write_accounts(connection, cluster, commit.output, commit.checkpoint)
            # Whoever has raised the epoch without our seeing it here is waiting for our lock.
            owner = {"cluster": cluster, "owner": commit.epoch, "to_offset": commit.to_offset}
            if not connection.scalar(_STILL_OWNED, owner):
                _refuse(connection, cluster)

    def _write_accounts(
        self, connection: Connection, cluster: str, output: Output, checkpoint: Checkpoint | None
    ) -> None:
        write_ledger(self._database, connection, self._prices, cluster, output.ledger)
        write_goodput(self._database, connection, self._prices, cluster, output)
        write_pool_changes(self._database, connection, cluster, output.pool_changes)
        self._move_cursors(connection, cluster, output.cursors)
        write_usage(self._database, connection, cluster, output.usage)
        write_steps(connection, cluster, output.metric_steps)
        if checkpoint:
            self._write_checkpoint(connection, cluster, checkpoint)

    def report(self, lags: Sequence[Lag]) -> None:
        polled = {"polled_at": wall_clock()}
        if rows := [
            polled | {"cluster": o.cluster, "owner": o.epoch, "lag_records": o.records} for o in lags
        ]:
            with self._database.transaction() as connection:
                # A quiet cluster has no commit to find this out by, and would look as if nobody read it.
                if connection.execute(_UPDATE_OWNED, rows).rowcount != len(rows):
                    _raise_if_reset(connection, [each.cluster for each in lags])
                    raise FencedError("a cluster has another owner")

    def report_blindness(self, cluster: str, blindness: Blindness | None) -> None:
        write_blindness(self._database, cluster, blindness)

    def report_source(self, status: SourceStatus, cluster: str | None = None) -> None:
        write_source_status(self._database, status, cluster)

    def _move_cursors(self, connection: Connection, cluster: str, cursors: dict[str, int | None]) -> None:
        table = tables.ledger_cursors
        moved = [
            {"cluster": cluster, "node": node, "booked_until": to_datetime(until_ms)}
            for node, until_ms in cursors.items()
            if until_ms is not None
        ]
        self._database.upsert(connection, table, moved)
        _delete(
            connection,
            table.c.node,
            cluster,
            [node for node, until_ms in cursors.items() if until_ms is None],
        )

    def _write_objects(
        self, connection: Connection, cluster: str, objects: dict[str, FleetObject | None]
    ) -> None:
        rows = [
            {
                "cluster": cluster,
                "key": digest(key),
                "kind": found.KIND,
                "namespace": found.namespace,
                "name": found.name,
                "workload": getattr(found, "workload", None),
                "state": found.state,
                "detail": msgspec.to_builtins(found),
            }
            for key, found in objects.items()
            if found
        ]
        self._database.upsert(connection, tables.fleet_objects, rows)
        gone = [digest(key) for key, found in objects.items() if found is None]
        _delete(connection, tables.fleet_objects.c.key, cluster, gone)

    def _read_checkpoint(self, connection: Connection, cluster: str, stored_offset: int) -> Checkpoint:
        """A new cluster gets an empty snapshot at offset 0, which tells it from one that has lost its own."""
        row = tables.snapshots.c
        empty = {"cluster": cluster, "next_offset": stored_offset, "arrays": b""}
        connection.execute(self._database.insert(tables.snapshots).values(empty).on_conflict_do_nothing())
        offset, snapshot = connection.execute(
            select(row.next_offset, row.arrays).filter_by(cluster=cluster)
        ).one()
        baselines = [baseline for _, baseline in read_baselines(connection, BaselineScope(cluster))]
        return Checkpoint(offset, snapshot, baselines)

    def _write_checkpoint(self, connection: Connection, cluster: str, checkpoint: Checkpoint) -> None:
        snapshot = {"cluster": cluster, "next_offset": checkpoint.offset, "arrays": checkpoint.snapshot}
        self._database.upsert(connection, tables.snapshots, [snapshot])
        rows, gone = changed_rows(connection, cluster, checkpoint.baselines)
        self._database.upsert(connection, tables.baselines, rows)
        _delete(connection, tables.baselines.c.key, cluster, gone)


def has_clusters(database: Database) -> bool:
    with database.transaction(write=False) as connection:
        return connection.scalar(select(tables.clusters.c.name).limit(1)) is not None


def _refuse(connection: Connection, cluster: str) -> NoReturn:
    _raise_if_reset(connection, [cluster])
    raise FencedError(f"cluster {cluster} has another owner, or the database was restored")


def _raise_if_reset(connection: Connection, clusters: list[str]) -> None:
    row = tables.clusters.c
    if name := connection.scalar(
        select(row.name).where(row.name.in_(clusters), row.reset_epoch == row.epoch)
    ):
        raise BaselinesResetError(f"some baselines of cluster {name} were reset")


def _delete(connection: Connection, column: Column[Any], cluster: str, values: list[str]) -> None:
    if values:
        statement = delete(column.table).where(column.table.c.cluster == cluster, column == bindparam("gone"))
        connection.execute(statement, [{"gone": value} for value in values])


def _set_aside(connection: Connection, cluster: str, letters: list[DeadLetter]) -> None:
    if not letters:
        return
    table = tables.dead_letters
    rows = [
        {"cluster": cluster, "record_offset": offset, "reason": printable(reason[:500]), "value": value}
        for offset, reason, value in letters[-DEAD_LETTERS_KEPT:]
    ]
    connection.execute(insert(table).values(stored_at=wall_clock()), rows)
    own = table.c.cluster == cluster
    oldest_kept = (
        select(table.c.id).where(own).order_by(table.c.id.desc()).offset(DEAD_LETTERS_KEPT - 1).limit(1)
    )
    connection.execute(delete(table).where(own, table.c.id < oldest_kept.scalar_subquery()))
