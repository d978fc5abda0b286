"""Jobs that straggle, idle, crash or pile up."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from warpvane.simulator.faults.case import Case, Variant, variant
from warpvane.simulator.gpus import IDLE, Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.workloads import sharing
from warpvane.simulator.workloads.batch import steadily
from warpvane.simulator.workloads.serving import Service
from warpvane.simulator.workloads.sparse import SPARSE_MEAN_PCT, start_sparse_job
from warpvane.simulator.workloads.training import draw_recipe, new_run, start_training
from warpvane.simulator.world import off_kubernetes, on_kubernetes

_HEARTBEAT = Activity(45, 4, 0, 1, 0.05, 20, 0, 0.4)


def _straggler(how: str, case: Case) -> Script:
    """A rank with more to do is the busiest. One that is starved of input sleeps while the others spin."""
    group, gpus, lasts_s = case.group, case.gpus, case.group.minutes(25, 50)
    run = start_training(
        group, draw_recipe(group, case.rng.choice(("power-capped", "dense", "model-parallel")))
    )
    yield from case.wait(lasts_s, run)
    slow, pace = group.one_gpu(), case.rng.uniform(0.4, 0.75)
    case.begin(run.workload, 100 * (1 - pace), "% of speed lost", slow)
    gpus.duty[run.slots] = pace
    if how == "starved":
        gpus.spins[slow] = 0
    else:
        gpus.duty[slow], gpus.spins[run.slots] = 1, how == "spinning"
    yield lasts_s
    gpus.duty[run.slots] = gpus.spins[run.slots] = 1
    case.end()
    yield group.minutes(10, 30)
    run.end()


def _unused_gpus(case: Case) -> Script:
    group, lasts_s = case.group, case.group.minutes(45, 55)
    yield from case.wait(lasts_s)
    recipe, used = draw_recipe(group), case.rng.choice((1, len(group.slots) // 2))
    run = new_run(group, recipe, more=f"on only {used} of its GPUs").start()
    case.begin(run.workload, gpus=run.slots[used:])
    run.take_memory(np.where(np.arange(len(run.slots)) < used, recipe.memory, 0))
    yield MINUTE_S
    run.do(run.work, run.slots[:used])
    yield lasts_s
    run.end()
    case.end()


def _uneven_replicas(overloaded: bool, case: Case) -> Script:
    service, lasts_s = Service(case.group, peak=0.45 if overloaded else 0.7, swing=0.2).start(), 3000
    yield from case.wait(lasts_s)
    odd = case.rng.randrange(len(service.skew))
    times = case.rng.uniform(2.2, 4) if overloaded else case.rng.uniform(0.1, 0.35)
    case.begin(service.workload, max(times, 1 / times), "times apart", case.group.slots[[odd]])
    service.skew[odd] = times
    service.skew /= service.skew.mean()
    yield lasts_s
    service.stop()
    case.end()


def _idle(how: str, case: Case) -> Script:
    group, lasts_s = case.group, case.group.minutes(45, 70)
    if how in ("never used", "only loaded"):
        yield from case.wait(lasts_s)
        run = Run(group, group.workload("notebook", "interactive", "a forgotten session")).start()
        if how == "only loaded":
            run.take_memory(case.rng.uniform(0.1, 0.9))
    else:
        run = start_training(group)
        yield from case.wait(lasts_s, run)
        run.halt()
        run.do(IDLE)
    case.begin(run.workload, len(run.slots), "GPUs", run.slots)
    if how == "heartbeat":
        run.spawn(_beat(run, group.minutes(2, 10)))
    yield lasts_s
    run.end()
    case.end()


def _beat(run: Run, every_s: float) -> Script:
    while True:
        yield every_s
        run.do(_HEARTBEAT)
        yield run.group.rng.uniform(1, 5)
        run.do(IDLE)


def _underused(burst: float, case: Case) -> Script:
    group, lasts_s, busy_share = case.group, case.group.minutes(150, 170), case.rng.uniform(0.06, 0.16)
    yield from case.wait(lasts_s)
    run = Run(group, group.workload("train", "training", "training that is starved of data")).start()
    case.begin(run.workload, 100 * busy_share, "% utilisation")
    work = Activity(
        100 * busy_share, 70 * busy_share, 25 * busy_share, 30 * busy_share, 0.7 * busy_share, 300, 0, burst
    )
    run.spawn(steadily(run, work, case.rng.uniform(0.15, 0.6)))
    yield lasts_s
    run.end()
    case.end()


def _sparsely_used(case: Case) -> Script:
    lasts_s, mean_pct = case.group.minutes(150, 170), case.rng.uniform(*SPARSE_MEAN_PCT)
    yield from case.wait(lasts_s)
    run = start_sparse_job(case.group, mean_pct)
    case.begin(run.workload, mean_pct, "% utilisation")
    yield lasts_s
    run.end()
    case.end()


def _crash_loop(how: str, case: Case) -> Script:
    group, recipe, lasts_s = case.group, draw_recipe(case.group), case.group.minutes(45, 60)
    yield from case.wait(lasts_s + 600)
    run, lives_s = new_run(group, recipe).start(), group.minutes(1, 5)
    code, reason = (137, "OOMKilled") if how == "out of memory" else (1, "Error")
    until_s, crashes = group.now_s + lasts_s, 0
    while group.now_s < until_s:
        yield 15
        run.take_memory(recipe.memory)
        yield lives_s / 2
        run.do(recipe.work)
        yield lives_s / 2 * case.rng.uniform(0.8, 1.2)
        if not crashes:
            case.begin(run.workload, lives_s / MINUTE_S, "minutes to each crash")
        crashes += 1
        if how == "new pods":
            run.end(code)
            yield 20
            run = Run(group, run.workload).start()
            continue
        run.exit()
        run.change_pods(reason="CrashLoopBackOff", exit_code=code, exit_reason=reason)
        yield min(5 * 2**crashes, 300) if case.world.kubernetes.present else 20
        run.change_pods(reason="", restarts=crashes)
    run.end(code, reason)
    case.end()


def _hotspot(piled_gpus: int, case: Case) -> Script:
    group, lasts_s, demand = case.group, case.group.minutes(80, 100), case.rng.uniform(1.5, 3)
    sharing.offer_time_slices(group)
    yield from case.wait(lasts_s)
    piled = group.slots[:piled_gpus]
    case.begin(None, demand, "times the GPU's time wanted", piled)
    for slot in piled:
        part = group.part(np.array([slot]))
        case.world.timeline.spawn(sharing.share_by_time(part, sharing.REPLICAS, demand, lasts_s))
    yield lasts_s + 2 * MINUTE_S
    case.end()
    yield from sharing.light_sharers(group.part(group.slots[:1]))


def variants() -> Iterator[Variant]:
    uneven = partial(variant, "imbalance")
    yield uneven("busiest rank, peers spin", partial(_straggler, "spinning"), nodes=(1, 1, 2))
    yield uneven("busiest rank, peers sleep", partial(_straggler, "sleeping"), gpus=(4,))
    yield uneven("starved rank", partial(_straggler, "starved"), nodes=(1, 1, 2))
    yield uneven("unused GPUs", _unused_gpus, ("idle_holding",), gpus=(4,))
    yield uneven("overloaded replica", partial(_uneven_replicas, True), gpus=(4,))
    yield uneven("neglected replica", partial(_uneven_replicas, False), gpus=(4,))

    for how in ("after work", "heartbeat", "never used", "only loaded"):
        yield variant("idle_holding", how, partial(_idle, how), least_hours=2, gpus=(1, 2, 4))
    underused = partial(variant, "underutilized", least_hours=3.2, gpus=(1, 2, 4))
    for how, burst in (("steady", 0.2), ("bursty", 0.8)):
        yield underused(how, partial(_underused, burst))
    yield underused("sparse bursts", _sparsely_used)

    crash = partial(variant, "crash_loop", least_hours=2, gpus=(1, 2, 4))
    for how in ("back-off", "out of memory", "new pods"):
        yield crash(how, partial(_crash_loop, how), needs=on_kubernetes)
    yield crash(
        "processes restart in one allocation",
        partial(_crash_loop, "processes"),
        needs=off_kubernetes,
        suits=lambda kit: kit.has_processes,
    )
    pile = partial(variant, "hotspot", least_hours=2.3, needs=on_kubernetes, own_pool=True)
    yield pile("two GPUs of a node", partial(_hotspot, 2))
    yield pile("four GPUs of two nodes", partial(_hotspot, 4), nodes=(2,))
