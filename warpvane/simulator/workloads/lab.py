"""Shared servers with no scheduler, on which nothing says whose a GPU is."""

from collections.abc import Callable

import numpy as np

from warpvane.simulator.gpus import Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.batch import steadily
from warpvane.simulator.world import GpuGroup


def without_bindings(scripts: tuple[Callable[[GpuGroup], Script], ...], group: GpuGroup) -> Script:
    """Each GPU of the node gets one of these scripts."""
    group.nodes[0].has_bindings = False
    for slots in np.array_split(group.slots, len(group.slots)):
        group.world.timeline.spawn(group.rng.choice(scripts)(group.part(slots)))
    yield 0


def unrelated_jobs(group: GpuGroup) -> Script:
    """They begin within three minutes. Two recorded ones held 17 and 19 GiB, and worked at 72% and 40%."""
    (node,), rng = group.nodes, group.rng
    node.has_bindings = False
    group.world.truth.about[node.name] = "unrelated jobs that begin together, with no bindings"
    while True:
        parts = np.array_split(group.slots, min(rng.randint(2, 4), len(group.slots)))
        busy_shares = [rng.uniform(0.7, 0.97), *(rng.uniform(0.1, 0.55) for _ in parts[1:])]
        rng.shuffle(busy_shares)
        memory, runs = rng.uniform(0.55, 0.9), []
        for slots, busy_share in zip(parts, busy_shares, strict=True):
            runs.append(_start_job(group.part(slots), busy_share, memory))
            memory *= rng.choice((rng.uniform(0.85, 0.94), rng.uniform(0.5, 0.85)))
            yield group.minutes(0, 1) if group.now_s else 0
        for run in rng.sample(runs, len(runs)):
            yield group.minutes(15, 60)
            run.end()
        yield group.minutes(2, 30)


def _start_job(group: GpuGroup, busy_share: float, memory: float) -> Run:
    run = Run(group, group.workload("train", "training", f"one user's job, at {busy_share:.0%}")).start()
    if busy_share < 0.3:
        group.note_light(run.workload)
    work = Activity(
        100 * busy_share,
        70 * busy_share,
        25 * busy_share,
        35 * busy_share,
        0.7 * busy_share,
        800,
        0,
        0.3 * (1 - busy_share),
    )
    return run.spawn(steadily(run, work, memory))
