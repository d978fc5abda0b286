"""Sets goodput beside the simulator's truth, on seeds that nothing was tuned on, or times it."""

import argparse
import gc
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing
from time import process_time
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace
from sqlalchemy import func, select

from benchmarks.scorecard.plan import HELD_OUT_FROM, SHAPES
from benchmarks.scorecard.report import table
from benchmarks.speed.fleet import simulate
from schemas.goodput import CAUSES, Measure, divide
from schemas.wire import encode_message
from sinks.database import store, tables
from sinks.database.connection import Database
from stream_jobs.pipeline.accounting.goodput.tracker import GoodputTracker
from stream_jobs.pipeline.accounting.totals import Totals
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner, MemoryRun
from tests.support.services import postgres_server, postgres_url
from warpvane.settings.all import Settings
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import FleetSpec

# Each fleet's interval, and whether it has Kubernetes to say how its runs ended.
_FLEETS = [(10, True)] * 3 + [(30, True)] * 3 + [(10, False), (30, False)]
_TIMED_MINUTES = 16


class Score(NamedTuple):
    """In points of goodput."""

    true: float
    found: float
    # By workload, for those that held a GPU-hour or more.
    errors: dict[str, float]


def score(spec: FleetSpec) -> Score:
    fleet = Simulation(spec)
    measured: dict[tuple[str, str, int], Counter[Measure]] = defaultdict(Counter)
    for time in MemoryRun("goodput", DetectionSettings()).run(fleet.records()).run_times():
        measured[time.account.workload, time.run, time.start_ms // 3_600_000][time.measure] += time.gpu_ms
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for (workload, _, _), own in measured.items():
        parts[workload].update(divide(own))
    errors = {
        name: _points(parts[name]) - 100 * true.useful_s / true.held_s
        for name, true in fleet.truth.gpu_time.items()
        if true.held_s >= 3600 and name in parts
    }
    return Score(100 * fleet.truth.goodput, _points(sum(parts.values(), Counter[str]())), errors)


def _points(parts_ms: Counter[str]) -> float:
    return 100 * parts_ms["useful"] / max(sum(parts_ms[part] for part in ("useful", *CAUSES)), 1)


def _timed(owner: object, name: str, spent_s: dict[str, float]) -> AbstractContextManager[Any]:
    original = getattr(owner, name)

    def call(*arguments: Any) -> Any:
        started_s = process_time()
        result = original(*arguments)
        spent_s[name] += process_time() - started_s
        return result

    return patch.object(owner, name, call)


def print_worker_cost(gpus: int) -> None:
    """Of decoding, the pipeline and the store. Naming the ledger's sums counts whole as goodput's."""
    log = [(time_ms, encode_message(message)) for time_ms, message in simulate(gpus, _TIMED_MINUTES)]
    # A worker holds no such log, for the garbage collector to walk through.
    gc.freeze()
    spent_s: dict[str, float] = defaultdict(float)
    parts = (
        (GoodputTracker, "add"),
        (GoodputTracker, "release"),
        (Totals, "_name_sums"),
        (store, "write_goodput"),
    )
    with (
        postgres_server() as server,
        closing(Database(postgres_url(server.port, "postgres"))) as database,
        ExitStack() as timers,
    ):
        database.migrate()
        for owner, name in parts:
            timers.enter_context(_timed(owner, name, spent_s))
        runner = ClusterRunner(
            "fleet", store.SqlStore(database, Settings().price_list()), DetectionSettings()
        )
        started_s = process_time()
        for offset, (time_ms, value) in enumerate(log):
            runner.feed(offset, time_ms, value)
            if offset % gpus == 0:
                runner.commit()
        runner.commit()
        total_s = process_time() - started_s
        with database.transaction(write=False) as connection:
            rows = [
                connection.scalar(select(func.count()).select_from(each))
                for each in (tables.goodput_hours, tables.ledger)
            ]
    shares = ", ".join(f"{name} {seconds / total_s:.1%}" for name, seconds in spent_s.items())
    print(f"{gpus:,} GPUs: {sum(spent_s.values()) / total_s:.1%} of {total_s:.1f} CPU-seconds ({shares}).")
    print(f"Rows for the hour: {rows[0]:,}, beside the ledger's {rows[1]:,}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT_FROM, help="tune only below the default")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cost", type=int, metavar="GPUS", help="measure the worker's CPU and rows instead")
    arguments = parser.parse_args()
    if arguments.cost:
        print_worker_cost(arguments.cost)
        return
    specs = [
        replace(SHAPES["wide"], seed=seed, interval_s=interval_s, kubernetes=kubernetes)
        for seed, (interval_s, kubernetes) in enumerate(_FLEETS, arguments.first_seed)
    ]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        scores = list(pool.map(score, specs))
    rows = (
        (
            spec.seed,
            spec.interval_s,
            "yes" if spec.kubernetes else "no",
            f"{true:.1f}",
            f"{found:.1f}",
            f"{found - true:+.1f}",
        )
        for spec, (true, found, _) in zip(specs, scores, strict=True)
    )
    print(table(("Seed", "Interval, s", "Kubernetes", "Truth", "Goodput", "Error"), rows))
    errors = np.abs([error for each in scores for error in each.errors.values()])
    print(
        f"\nOf {len(errors)} workloads, {np.mean(errors <= 2):.0%} are within 2 points and "
        f"{np.mean(errors <= 5):.0%} within 5. The median error is {np.median(errors):.1f}."
    )


if __name__ == "__main__":
    main()
