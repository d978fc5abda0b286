"""Compares a database with one undisturbed pass over the same records."""

from contextlib import closing

import msgspec
from sqlalchemy import create_engine, select

from schemas.clock import to_ms
from schemas.incidents import AnomalyEvent, Incident
from schemas.ledger import Account, LedgerDelta
from sinks.database import tables
from sinks.database.store import SqlStore
from sinks.history.metric_writer import write_steps
from sinks.ledger.prices import Prices, PriceSettings
from sinks.runs.reading import read_attempts
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner, MemoryRun


def rows(database, table):
    with database.transaction(write=False) as connection:
        return connection.execute(select(table).order_by(*table.primary_key)).all()


def stored_incidents(database, cluster="test"):
    found = [msgspec.convert(row.state, Incident) for row in rows(database, tables.incidents)]
    return sorted(
        (each for each in found if each.cluster == cluster), key=lambda each: (each.opened_at, each.id)
    )


def stored_ledger(database, cluster="test"):
    return sorted(
        LedgerDelta(
            to_ms(row.hour),
            Account(*(getattr(row, name) for name in Account._fields)),
            *(row.state, row.gpu_ms, row.energy_mj, row.used_us),
        )
        for row in rows(database, tables.ledger)
        if row.cluster == cluster
    )


def stored_events(database, cluster="test"):
    events = [msgspec.json.decode(row.event, type=AnomalyEvent) for row in rows(database, tables.outbox)]
    return [event for event in events if event.data.cluster == cluster]


def stored_attempts(database, cluster="test"):
    with database.transaction(write=False) as connection:
        return read_attempts(connection, tables.run_attempts.c.cluster == cluster)


def stored_history(database, cluster="test"):
    return [_history_row(row) for row in rows(database, tables.metric_history) if row.cluster == cluster]


def _history_row(row):
    return row.subject, row.shard, row.start_ms, row.packed


class Undisturbed:
    """What one pass over the records puts out."""

    def __init__(self, cluster, records):
        run = MemoryRun(cluster, DetectionSettings()).run(records)
        self._cluster, self._incidents, self._ledger = cluster, run.incidents(), list(run.ledger())

        pipeline = Pipeline(cluster, DetectionSettings())
        for record in records:
            pipeline.feed(record)
        output = pipeline.take_output()
        self._attempts = {id: each for id, each in output.attempts.items() if each}
        self._changes = [_revision(each.incident) for each in output.changes]

        with closing(create_engine("sqlite://").connect()) as connection:
            tables.metric_history.create(connection)
            write_steps(connection, cluster, output.metric_steps)
            self._history = sorted(map(_history_row, connection.execute(select(tables.metric_history))))

    def assert_stored_in(self, database):
        assert stored_incidents(database, self._cluster) == self._incidents
        assert stored_ledger(database, self._cluster) == self._ledger
        assert [_revision(each.data) for each in stored_events(database, self._cluster)] == self._changes
        assert sorted(stored_history(database, self._cluster)) == self._history
        assert {o.attempt.id: o.attempt for o in stored_attempts(database, self._cluster)} == self._attempts


def _revision(incident):
    return incident.id, incident.revision, incident.summary


def assert_stored_as_in_memory(database, cluster, records):
    Undisturbed(cluster, records).assert_stored_in(database)


def play(database, records, checkpoint=False, settings=None, cluster="test", **prices):
    """A new owner takes the cluster over, reads the log as far as it goes, and commits."""
    store = SqlStore(database, Prices(PriceSettings(**prices)))
    runner = ClusterRunner(cluster, store, settings or DetectionSettings())
    for record in records[runner.next_offset :]:
        runner.feed_record(record)
    runner.commit(checkpoint)
    return runner
