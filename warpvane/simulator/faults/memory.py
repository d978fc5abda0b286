"""Memory that leaks, or stays behind."""

from collections.abc import Iterator
from functools import partial

from schemas.events import Binding
from warpvane.simulator.faults.case import Case, Variant, variant
from warpvane.simulator.gpus import Slots
from warpvane.simulator.nodes import GpuProcess
from warpvane.simulator.timeline import HOUR_S, Script
from warpvane.simulator.workloads.serving import Service
from warpvane.simulator.workloads.training import draw_recipe, start_training
from warpvane.simulator.world import Workload, off_kubernetes, on_kubernetes

_LEAK_S = 85 * 60


def _grow(case: Case, workload: Workload, slots: Slots, in_steps: bool) -> Script:
    """Until the card is full, or somebody restarts it."""
    gpus, hours = case.gpus, 1.3 * (11.5 / 1.3) ** case.rng.random()
    free_mib = case.group.kit.model.memory_mib - gpus.memory_mib[slots].max()
    step_s = case.group.minutes(3, 15) if in_steps else 10
    case.begin(workload, hours, "hours to fill the card", slots)
    for _ in range(int(min(_LEAK_S, hours * HOUR_S) / step_s)):
        gpus.leaked_mib[slots] += free_mib * step_s / (hours * HOUR_S) * case.rng.uniform(0.8, 1.2)
        yield step_s
    case.end()


def _leaking_job(one_rank: bool, in_steps: bool, case: Case) -> Script:
    run = start_training(case.group, draw_recipe(case.group, most_memory=0.6))
    yield from case.wait(_LEAK_S, run)
    yield from _grow(case, run.workload, case.group.one_gpu() if one_rank else run.slots, in_steps)
    run.end(1)


def _leaking_replica(case: Case) -> Script:
    service = Service(case.group, preallocates=False).start()
    yield from case.wait(_LEAK_S)
    yield from _grow(case, service.workload, case.group.one_gpu(), in_steps=False)
    service.stop()


def _left_behind(orphan: bool, case: Case) -> Script:
    group, gpus, run = case.group, case.gpus, start_training(case.group)
    (node,), lasts_s, gpu = group.nodes, group.minutes(45, 60), group.one_gpu()
    yield from case.wait(lasts_s, run)
    index, held_mib = int(gpu[0]) - node.first_slot, gpus.memory_mib[gpu].item()
    run.end(137)
    case.begin(run.workload, held_mib / 1024, "GiB", gpu)
    gpus.memory_mib[gpu] = held_mib
    # A collector reports whatever allocation it can find: the dead pod's, or with no kubelet, a nameless one.
    key, ids, program = f"left-{run.id}", (node.ids[index],), run.workload.name[:15]
    if orphan:
        node.processes[key] = [GpuProcess(index, 1999, program)]
        node.bindings[key] = Binding(run.pod_uid(0), ids, program, pod_uid=run.pod_uid(0))
    elif not case.world.kubernetes.present:
        node.bindings[key] = Binding(f"{node.name}/{ids[0]}", ids)
    yield lasts_s
    node.processes.pop(key, None)
    node.bindings.pop(key, None)
    gpus.memory_mib[gpu], node.changed = 0, True
    case.end()


def variants() -> Iterator[Variant]:
    leak = partial(variant, "memory_leak", least_hours=2)
    for shape, in_steps in (("smooth", False), ("steps", True)):
        yield leak(f"{shape}, all ranks", partial(_leaking_job, False, in_steps))
        yield leak(f"{shape}, one rank", partial(_leaking_job, True, in_steps), gpus=(1, 4))
    yield leak("smooth, one replica", _leaking_replica, gpus=(1, 2))

    left = partial(variant, "memory_left_behind", least_hours=1.7, gpus=(1, 2))
    yield left("no process", partial(_left_behind, False), needs=on_kubernetes)
    yield left(
        "the dead pod's process",
        partial(_left_behind, True),
        ("idle_holding",),
        needs=on_kubernetes,
        suits=lambda kit: kit.has_processes,
    )
    yield left(
        "an unnamed holder",
        partial(_left_behind, False),
        ("idle_holding",),
        needs=off_kubernetes,
    )
