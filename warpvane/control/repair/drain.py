"""Decides which of a node's work must go now. It changes nothing."""

from typing import NamedTuple

from schemas.incidents import GpuRef
from sinks.database.repair_log import Repair
from warpvane.control.live_objects import STUCK_AFTER
from warpvane.control.repair.scheduler import Work
from warpvane.control.repair.snapshot import RepairSnapshot


class Drain(NamedTuple):
    # All that is still on the node, apart from what is stuck in leaving it.
    remaining: list[Work]
    # What must go now, and why.
    due: list[tuple[Work, str]]


def plan_drain(snapshot: RepairSnapshot, repair: Repair, work: list[Work], is_overdue: bool) -> Drain:
    # A process on a GPU that has fallen off the bus often can't be killed, and only the remedy frees it.
    remaining = [
        each for each in work if not (each.leaves_at and snapshot.now > each.leaves_at + STUCK_AFTER)
    ]
    staying = [each for each in remaining if not each.leaves_at]
    is_broken = _on_broken_gpus(snapshot, repair, staying)
    is_awaited = any(each.may_finish for each in remaining)
    due = []
    for each in staying:
        if each.id in is_broken:
            due.append((each, "it is on a broken GPU"))
        elif is_overdue and each.may_finish:
            due.append((each, "it hadn't finished by the deadline"))
        elif not is_awaited:
            due.append((each, "it has nothing to finish, and the rest has gone"))
    return Drain(remaining, due)


def _on_broken_gpus(snapshot: RepairSnapshot, repair: Repair, work: list[Work]) -> set[str]:
    faults = [each for each in repair.faults if each.breaks_work]
    if any(not each.gpus for each in faults):
        return {each.id for each in work if each.holds_gpus}
    allocations = [
        allocated
        for gpu in snapshot.gpus_by_node[repair.node]
        if any(GpuRef(gpu.node, gpu.index, gpu.id).is_same(ref) for each in faults for ref in each.gpus)
        for allocated in gpu.allocations
    ]
    # A run can't go on without one of its ranks, so its other pods on the node go too.
    runs, pods = {each.run for each in allocations}, {f"{each.namespace}/{each.pod}" for each in allocations}
    stored = snapshot.stored_pods
    return {
        each.id
        for each in work
        if each.name in pods or (stored[each.id].run if each.id in stored else each.run) in runs - {""}
    }
