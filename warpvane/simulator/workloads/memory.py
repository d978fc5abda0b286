"""Healthy jobs whose memory looks like a leak, or like a crash loop."""

from collections.abc import Callable

import numpy as np

from warpvane.simulator.gpus import IDLE, Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.training import draw_recipe, new_run, start_up
from warpvane.simulator.world import GpuGroup

_SETTING_UP = Activity(35, 20, 5, 10, 0.2, 800, 0, 0.2)


def _climb(run: Run, low: float, high: float, over_s: float) -> Script:
    """In uneven steps, as a caching allocator grows. `low` and `high` are shares of the card."""
    rng = run.group.rng
    steps = sorted(rng.uniform(low, high) for _ in range(rng.randint(4, 30)))
    for share in (*steps, high):
        yield over_s / (len(steps) + 1)
        run.take_memory(share)


def climbs_then_stays_flat(run: Run, low: float, high: float) -> Script:
    yield run.group.minutes(0, 60)
    yield from _climb(run, low, high, run.group.minutes(5, 30))


def returns_to_an_earlier_high(run: Run, low: float, high: float) -> Script:
    group = run.group
    run.take_memory(high)
    while True:
        yield group.minutes(5, 40)
        run.take_memory(low)
        yield group.minutes(1, 30)
        yield from _climb(run, low, high, group.minutes(30, 150))


def steps_up_between_phases(run: Run, low: float, high: float) -> Script:
    """Recorded steps came as little as 18 minutes apart."""
    for share in np.linspace(low, high, run.group.rng.randint(3, 5))[1:]:
        yield run.group.minutes(18, run.group.rng.choice((45, 150)))
        run.take_memory(share)


def dips_again_and_again(run: Run, low: float, high: float) -> Script:
    """One process, which empties its cache after each trial. Recorded dips last 15 to 105 s."""
    group, rng = run.group, run.group.rng
    floor = rng.uniform(300, 1850) / group.kit.model.memory_mib
    works_s, dip_s = 25 * 40 ** rng.random(), 15 * 7 ** rng.random()
    between_trials = rng.choice((IDLE, _SETTING_UP))
    if works_s < dip_s:
        group.note_light(run.workload)
    while True:
        run.take_memory(high)
        run.do(run.work)
        yield works_s * rng.uniform(0.8, 1.2)
        run.take_memory(floor)
        run.do(between_trials)
        yield dip_s * rng.uniform(0.8, 1.2)


def job_with_memory(pattern: Callable[[Run, float, float], Script], group: GpuGroup) -> Run:
    low = group.rng.uniform(0.15, 0.5)
    high = group.rng.uniform(low + 0.15, 0.95)
    about = f"or rather no pauses, and memory that {pattern.__name__.replace('_', ' ')}"
    run = new_run(group, draw_recipe(group), more=about)
    run.is_one_process = pattern is dips_again_and_again

    def script() -> Script:
        yield from start_up(run, low)
        run.do(run.work)
        yield from pattern(run, low, high)

    return run.start().spawn(script())
