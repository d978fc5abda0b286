"""What a cluster's commits cost the worker and Postgres, apart from snapshots and baselines."""

import time
from contextlib import closing
from itertools import groupby

import psycopg

from benchmarks.speed.fleet import simulate
from benchmarks.speed.meters import cpu_s, show
from schemas.clock import MINUTE_MS
from schemas.store import Commit
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support.services import new_database, postgres_server
from warpvane.simulator.spec import DEFAULT_START_MS

# A whole hour, so that it has one set of new rows, and one folding of metric history.
_WARM_MINUTES, _MINUTES = 12, 60
_COMMIT_EVERY_MS = 5_000
# Minutes between checkpoints, and `wal_compression`.
_SERVERS = {"Its defaults": (5, "off"), "As advised": (30, "lz4")}


class _TimedStore(SqlStore):
    spent_s = 0.0

    def commit(self, commit: Commit) -> None:
        started_s = time.thread_time()
        super().commit(commit)
        self.spent_s += time.thread_time() - started_s


def _measure(gpus: int, checkpoint_minutes: int, compression: str) -> list[float]:
    """Bytes of WAL, and CPU-seconds here and in Postgres. Checkpoints and vacuums go by the log's time."""
    flags = [f"--wal_compression={compression}", "--checkpoint_timeout=1d", "--autovacuum=off"]
    with (
        postgres_server(flags=flags) as server,
        closing(Database(url := new_database(server.port))) as database,
        psycopg.connect(url, autocommit=True) as admin,
    ):
        database.migrate()
        store = _TimedStore(database, Prices(PriceSettings()))
        runner, readings = ClusterRunner("fleet", store, DetectionSettings()), []
        log = simulate(gpus, _WARM_MINUTES + _MINUTES)

        def read() -> None:
            (wal_bytes,) = admin.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchall()[0]
            readings.append((float(wal_bytes), store.spent_s, cpu_s(server.pid)))

        for minute, records in groupby(log, lambda each: (each.time_ms - DEFAULT_START_MS) // MINUTE_MS):
            if minute == _WARM_MINUTES:
                read()
            if minute % 5 == 0:
                admin.execute("VACUUM")
            if minute % checkpoint_minutes == 0:
                admin.execute("CHECKPOINT")
            for _, batch in groupby(records, lambda each: each.time_ms // _COMMIT_EVERY_MS):
                for record in batch:
                    runner.feed_record(record)
                runner.commit()
        read()
    return [after - before for before, after in zip(*readings, strict=True)]


def run(gpus: int) -> None:
    rows, scale = [], 10_000 / gpus * 5 / _MINUTES
    for name, settings in _SERVERS.items():
        wal_bytes, own_s, postgres_s = (each * scale for each in _measure(gpus, *settings))
        rows.append([name, f"{wal_bytes / 1e6:.1f}", f"{own_s:.2f}", f"{postgres_s:.2f}"])
    header = ["Postgres's settings", "MB of WAL", "The store's CPU-seconds", "Postgres's CPU-seconds"]
    show("Commits, for 10,000 GPUs and five minutes", header, rows)
