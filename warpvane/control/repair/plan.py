"""Decides which nodes to take out for repair. It changes nothing."""

from collections.abc import Sequence
from datetime import timedelta

from schemas.text import counted
from sinks.database.repair_log import Repair, RepairFault
from sinks.incidents.faults import is_drill
from warpvane.control.hardware_faults import NodeFault
from warpvane.control.node_guards import (
    OutOfService,
    is_actionable,
    is_known_by,
    why_another_machine,
)
from warpvane.control.notices import clock
from warpvane.control.printing import Note
from warpvane.control.repair.remedies import repairable
from warpvane.control.repair.scheduler import ScheduledNode
from warpvane.control.repair.snapshot import RepairSnapshot
from warpvane.settings.all import Settings

# A roll-out can break nodes too slowly for their alerts to be grouped.
_SPREADS_WITHIN = timedelta(hours=1)


def why_fleet_wide(snapshot: RepairSnapshot, settings: Settings, faults: Sequence[RepairFault]) -> str:
    """Repairing nodes one by one doesn't mend a driver, a power feed or a switch that they share."""
    by_id = {each.id: each for each in snapshot.incidents}
    for own in filter(None, (by_id.get(each.incident_id) for each in faults)):
        alert_id = own.caused_by if own.link == "same_fault" else own.id
        nodes = {
            node
            for node, theirs in snapshot.open_faults.items()
            for each in theirs
            if not is_drill(each.incident)
            if (each.incident.link == "same_fault" and each.incident.caused_by == alert_id)
            or each.incident.id == alert_id
            or (
                (each.incident.kind, each.incident.cause) == (own.kind, own.cause)
                and abs(each.known_at - (own.returned_at or own.opened_at)) <= _SPREADS_WITHIN
            )
        }
        if len(nodes) >= settings.detection.fleet_wide_nodes:
            return f"{len(nodes)} nodes have the same fault, so its cause is likely to be one that they share"
    return ""


class Planner:
    def __init__(self, snapshot: RepairSnapshot, settings: Settings) -> None:
        self.repairs: list[Repair] = []
        self.spared: list[Note] = []
        self._snapshot, self._all_settings, self._settings = snapshot, settings, settings.repair
        self._reporting = snapshot.reporting_nodes()
        self._held = {each.action.scheduler_name for each in snapshot.under_way}
        self._out = OutOfService(
            {name: node.pools for name, node in snapshot.nodes.items()},
            self._held.union(name for name, node in snapshot.nodes.items() if node.is_out),
        )

    def run(self) -> None:
        actionable = {
            name: found
            for name, faults in self._snapshot.open_faults.items()
            if (found := list(filter(is_actionable, faults)))
        }
        for name in sorted(actionable, key=lambda name: (min(f.known_at for f in actionable[name]), name)):
            node = self._snapshot.scheduled(name)
            if node is None:
                self.spared.append(Note(f"node {name}", "its scheduler has no node of that name"))
            if node is None or node.name in self._held:
                continue
            faults = repairable(actionable[name])
            ids = {each.incident_id for each in faults}
            grounds = [each for each in actionable[name] if each.incident.id in ids]
            if why := (
                node.protection
                or ("" if faults else "no reset, reboot or replacement is known to mend its fault")
                or self._why_not_ours(name, node, grounds)
                or why_fleet_wide(self._snapshot, self._all_settings, faults)
                or self._why_not_yet(name, node, grounds)
            ):
                self.spared.append(Note(f"node {name}", why))
            else:
                self._out.take(node.name)
                self.repairs.append(self._repair(name, node, faults))

    def _why_not_ours(self, name: str, node: ScheduledNode, faults: list[NodeFault]) -> str:
        snapshot = self._snapshot
        if why := why_another_machine(snapshot.stored_nodes.get(name), node.uid, node.joined_at, faults):
            return why
        if not is_free_to_take(snapshot, node):
            return f"it is {node.closed_how}, and stays so"
        for past in snapshot.journal.states:
            if past.action.node == name and past.step == "released" and is_known_by(faults, past.at):
                return f"it was left to people at {clock(past.at)}, and has had no new fault since"
        return ""

    def _why_not_yet(self, name: str, node: ScheduledNode, faults: list[NodeFault]) -> str:
        settings = self._settings
        if name not in self._reporting:
            return "its readings are stale, so it may have been repaired"
        # By the readings' time, since only they can show the fault on other nodes.
        due_at = min(each.known_at for each in faults) + timedelta(seconds=settings.wait_s)
        if self._snapshot.measured_until < due_at or all(f.incident.link == "gathering" for f in faults):
            return "its fault is too new to tell whether other nodes have it too"
        if over := self._out.over_cap(node.name, settings.out_pct, always_allowed=1):
            pool, out = over
            share = f"{out} of {counted(self._out.sizes[pool], 'node')}{f' of pool {pool}' if pool else ''}"
            return f"{share} would be out of service, and repair.out_pct is {settings.out_pct}"
        return ""

    def _repair(self, name: str, node: ScheduledNode, faults: tuple[RepairFault, ...]) -> Repair:
        snapshot = self._snapshot
        since = snapshot.now - timedelta(seconds=self._settings.repeat_s)
        earlier = [
            past.action.id
            for past in snapshot.journal.states
            if (past.action.node, past.action.node_uid) == (name, node.uid)
            and past.action.handed_over_at
            and past.at >= since
            and any(_is_same(old, new) for old in past.action.faults for new in faults)
        ]
        # A card that has been swapped out is listed for a while beside the new one in its slot.
        slots = {gpu.id if gpu.index is None else gpu.index for gpu in snapshot.gpus_by_node[name]}
        return Repair(
            node=name,
            scheduler_name=node.name,
            node_uid=node.uid,
            pool=next(iter(node.pools), ""),
            faults=faults,
            gpu_count=len(slots),
            repeats=earlier[-1] if earlier else "",
        )


def is_free_to_take(snapshot: RepairSnapshot, node: ScheduledNode) -> bool:
    """A node that `reclaim` cordoned is Warpvane's own to go on with."""
    return node.closed_by == "nobody" or (
        node.closed_by == "warpvane" and node.action_id in snapshot.reclaims_cordons
    )


def _is_same(old: RepairFault, new: RepairFault) -> bool:
    """On the same card, if either names one."""
    is_there = any(gpu.is_same(each) for gpu in old.gpus for each in new.gpus) or not (old.gpus or new.gpus)
    return is_there and (old.kind, old.cause) == (new.kind, new.cause)
