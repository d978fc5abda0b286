"""GPUs that several workloads share: MIG and time-slicing."""

import numpy as np

from schemas.events import Slice
from warpvane.simulator.gpus import IDLE, Activity
from warpvane.simulator.kubernetes import GPU_RESOURCE
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.world import Lane

REPLICAS = 4
FULL = np.array(Activity(100, 65, 22, 40, 0.7, 900, 0, 0))
# Compute slices of seven, and eighths of the memory.
_MIG_PROFILES = (("3g.40gb", 3, 4), ("2g.20gb", 2, 2), ("1g.10gb", 1, 1), ("1g.10gb", 1, 1))


def _tenant(lane: Lane, about: str, share: float, part: float, resource: str = GPU_RESOURCE) -> Run:
    run = Run(lane, lane.workload("shared", "inference", about), share, resource).start()
    lane.note_light(run.workload)
    run.launch(lane.slots, part)
    return run


def offer_time_slices(lane: Lane) -> None:
    for node in lane.nodes:
        advertised = {GPU_RESOURCE: len(node.slots) * REPLICAS}
        lane.world.kubernetes.change_node(node, sharing="time_slicing", advertised=advertised)


def share_by_time(lane: Lane, tenants: int, demand: float, for_s: float) -> Script:
    """One GPU's sharers, who together want this much of its time. Above 1 they contend."""
    gpus, slot, until_s = lane.world.gpus, lane.slots[0], lane.now_s + for_s
    about = f"one of {tenants} that share a GPU by time, and together want {demand:.0%} of it"
    runs = [_tenant(lane, about, 1 / REPLICAS, 1 / tenants) for _ in range(tenants)]
    gpus.memory_mib[slot] = tenants * lane.rng.uniform(0.1, 0.22) * lane.kit.model.memory_mib
    gpus.activity[:, slot] = (*FULL[:-1], 0.15)
    while lane.now_s < until_s:
        gpus.traffic[slot] = demand * lane.rng.uniform(0.8, 1.2)
        yield 2 * MINUTE_S
    for run in runs:
        run.delete()
    gpus.activity[:, slot], gpus.memory_mib[slot], gpus.traffic[slot] = IDLE, 0, 1


def light_tenants(lane: Lane) -> Script:
    while True:
        tenants = lane.rng.randint(1, REPLICAS)
        yield from share_by_time(lane, tenants, tenants * lane.rng.uniform(0.1, 0.16), lane.minutes(90, 900))
        yield lane.minutes(1, 20)


def time_sliced_node(lane: Lane) -> Script:
    """Packed onto some GPUs with the rest free, but with room for all."""
    offer_time_slices(lane)
    for slot in lane.slots[: lane.rng.randint(1, len(lane.slots))]:
        lane.world.timeline.spawn(light_tenants(lane.part(np.array([slot]))))
    yield 0


def mig_node(lane: Lane) -> Script:
    (node,), gpus, rng = lane.nodes, lane.world.gpus, lane.rng
    advertised: dict[str, float] = {}
    # Each slice's GPU, instance, profile, share, memory and typical utilisation.
    layout = []
    for index, slot in enumerate(lane.slots):
        for instance, (profile, compute, eighths) in enumerate(_MIG_PROFILES, 1):
            resource, held = f"nvidia.com/mig-{profile}", instance == 1 or rng.random() < 0.7
            advertised[resource] = advertised.get(resource, 0) + 1
            total_mib = lane.kit.model.memory_mib * eighths // 8
            used_mib = int(total_mib * rng.uniform(0.3, 0.9)) if held else 0
            if held:
                _tenant(
                    lane.part(np.array([slot])), f"on a {profile} slice", compute / 7, eighths / 8, resource
                )
            gpus.memory_mib[slot] += used_mib
            layout.append(
                (index, instance, profile, compute / 7, used_mib, total_mib, held * rng.uniform(25, 80))
            )
    lane.world.kubernetes.change_node(node, sharing="mig", advertised=advertised)
    while True:
        slices, busiest_pct, whole = [], np.zeros(len(lane.slots)), np.zeros(len(lane.slots))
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
        gpus.activity[:, lane.slots] = FULL[:, None] * whole
        gpus.activity[0, lane.slots] = busiest_pct
        yield 2 * MINUTE_S
