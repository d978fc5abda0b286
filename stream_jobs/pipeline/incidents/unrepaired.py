"""Finds the faults that a node still has when it is put back in service.

An open incident is not always proof. Most stay open for a while after their trouble has gone, and a node may
be uncordoned before its first readings since a reboot. So each waits for the evidence that its kind can give.
"""

from collections.abc import Collection, Iterator
from datetime import datetime

from msgspec.structs import replace

from detectors.cluster import find_gpu, is_replaced
from detectors.hardware.unlisted import is_unlisted
from detectors.hardware.unseen_repairs import ends_with_time, ends_with_work
from detectors.hardware.xid.recovery import has_rebooted
from detectors.registry import BY_KIND
from detectors.window import Window
from schemas.cluster import PAUSED_PROBLEMS, ClusterNode
from schemas.incidents import Incident
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.fleet.node_status import BOOTING
from stream_jobs.pipeline.fleet.service_returns import ServiceReturn
from stream_jobs.pipeline.fleet.state import Node
from stream_jobs.pipeline.incidents.correlation import is_drill
from stream_jobs.pipeline.incidents.faults import as_fault, serious_on
from stream_jobs.pipeline.incidents.index import Index, causes_first

# A node that has missed more may be rebooting, and has yet to say so.
_MISSED_SAMPLES = 3


class Unrepaired:
    def __init__(self, model: ClusterModel, index: Index) -> None:
        self._model, self._returns, self._index = model, model.status.returns, index

    def note_change(self, before: ClusterNode, after: ClusterNode, at_ms: int) -> bool:
        """Returns whether the node has just been put back with open incidents."""
        if after.is_closed or not before.is_closed:
            return False
        if ids := [each.id for each in self._open_on(after.name)]:
            self._returns.by_node[after.name] = ServiceReturn(at_ms, ids)
        return bool(ids)

    def awaited(self, window: Window) -> Iterator[Incident]:
        """The incidents whose detectors should say whether they still see the trouble."""
        for name, found in self._returns.by_node.items():
            if self._is_since_return(window, name):
                yield from (each for each in self._open_on(name) if each.id in found.incident_ids)

    def _is_since_return(self, window: Window, name: str) -> bool:
        """An earlier window may show a fault that was repaired just before the return."""
        node, back_ms = self._model.fleet.nodes.get(name), self._returns.by_node[name].at_ms
        return not (node and any(window.readings.first_ms[gpu.slot] < back_ms for gpu in node.gpus.values()))

    def take(self, seen: Collection[str], window: Window | None, at_ms: int) -> Iterator[tuple[str, str]]:
        """Each incident that is now known to be still there, with its node. `seen` had a sign just now."""
        for name, found in sorted(self._returns.by_node.items()):
            node, listed = self._model.fleet.nodes.get(name), self._model.cache.node(name)
            waiting = [each for each in self._open_on(name) if each.id in found.incident_ids]
            proven: set[str] = set()
            # A symptom that can be seen says more than a cause that may have been repaired.
            certain: set[str] = set()
            for own in (
                sorted(waiting, key=causes_first) if node and listed and listed.state == "ready" else ()
            ):
                assert node
                if own.link == "symptom" and own.caused_by in certain:
                    # Its cause's message says it all.
                    proven.add(own.id)
                elif self._is_still_there(own, node, own.id in seen, window, at_ms):
                    proven.add(own.id)
                    if not all(ends_with_work(own, each) for each in serious_on(own, name)):
                        certain.add(own.id)
                    yield own.id, name
            found.incident_ids = [each.id for each in waiting if each.id not in proven]
            if not (found.incident_ids and listed) or listed.is_closed:
                del self._returns.by_node[name]

    def _open_on(self, name: str) -> list[Incident]:
        return [
            own
            for own in self._index.hardware_on(name)
            if not (is_drill(own) or all(ends_with_time(own, each) for each in serious_on(own, name)))
        ]

    def _is_still_there(
        self, own: Incident, node: Node, is_seen: bool, window: Window | None, at_ms: int
    ) -> bool:
        status, detector = self._model.status, BY_KIND[own.kind]
        is_read = window is not None and any(
            window.readings.was_read[gpu.slot] and window.readings.first_ms[gpu.slot] >= (node.booted_ms or 0)
            for gpu in node.gpus.values()
        )
        # Once the driver reads some GPUs, a boot no longer explains why another is broken.
        reason = status.mute_reason(node.name, own, at_ms)
        if reason and not (reason == BOOTING and is_read and detector.breaks_gpus):
            return False
        is_current = window is not None and self._is_since_return(window, node.name)
        if (is_seen and is_current) or node.has_only_a_log:
            return True
        if not (detector.is_persistent or is_unlisted(own) or _has_missing_gpu(own, node)):
            return False
        if node.gpus and any(ends_with_work(own, each) for each in serious_on(own, node.name)):
            # The readings may yet show a reset.
            return is_read and is_current
        if has_rebooted(own, node):
            return is_read
        return is_read or self._is_reporting(node, at_ms)

    def _is_reporting(self, node: Node, at_ms: int) -> bool:
        last = node.last_samples
        is_paused = any(each.kind in PAUSED_PROBLEMS for each in self._model.cache.problems(node.name))
        is_heard = last.arrived_ms is not None and at_ms - last.arrived_ms <= _MISSED_SAMPLES * last.apart_ms
        return is_heard and not is_paused


def _has_missing_gpu(own: Incident, node: Node) -> bool:
    """A GPU that has been gone for a day is in no window any more."""
    gone = (not (find_gpu(node, ref) or is_replaced(node, ref)) for ref in own.faulty_gpus)
    return BY_KIND[own.kind].breaks_gpus and any(gone)


def back_in_service(own: Incident, node: str, at: datetime) -> Incident:
    """The incident with its faults on that node marked as calling for a message now."""
    own = replace(own, faults=own.faults or (as_fault(own, None),))
    there = serious_on(own, node)
    faults = (
        replace(each, raised_at=at, back_in_service_at=at, may_be_repaired=ends_with_work(own, each))
        if each in there
        else each
        for each in own.faults
    )
    return replace(own, faults=tuple(faults))
