"""Jobs that wait for their data, and use their GPUs in sparse bursts."""

from warpvane.simulator.gpus import IDLE, Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.training import start_up
from warpvane.simulator.world import GpuGroup

# The ranges here are those of 93 recorded GPUs, less the lowest and highest few.
SPARSE_MEAN_PCT = 3, 17
_ACTIVE_SHARE = 0.17, 0.37
_MEMORY_SHARE = 0.09, 0.61
_MEMORY_TRAFFIC_PER_UTILIZATION = 0.15, 0.5
# Under this mean, sampling could miss so many short bursts that half an hour would truly read as idle.
_LEAST_MEAN_PCT_OF_SHORT_BURSTS = 6


def start_sparse_job(group: GpuGroup, mean_pct: float) -> Run:
    rng = group.rng
    active_share = rng.uniform(*_ACTIVE_SHARE)
    shortest_s = 10 if mean_pct >= _LEAST_MEAN_PCT_OF_SHORT_BURSTS else 60
    burst_s = shortest_s * (140 / shortest_s) ** rng.random()
    pause_s, level_pct = burst_s * (1 / active_share - 1), mean_pct / active_share
    about = f"a job at a mean of {mean_pct:.0f}%, in bursts of {burst_s:.0f} s that are {pause_s:.0f} s apart"
    run = Run(group, group.workload("sweep", "training", about)).start()
    dram_pct = level_pct * rng.uniform(*_MEMORY_TRAFFIC_PER_UTILIZATION)
    run.work = Activity(level_pct, 0.6 * level_pct, 0.2 * level_pct, dram_pct, level_pct / 160, 300, 0, 0.25)
    return run.spawn(_bursts(run, burst_s, pause_s))


def _bursts(run: Run, burst_s: float, pause_s: float) -> Script:
    rng = run.group.rng
    yield from start_up(run, rng.uniform(*_MEMORY_SHARE))
    while True:
        stretch = rng.uniform(0.7, 1.3)
        run.do(run.work)
        yield burst_s * stretch
        run.do(IDLE)
        yield pause_s * stretch


def sparse_job(group: GpuGroup) -> Run:
    run = start_sparse_job(group, group.rng.uniform(*SPARSE_MEAN_PCT))
    group.note_light(run.workload)
    return run
