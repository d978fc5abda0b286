"""Sets goodput beside the simulator's truth, on seeds that nothing was tuned on."""

import argparse
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.scorecard.plan import HELD_OUT_FROM, SHAPES
from benchmarks.scorecard.report import table
from schemas.goodput import CAUSES, Measure, divide
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import FleetSpec

# Each fleet's interval, and whether it has Kubernetes to say how its runs ended.
_FLEETS = [(10, True)] * 4 + [(30, True)] * 4 + [(1, True), (10, False), (30, False)]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=HELD_OUT_FROM, help="tune only below the default")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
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
