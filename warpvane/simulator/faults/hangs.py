"""Jobs that stop making progress, and keep their GPUs."""

from collections.abc import Iterator
from functools import partial

from warpvane.simulator.faults.case import Case, Variant, variant
from warpvane.simulator.faults.devices import reports
from warpvane.simulator.gpus import IDLE, WAITING, Activity, Slots
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.training import draw_recipe, new_run, start_training, train
from warpvane.simulator.world import has_links

# What a spinning GPU draws above idle, as a load: next to nothing on an H100 NVL, and 0.27 on an RTX 3090.
_SPIN_LOAD = 0.005, 0.27
# CUDA contexts and NCCL's buffers, before any weights are loaded. Real hangs held 470 to 500 MiB.
_START_UP_MIB = 400, 2000


def _hang(odd: str, case: Case) -> Script:
    group, run, lasts_s = case.group, start_training(case.group), case.rng.choice((600, 1800))
    yield from case.wait(lasts_s, run)
    stopped = {"rank": group.one_gpu(), "node": case.rng.choice(group.nodes).slots}.get(odd)
    case.begin(run.workload, len(run.slots), "ranks", stopped)
    run.halt()
    run.do(WAITING._replace(load=case.rng.uniform(0.005, 0.063)))
    if stopped is not None:
        run.do(IDLE, stopped)
    yield lasts_s
    run.end(1)
    case.end()


def _spin(case: Case, run: Run, load: float, spinning: Slots, lasts_s: float) -> Script:
    """Its other GPUs read 0%, until somebody kills it."""
    run.halt()
    run.do(IDLE)
    run.do(WAITING._replace(load=load), spinning)
    yield lasts_s
    run.end(1)
    case.end()


def _hang_at_much_the_same_power(case: Case) -> Script:
    """The job was bound by communication, so it drew little more than a spin does."""
    group, rng, model = case.group, case.rng, case.group.kit.model
    lasts_s, spin_load, drop = group.minutes(20, 30), rng.uniform(*_SPIN_LOAD), rng.uniform(0.08, 0.16)
    span_w = model.limit_w - model.loaded_w
    working_w = (model.loaded_w + spin_load * span_w) / (1 - drop)
    recipe = draw_recipe(group, "model-parallel")
    recipe.style, recipe.evaluation = "communication-bound", "none"
    recipe.work = Activity(100, 25, 5, rng.uniform(5, 11), (working_w - model.loaded_w) / span_w, 3000, 0)
    run = start_training(group, recipe)
    yield from case.wait(lasts_s, run)
    case.begin(run.workload, 100 * drop, "% of power lost")
    yield from _spin(case, run, spin_load, run.slots, lasts_s)


def _spinning_job(one_process: bool, after_work: bool, case: Case) -> Script:
    group, recipe, lasts_s = case.group, draw_recipe(case.group), case.group.minutes(20, 40)
    run = new_run(group, recipe, more="in one process" if one_process else "")
    run.is_one_process = one_process
    if after_work:
        run.start().spawn(train(run, recipe))
        yield from case.wait(lasts_s, run)
    else:
        yield from case.wait(lasts_s)
        run.start().take_memory(case.rng.uniform(*_START_UP_MIB) / group.kit.model.memory_mib)
        yield group.minutes(0.1, 1)
    spinning = group.one_gpu() if one_process else run.slots
    case.begin(run.workload, len(run.slots), "ranks", spinning if one_process else None)
    yield from _spin(case, run, case.rng.uniform(*_SPIN_LOAD), spinning, lasts_s)


def variants() -> Iterator[Variant]:
    hang = partial(variant, "hang")
    yield hang("every rank spins", partial(_hang, ""), nodes=(1, 1, 2))
    yield hang("odd rank", partial(_hang, "rank"), nodes=(1, 1, 2))
    yield hang("odd rank of a small job", partial(_hang, "rank"), gpus=(4,))
    yield hang("odd node", partial(_hang, "node"), nodes=(4,), suits=has_links)
    yield hang("stuck kernel on a single GPU", partial(_hang, ""), gpus=(1,))

    # At such power, only the lack of memory traffic tells a spin from work.
    no_traffic = partial(hang, suits=partial(reports, "memory_activity_pct"))
    yield no_traffic("power barely falls", _hang_at_much_the_same_power, gpus=(2, 4, 4))
    yield no_traffic("at start-up", partial(_spinning_job, False, False), gpus=(2, 4))
    yield no_traffic("one process, at start-up", partial(_spinning_job, True, False))
    yield no_traffic("one process, after work", partial(_spinning_job, True, True))
