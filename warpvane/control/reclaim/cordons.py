"""Decides which nodes to cordon. It changes nothing."""

from datetime import timedelta

from schemas.text import counted
from sinks.database.reclaim_log import Cordon
from sinks.database.repair_log import RepairEntry
from warpvane.control.hardware_faults import NodeFault, hardware_faults
from warpvane.control.node_guards import OutOfService, is_actionable, is_known_by, why_another_machine
from warpvane.control.notices import clock
from warpvane.control.printing import Note
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.control.reclaim.plan import HOUR, Review
from warpvane.control.reclaim.settings import ReclaimSettings

# The cap is on all of a cluster's GPU nodes together.
_FLEET = "fleet"


class CordonPlanner:
    def __init__(self, snapshot: ClusterSnapshot, settings: ReclaimSettings) -> None:
        self.cordons: list[Cordon] = []
        self.reviews: list[Review] = []
        self.spared: list[Note] = []
        self._snapshot, self._settings = snapshot, settings
        self._past = [(e, e.action) for e in snapshot.journal.states if isinstance(e.action, Cordon)]
        self._faults = {
            node: critical
            for node, faults in hardware_faults(snapshot.incidents).items()
            if (critical := [each for each in faults if each.blame == "hardware" and is_actionable(each)])
        }
        self._reporting = snapshot.reporting_nodes()
        fleet = {name: node for name, node in snapshot.nodes.items() if name in snapshot.stored_nodes}
        out = (name for name, node in fleet.items() if not node.is_open)
        self._out = OutOfService(dict.fromkeys(fleet, (_FLEET,)), out)
        self._last_hour = sum(
            bool(each.acted_at and each.acted_at > snapshot.now - HOUR) for _, each in self._past
        )

    def run(self) -> None:
        going_on = set()
        for entry, cordon in self._past:
            if not entry.is_last:
                going_on.add(cordon.node)
            if entry.step in ("warned", "told"):
                why = self._why_withdrawn(cordon) or self._take(cordon.node)
                self.reviews.append(Review(entry, None if why else cordon, why))
        if not self._settings.cordon:
            return
        oldest_first = sorted(self._faults.items(), key=lambda each: (each[1][0].incident.opened_at, each[0]))
        for name, faults in oldest_first:
            node = self._snapshot.nodes.get(name)
            if node is None or node.is_cordoned or name in going_on:
                continue
            ids = tuple(dict.fromkeys(each.incident.id for each in faults))
            cordon = Cordon(node=name, node_uid=node.uid, incident_ids=ids, fault=faults[0].summary)
            if why := self._why_withdrawn(cordon) or self._why_not_again(cordon) or self._take(name):
                self.spared.append(Note(f"node {name}", why))
            else:
                self.cordons.append(cordon)

    def _why_withdrawn(self, cordon: Cordon) -> str:
        snapshot, name = self._snapshot, cordon.node
        node, stored = snapshot.nodes.get(name), snapshot.stored_nodes.get(name)
        faults = [each for each in self._faults.get(name, ()) if each.incident.id in cordon.incident_ids]
        if not self._settings.cordon:
            return "reclaim.cordon is off"
        if not faults:
            return "its incident has ended"
        if node is None or node.uid != cordon.node_uid:
            return "it is not the node that the database knows by that name"
        if why := why_another_machine(stored, node.uid, node.joined_at, faults):
            return why
        if node.is_cordoned:
            return "it is cordoned already"
        if node.protection:
            return node.protection
        if any(_has_dealt_with(each, faults) for each in snapshot.repairs if each.action.node == name):
            return "`warpvane repair` has taken it out for this fault"
        if name not in self._reporting:
            return "its readings are stale, so it may have been repaired"
        return ""

    def _why_not_again(self, cordon: Cordon) -> str:
        for entry, past in self._past:
            until = entry.at + timedelta(seconds=self._settings.cooldown_s)
            if past.node != cordon.node:
                continue
            is_same = set(cordon.incident_ids) <= set(past.incident_ids)
            # An incident that reopens keeps its id, but whoever uncordoned the node hadn't seen it return.
            returns = (each.incident.returned_at for each in self._faults[cordon.node])
            if entry.step == "cordoned" and is_same and not any(at and at > entry.at for at in returns):
                return "someone has uncordoned it since it was cordoned for this fault"
            if until > self._snapshot.now:
                return f"it is in its cool-down until {clock(until)}"
        return ""

    def _take(self, name: str) -> str:
        """Counts the node against the caps, or says which cap is reached."""
        settings = self._settings
        if over := self._out.over_cap(name, settings.cordoned_pct):
            share = f"{over[1]} of {counted(self._out.sizes[_FLEET], 'GPU node')}"
            return f"{share} would be out of service, and reclaim.cordoned_pct is {settings.cordoned_pct}"
        if self._last_hour >= settings.cordons_per_hour:
            return f"reclaim.cordons_per_hour, {settings.cordons_per_hour}, is used up"
        self._out.take(name)
        self._last_hour += 1
        return ""


def _has_dealt_with(repair: RepairEntry, faults: list[NodeFault]) -> bool:
    """Whoever takes a node back from `repair` must not find it cordoned again for what they knew of."""
    return not repair.is_last or (repair.step == "released" and is_known_by(faults, repair.at))
