"""GPUs that several workloads share: MIG and time-slicing."""

import numpy as np

from schemas.events import Slice
from warpvane.simulator.gpus import IDLE, Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.world import GpuGroup

REPLICAS = 4
FULL = np.array(Activity(100, 65, 22, 40, 0.7, 900, 0, 0))
# Compute slices of seven, and eighths of the memory.
_MIG_PROFILES = (("3g.40gb", 3, 4), ("2g.20gb", 2, 2), ("1g.10gb", 1, 1), ("1g.10gb", 1, 1))


def _sharer(group: GpuGroup, about: str, share: float, part: float, resource: str = "") -> Run:
    run = Run(group, group.workload("shared", "inference", about), share, resource).start()
    group.note_light(run.workload)
    run.launch(group.slots, part)
    return run


def offer_time_slices(group: GpuGroup) -> None:
    for node in group.nodes:
        advertised = {node.kit.vendor.resource: len(node.slots) * REPLICAS}
        group.world.kubernetes.change_node(node, sharing="time_slicing", advertised=advertised)


def share_by_time(group: GpuGroup, sharers: int, demand: float, for_s: float) -> Script:
    """One GPU's sharers, who together want this much of its time. Above 1 they contend."""
    gpus, slot, until_s = group.world.gpus, group.slots[0], group.now_s + for_s
    about = f"one of {sharers} that share a GPU by time, and together want {demand:.0%} of it"
    runs = [_sharer(group, about, 1 / REPLICAS, 1 / sharers) for _ in range(sharers)]
    gpus.memory_mib[slot] = sharers * group.rng.uniform(0.1, 0.22) * group.kit.model.memory_mib
    gpus.activity[:, slot] = (*FULL[:-1], 0.15)
    while group.now_s < until_s:
        gpus.traffic[slot] = demand * group.rng.uniform(0.8, 1.2)
        yield 2 * MINUTE_S
    for run in runs:
        run.delete()
    gpus.activity[:, slot], gpus.memory_mib[slot], gpus.traffic[slot] = IDLE, 0, 1


def light_sharers(group: GpuGroup) -> Script:
    while True:
        sharers = group.rng.randint(1, REPLICAS)
        yield from share_by_time(
            group, sharers, sharers * group.rng.uniform(0.1, 0.16), group.minutes(90, 900)
        )
        yield group.minutes(1, 20)


def time_sliced_node(group: GpuGroup) -> Script:
    """Packed onto some GPUs with the rest free, but with room for all."""
    offer_time_slices(group)
    for slot in group.slots[: group.rng.randint(1, len(group.slots))]:
        group.world.timeline.spawn(light_sharers(group.part(np.array([slot]))))
    yield 0


def mig_node(group: GpuGroup) -> Script:
    (node,), gpus, rng = group.nodes, group.world.gpus, group.rng
    advertised: dict[str, float] = {}
    # Each slice's GPU, instance, profile, share, memory and typical utilisation.
    layout = []
    for index, slot in enumerate(group.slots):
        for instance, (profile, compute, eighths) in enumerate(_MIG_PROFILES, 1):
            resource, held = f"nvidia.com/mig-{profile}", instance == 1 or rng.random() < 0.7
            advertised[resource] = advertised.get(resource, 0) + 1
            total_mib = group.kit.model.memory_mib * eighths // 8
            used_mib = int(total_mib * rng.uniform(0.3, 0.9)) if held else 0
            if held:
                _sharer(
                    group.part(np.array([slot])), f"on a {profile} slice", compute / 7, eighths / 8, resource
                )
            gpus.memory_mib[slot] += used_mib
            layout.append(
                (index, instance, profile, compute / 7, used_mib, total_mib, held * rng.uniform(25, 80))
            )
    group.world.kubernetes.change_node(node, sharing="mig", advertised=advertised)
    while True:
        slices, busiest_pct, whole = [], np.zeros(len(group.slots)), np.zeros(len(group.slots))
        for index, instance, profile, share, used_mib, total_mib, usual_pct in layout:
            level_pct = round(usual_pct * rng.uniform(0.8, 1.2), 2)
            metrics = {
                "memory_used_mib": used_mib,
                "memory_total_mib": total_mib,
                "engine_activity_pct": level_pct,
                "sm_activity_pct": round(0.65 * level_pct, 2),
            }
            slices.append(Slice(node.ids[index], instance, share, profile, (), metrics))
            busiest_pct[index] = max(busiest_pct[index], level_pct)
            whole[index] += share * level_pct / 100
        node.slices = tuple(slices)
        gpus.activity[:, group.slots] = FULL[:, None] * whole
        gpus.activity[0, group.slots] = busiest_pct
        yield 2 * MINUTE_S
