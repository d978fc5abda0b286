"""Metric history: what it adds to the worker's time, how large it is, and how fast it is read."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from statistics import median

import numpy as np
import psycopg
from sqlalchemy import func, select

from benchmarks.speed.fleet import simulate
from benchmarks.speed.meters import show
from schemas.clock import DAY_MS, HOUR_MS
from schemas.metric_history import STEP_MS, GpuGroup, MetricStep, gpu_key
from schemas.store import Commit
from schemas.wire import encode_message
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.history.metric_reader import Trace, read_gpu_history, read_workload_history
from sinks.history.metric_writer import write_steps
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support.services import new_database, postgres_server
from warpvane.simulator.spec import DEFAULT_START_MS

# The second hour's first step has to end for the first hour to be folded.
_MINUTES = 66
_COMMIT_EVERY_MS = 5_000
_READS = 5


class _KeepingStore(SqlStore):
    """Keeps the steps, of which the large cluster is then made."""

    def __init__(self, database: Database) -> None:
        super().__init__(database, Prices(PriceSettings()))
        self.steps: list[MetricStep] = []

    def commit(self, commit: Commit) -> None:
        self.steps += commit.output.metric_steps
        super().commit(commit)


def _work(store: SqlStore, gpus: int) -> dict[bool, float]:
    """CPU time with history and without. They take turns, so that a busy machine slows both alike."""
    runners = {
        kept: ClusterRunner(f"kept-{kept}", store, DetectionSettings(metric_history=kept))
        for kept in (True, False)
    }
    spent_s = dict.fromkeys(runners, 0.0)
    batches = groupby(simulate(gpus, _MINUTES), lambda record: record.time_ms // _COMMIT_EVERY_MS)
    for turn, (_, records) in enumerate(batches):
        # Python's search for cycles, in the simulator too, would fall on either of them.
        gc.freeze()
        batch = [(time_ms, encode_message(message)) for time_ms, message in records]
        # Seven divides no period of the pipeline, so neither is always first at the end of one.
        for kept in (True, False) if turn // 7 % 2 else (False, True):
            runner, started_s = runners[kept], time.process_time()
            for time_ms, value in batch:
                runner.feed(runner.next_offset, time_ms, value)
            runner.commit()
            spent_s[kept] += time.process_time() - started_s
    return spent_s


def _enlarged(hour: list[MetricStep], gpus: int) -> Iterator[MetricStep]:
    """Copies of one fleet side by side, each with workloads of its own, and one that all GPUs share."""
    keys = np.array([gpu_key(f"node-{gpu // 8}", str(gpu)) for gpu in range(gpus)], np.uint64)
    for step in hour:
        copy, original = np.divmod(np.arange(gpus), len(step.gpu_keys))
        copies = int(copy[-1]) + 1
        yield MetricStep(
            step.start_ms,
            [
                GpuGroup(pool, (("all", "all"), *((f"{team}-{number}", name) for team, name in workloads)))
                for number in range(copies)
                for pool, workloads in step.groups
            ],
            keys,
            (step.group_of_gpu[original] + copy * len(step.groups)).astype(np.int32),
            step.gpu_readings[:, original],
            np.tile(step.group_gpus, copies),
            np.tile(step.group_readings, copies),
        )


def _read_ms(read: Callable[[int, int], Trace], days: int, span_ms: int) -> float:
    end_ms, taken_ms = DEFAULT_START_MS + days * DAY_MS, []
    for _ in range(_READS):
        started_s = time.perf_counter()
        trace = read(end_ms - span_ms, end_ms)
        taken_ms.append(1000 * (time.perf_counter() - started_s))
        if None in trace.series["power_w"]:
            raise RuntimeError("the history has a gap")
    return median(taken_ms)


def run(simulated_gpus: int, gpus: int, days: int) -> None:
    with postgres_server() as server, closing(Database(url := new_database(server.port))) as database:
        database.migrate()
        store, row = _KeepingStore(database), tables.metric_history.c
        spent_s = _work(store, simulated_gpus)
        with database.transaction() as connection:
            first_hour = select(func.sum(func.length(row.packed))).where(row.start_ms == DEFAULT_START_MS)
            packed_bytes = connection.execute(first_hour).scalar_one()
        cells = [f"{spent_s[True] / spent_s[False]:.3f}", f"{24 * packed_bytes / simulated_gpus:,.0f}"]
        header = ["Worker's CPU time, over that without", "Packed bytes a GPU-day"]
        show(f"Metric history of {simulated_gpus:,} GPUs", header, [cells])

        hour = list(_enlarged(store.steps[: HOUR_MS // STEP_MS], gpus))
        for shift_ms in range(0, days * DAY_MS, HOUR_MS):
            with database.transaction() as connection:
                write_steps(connection, "large", [s._replace(start_ms=s.start_ms + shift_ms) for s in hour])
            # Autovacuum would have had the hour to make the room of its steps' rows free again.
            with psycopg.connect(url, autocommit=True) as vacuuming:
                vacuuming.execute("VACUUM ANALYZE metric_history")
        with database.transaction() as connection:
            disk_bytes = connection.scalar(select(func.pg_total_relation_size("metric_history")))
        reads = {
            "A GPU": partial(read_gpu_history, database, "large", "node-0", "0"),
            "A workload on every GPU": partial(read_workload_history, database, "large", "all", "all"),
        }
        spans_ms = HOUR_MS, DAY_MS, days * DAY_MS
        taken = {name: [_read_ms(read, days, each) for each in spans_ms] for name, read in reads.items()}
        rows = [[name, *(f"{each:,.0f}" for each in own)] for name, own in taken.items()]
        show(f"Milliseconds to read, of {gpus:,} GPUs", ["", "An hour", "A day", f"{days} days"], rows)
        print(f"\nOn disk, with indexes: {(disk_bytes or 0) / gpus / days:,.0f} bytes a GPU-day")
