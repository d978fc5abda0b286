"""A MIG node whose slices stay empty, idle, running, warm or contended."""

from collections import Counter
from dataclasses import replace

import numpy as np

from schemas.events import Slice
from warpvane.simulator.demo_fleet.assigned_groups import AssignedGroup
from warpvane.simulator.demo_fleet.plan import MIG_LAYOUT, MigSlice
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.sharing import FULL

# The least and the most SM activity.
LEVELS_PCT = {
    "empty": (0, 0),
    "idle": (0, 0),
    "running": (30, 75),
    "warm": (87, 92),
    "contended": (96.5, 99.5),
}
_STEP_S = 30


def _occupy(group: AssignedGroup, index: int, instance: int, piece: MigSlice) -> int:
    """Returns the memory that the slice's process takes, in MiB."""
    if piece.state == "empty":
        return 0
    own = replace(group.part(group.slots[[index]]), assignment=piece.assignment)
    run = Run(own, own.workload("serve", "inference", ""), piece.share, piece.resource, instance).start()
    run.launch(own.slots, piece.memory_share)
    used_mib = int(group.kit.model.memory_mib * piece.memory_share * group.rng.uniform(0.4, 0.85))
    group.world.gpus.memory_mib[own.slots] += used_mib
    return used_mib


def mig_node(group: AssignedGroup) -> Script:
    (node,), gpus, rng = group.nodes, group.world.gpus, group.rng
    pieces = [(index, *each) for index, own in enumerate(MIG_LAYOUT) for each in enumerate(own, 1)]
    advertised = Counter(piece.resource for *_, piece in pieces)
    group.world.kubernetes.change_node(node, sharing="mig", advertised=dict(advertised))
    used_mib = [_occupy(group, *each) for each in pieces]
    least, most = np.array([LEVELS_PCT[piece.state] for *_, piece in pieces]).T
    # Where each is in its range.
    places = np.array([rng.random() for _ in pieces])
    while True:
        places = (places + np.array([rng.gauss(0, 0.08) for _ in pieces])).clip(0, 1)
        levels_pct = (least + places * (most - least)).round(2).tolist()
        slices, busiest_pct, whole = [], np.zeros(len(group.slots)), np.zeros(len(group.slots))
        for (index, instance, piece), level_pct, own_mib in zip(pieces, levels_pct, used_mib, strict=True):
            metrics = {
                "memory_used_mib": own_mib,
                "memory_total_mib": int(group.kit.model.memory_mib * piece.memory_share),
                "engine_activity_pct": min(round(1.02 * level_pct, 2), 100),
                "sm_activity_pct": level_pct,
            }
            slices.append(Slice(node.ids[index], instance, piece.share, piece.profile, (), metrics))
            busiest_pct[index] = max(busiest_pct[index], level_pct)
            whole[index] += piece.share * level_pct / 100
        node.slices = tuple(slices)
        gpus.activity[:, group.slots] = FULL[:, None] * whole
        gpus.activity[0, group.slots] = busiest_pct
        yield _STEP_S
