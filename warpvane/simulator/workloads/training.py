"""Training jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp
from typing import Literal

import numpy as np

from warpvane.simulator.gpus import IDLE, WAITING, Activity, Column
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.world import GpuGroup

Evaluation = Literal["none", "on rank 0", "on all ranks", "by idle scoring"]

# The lowest and highest of each style. On an H100 they draw 690 W, 520-620 W, 400-450 W and 290-400 W.
STYLES = {
    "power-capped": (
        Activity(99.6, 82, 45, 35, 1.08, 300, 15_000),
        Activity(99.9, 94, 65, 50, 1.11, 1500, 40_000),
    ),
    "dense": (Activity(98, 70, 35, 30, 0.7, 300, 10_000), Activity(99.9, 85, 50, 45, 0.87, 2000, 30_000)),
    "model-parallel": (
        Activity(100, 55, 22, 20, 0.49, 200, 40_000),
        Activity(100, 68, 32, 30, 0.57, 800, 90_000),
    ),
    "input-bound": (
        Activity(65, 42, 12, 18, 0.3, 2000, 1500, 0.16),
        Activity(88, 62, 25, 32, 0.48, 6000, 5000, 0.08),
    ),
}
_EVALUATING = Activity(92, 60, 28, 30, 0.55, 500, 0, 0.06)
_SAVING = Activity(1, 0.3, 0, 0.5, 0.01, 1500, 0, 0.5)
_COPYING_A_SHARD = Activity(8, 2, 0, 0.3, 0.01, 3000, 0, 0.35)
_GENERATING = Activity(75, 38, 8, 55, 0.3, 60, 2000, 0.12)


@dataclass
class Recipe:
    style: str
    work: Activity
    # Each rank's share of its card.
    memory: Column
    checkpoint_every_s: float
    pause_s: float
    evaluation: Evaluation
    download_s: float = 0

    def __str__(self) -> str:
        return (
            f"{self.style} training that pauses {self.pause_s:.0f} s every"
            f" {self.checkpoint_every_s / MINUTE_S:.0f} min, evaluation {self.evaluation}"
        )


def draw_recipe(group: GpuGroup, style: str = "", most_memory: float = 0.85) -> Recipe:
    rng = group.rng
    style = style or rng.choices(list(STYLES), (4, 3, 2, 1))[0]
    weight = rng.random()
    work = Activity(*(low + weight * (high - low) for low, high in zip(*STYLES[style], strict=True)))
    memory = np.full(len(group.slots), rng.uniform(0.3, most_memory))
    memory[0] += rng.uniform(0, 440) / group.kit.model.memory_mib
    evaluations: tuple[Evaluation, ...] = ("none", "on rank 0", "on all ranks", "by idle scoring")
    return Recipe(
        style,
        work if len(group.slots) > 1 else work._replace(nvlink_mib_s=0),
        memory,
        group.minutes(10, 45),
        rng.uniform(15, 80) if rng.random() < 0.6 else rng.uniform(80, 165),
        rng.choice(evaluations),
    )


def new_run(group: GpuGroup, recipe: Recipe, stem: str = "train", more: str = "") -> Run:
    run = Run(group, group.workload(stem, "training", f"{recipe}{more and ', '}{more}"))
    run.work = recipe.work
    return run


def start_training(group: GpuGroup, recipe: Recipe | None = None, stem: str = "train") -> Run:
    recipe = recipe or draw_recipe(group)
    run = new_run(group, recipe, stem).start()
    return run.spawn(train(run, recipe))


def start_up(run: Run, memory: float | Column, download_s: float = 0) -> Script:
    """Memory rises in steps while the job compiles. A run at the very start is already under way."""
    group = run.group
    if group.now_s:
        yield download_s + group.minutes(0.1, 0.7)
        for stair in (0.04, 0.6, 0.9):
            run.take_memory(memory * stair)
            # A copy, since a trial step is not yet the ordinary work.
            run.do(Activity(*run.work))
            yield group.rng.uniform(0, 4)
            run.do(IDLE)
            yield group.minutes(0.4, 1.6)
    run.take_memory(memory)


def train(run: Run, recipe: Recipe) -> Script:
    group, rng = run.group, run.group.rng
    yield from start_up(run, recipe.memory, recipe.download_s)
    run.do(run.work)
    yield recipe.checkpoint_every_s * rng.uniform(0.3 if group.now_s else 0.1, 1)
    keeps_cache, extra = rng.random() < 0.5, rng.uniform(0.03, 0.16)
    while True:
        pause_s = recipe.pause_s * rng.uniform(0.92, 1.08)
        if pause_s > 3 * MINUTE_S and not run.has_paused_long:
            run.has_paused_long = True
            why = "a job's first pause of over 3 minutes, which nothing tells from a hang"
            group.leave_open(["hang"], run.workload, why, pause_s + MINUTE_S)
        run.do(WAITING)
        run.do(_SAVING, run.slots[:1])
        yield pause_s
        run.save()
        run.do(run.work)
        yield recipe.checkpoint_every_s / 2
        if recipe.evaluation != "none":
            yield from _evaluate(run, recipe, extra)
            if not keeps_cache:
                run.take_memory(recipe.memory)
            run.do(run.work)
        yield recipe.checkpoint_every_s / 2


def _evaluate(run: Run, recipe: Recipe, extra: float) -> Script:
    memory = recipe.memory.copy()
    if recipe.evaluation == "by idle scoring":
        run.do(IDLE)
        yield run.group.minutes(2, 5)
        return
    ranks = slice(1 if recipe.evaluation == "on rank 0" else None)
    memory[ranks] += extra
    run.take_memory(np.minimum(memory, 0.97))
    run.do(WAITING)
    run.do(_EVALUATING, run.slots[ranks])
    yield run.group.minutes(0.5, 2.9)


def _pipeline_stages(run: Run, recipe: Recipe) -> Script:
    stage = np.arange(len(run.slots)) * min(len(run.slots), 4) // len(run.slots)
    recipe.memory *= 1 - 0.12 * stage
    run.group.world.gpus.duty[run.slots] = np.array([run.group.rng.uniform(0.8, 1) for _ in range(4)])[stage]
    yield 0


def _busier_rank_0(run: Run, recipe: Recipe) -> Script:
    run.group.world.gpus.duty[run.slots[1:]] = run.group.rng.uniform(0.88, 0.96)
    yield 0


def _rotating_outlier(run: Run, recipe: Recipe) -> Script:
    duty, rng = run.group.world.gpus.duty, run.group.rng
    while True:
        for slot in rng.sample(run.slots.tolist(), len(run.slots)):
            duty[run.slots], duty[slot] = rng.uniform(0.7, 0.9), 1
            yield rng.uniform(10, 75)


def _slow_periods(run: Run, recipe: Recipe) -> Script:
    duty = run.group.world.gpus.duty
    while True:
        yield run.group.minutes(30, 120)
        duty[run.slots] = run.group.rng.uniform(0.7, 0.9)
        yield run.group.minutes(5, 15)
        duty[run.slots] = 1


def _warming_allocator(run: Run, recipe: Recipe) -> Script:
    group, total_mib = run.group, run.group.kit.model.memory_mib
    growth_mib, lag_s = group.rng.uniform(0.03, 0.12) * total_mib, group.minutes(3, 12)
    yield group.minutes(3, 5)
    for age_s in range(0, int(5 * lag_s), 30):
        group.world.gpus.leaked_mib[run.slots] = growth_mib * (1 - exp(-age_s / lag_s))
        yield 30


def _sawtooth(run: Run, recipe: Recipe) -> Script:
    group = run.group
    rise_mib, steps = group.rng.uniform(0.04, 0.12) * group.kit.model.memory_mib, group.rng.randint(6, 40)
    yield group.minutes(5, 6)
    while True:
        for step in range(steps):
            group.world.gpus.leaked_mib[run.slots] = rise_mib * step / steps
            yield 30


def _later_phase(run: Run, recipe: Recipe) -> Script:
    recipe.memory[:] = 0.15
    yield run.group.minutes(15, 90)
    recipe.memory[:] = 0.88
    run.take_memory(recipe.memory)


def _long_pauses(run: Run, recipe: Recipe) -> Script:
    recipe.pause_s, recipe.checkpoint_every_s = run.group.minutes(4, 8), run.group.minutes(30, 50)
    yield 0


def _long_download(run: Run, recipe: Recipe) -> Script:
    recipe.download_s = run.group.minutes(5, 19)
    yield 0


def _preallocated(run: Run, recipe: Recipe) -> Script:
    recipe.memory[:], recipe.evaluation = run.group.rng.choice((0.75, 0.96, 0.98)), "none"
    yield 0


# Each script runs beside the job, and takes its first step before the job begins.
QUIRKS: dict[str, Callable[[Run, Recipe], Script]] = {
    "pipeline stages of unequal work and memory": _pipeline_stages,
    "extra work on rank 0": _busier_rank_0,
    "an outlier that rotates": _rotating_outlier,
    "spells in which every rank slows": _slow_periods,
    "an allocator that warms up and levels off": _warming_allocator,
    "a memory sawtooth on a flat floor": _sawtooth,
    "a later phase that takes six times the memory": _later_phase,
    "checkpoints of 4 to 8 minutes instead": _long_pauses,
    "a long download first": _long_download,
    "high, flat memory": _preallocated,
}


def long_scoring(run: Run, recipe: Recipe) -> Script:
    yield from start_up(run, recipe.memory)
    while True:
        run.do(run.work)
        yield run.group.minutes(40, 90)
        run.do(IDLE)
        yield run.group.minutes(8, 26)


def job_with_long_checkpoints(group: GpuGroup) -> Run:
    """The ranges are those of 42 recorded checkpoints, in which rank 0 copied a shard for about 30 s."""
    recipe, active_share = draw_recipe(group), group.rng.uniform(0.14, 0.35)
    recipe.pause_s, recipe.checkpoint_every_s = group.minutes(5, 14), group.minutes(25, 90)
    recipe.evaluation = "none"
    run = new_run(group, recipe, more=f"rank 0 active for {active_share:.0%} of each pause")
    return run.start().spawn(_train_and_save_shards(run, recipe, active_share))


def _train_and_save_shards(run: Run, recipe: Recipe, active_share: float) -> Script:
    group = run.group
    yield from start_up(run, recipe.memory)
    while True:
        run.do(run.work)
        yield recipe.checkpoint_every_s * group.rng.uniform(0.8, 1.2)
        run.do(WAITING)
        until_s = group.now_s + recipe.pause_s
        while group.now_s < until_s:
            copy_s = group.rng.uniform(30, 32)
            for activity, lasts_s in ((_COPYING_A_SHARD, copy_s), (IDLE, copy_s * (1 / active_share - 1))):
                run.do(activity, run.slots[:1])
                yield min(lasts_s, until_s - group.now_s)
        run.save()


def taking_turns(run: Run, recipe: Recipe) -> Script:
    """Reinforcement learning: half of the GPUs generate while the others sleep, and then those learn."""
    run.group.note_light(run.workload)
    actors, learners = np.array_split(run.slots, 2)
    generate_s, learn_s = run.group.minutes(1.5, 6), run.group.minutes(1, 4)
    yield from start_up(run, np.where(np.isin(run.slots, actors), 0.898, recipe.memory))
    while True:
        for slots, activity, turn_s in ((actors, _GENERATING, generate_s), (learners, run.work, learn_s)):
            run.do(IDLE)
            run.do(activity, slots)
            yield turn_s * run.group.rng.uniform(0.8, 1.2)


def mixed_roles(run: Run, recipe: Recipe) -> Script:
    """Half of the GPUs generate all the time, for the other half to learn from."""
    actors = run.slots[: len(run.slots) // 2]
    yield from start_up(run, np.where(np.isin(run.slots, actors), 0.898, recipe.memory))
    run.do(run.work)
    run.do(_GENERATING, actors)
