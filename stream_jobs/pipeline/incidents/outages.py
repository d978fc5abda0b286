"""Prices a broken GPU or node together with the run that it stops.

A detector of hardware counts only what is broken, and a hang takes minutes to be sure of. A run's other GPUs
stand still from the fault on, and what is broken stays so while its node reboots.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from detectors.cluster import Cluster, Gpu
from detectors.findings import by_model
from detectors.hardware.node_silent import NodeSilent
from detectors.registry import BY_KIND, KINDS
from detectors.window import Window
from detectors.workload.hang import Hang
from detectors.workload.ranks import Barriers
from schemas.clock import HOUR_MS, MINUTE_MS, to_ms
from schemas.incidents import Incident, Outage, Severity
from stream_jobs.pipeline.incidents.faults import is_hardware_fault
from stream_jobs.pipeline.incidents.index import Index, causes_first
from stream_jobs.pipeline.incidents.publisher import Publisher
from stream_jobs.pipeline.incidents.updates import summed

_KINDS = tuple(kind for kind in KINDS if BY_KIND[kind].finds_hardware_faults and BY_KIND[kind].can_stop_a_run)
_LONGEST_REBOOT_MS = 15 * MINUTE_MS
# A run's readings can show work for this long after a fault has stopped the run.
_STOPS_WITHIN_MS = 2 * MINUTE_MS


class Outages:
    def __init__(self, index: Index, publisher: Publisher, cluster: Cluster) -> None:
        self._index = index
        self._publisher = publisher
        self._cluster = cluster

    def begun(self, own: Incident) -> Incident:
        """Until samples say otherwise, a fatal fault has stopped the whole of its run."""
        if own.outage or not _is_outage(own):
            return own
        members = self._cluster.run_members(own.run) if own.run and own.blocked_gpus else ()
        return replace(own, outage=Outage(stalled_gpus=by_model(gpu.model for gpu in members)))

    def follow(self, window: Window) -> Iterator[Incident]:
        """The incidents whose outage this window changes."""
        if not self._index.by_id:
            return
        firing = [each for kind in _KINDS for each in self._index.firing(kind).values() if each.outage]
        firing.sort(key=lambda each: (bool(each.caused_by), each.opened_at, causes_first(each)))
        # A run that two faults have stopped is lost once.
        counted_runs: set[str | None] = {None}
        for own in firing:
            assert own.outage
            if self._is_counted(own, window):
                members = () if own.run in counted_runs else self._cluster.run_members(own.run or "")
                counted_runs.add(own.run)
                stalled = members if _is_stalled(own, members, window) else ()
                outage = replace(own.outage, stalled_gpus=by_model(gpu.model for gpu in stalled))
                outage = self._with_loss(own, outage, window)
            else:
                outage = replace(own.outage, stalled_gpus={})
            if outage != own.outage:
                yield replace(own, outage=outage)

    def stopped_by_hardware(self) -> dict[str, int]:
        """The runs that a fault of a GPU, a driver or a node has stopped or hung, each with its onset."""
        index, onsets_ms = self._index, dict[str, int]()
        if not index.by_id:
            return onsets_ms
        faults = (each for kind in _KINDS for each in index.firing(kind).values())
        pairs: list[tuple[Incident, Incident | None]] = []
        pairs += [(each, each) for each in faults if each.outage and each.outage.stalled_gpus]
        pairs += [(each, index.by_id.get(each.caused_by or "")) for each in index.firing(Hang.kind).values()]
        for own, cause in pairs:
            if own.run and cause and is_hardware_fault(cause):
                began_ms = to_ms(own.began_at)
                onsets_ms[own.run] = min(began_ms, onsets_ms.get(own.run, began_ms))
        return onsets_ms

    def _is_counted(self, own: Incident, window: Window) -> bool:
        """A node that stays away for longer than a reboot is priced by the incident about its silence."""
        node = self._cluster.node(own.nodes[0]) if own.nodes else None
        if not (node and node.gpus):
            return False
        if silences := self._index.firing_on(NodeSilent.kind, node.name):
            return (silences[0].caused_by or silences[0].id) == (own.caused_by or own.id)
        slot = next(iter(node.gpus.values())).slot
        return not window.end_ms - window.node_status.heard_ms[slot] > _LONGEST_REBOOT_MS

    def _with_loss(self, own: Incident, outage: Outage, window: Window) -> Outage:
        shown = self._publisher.published.get(own.id)
        if not (shown and shown.losing_gpus and _is_after_fault(own, window)):
            return outage
        # The published rate is out of date, and a run that was only presumed to stand still lost nothing.
        if shown.outage and shown.outage.stalled_gpus and not outage.stalled_gpus:
            return outage
        outage = replace(outage, most_gpus=max(outage.most_gpus, shown.blocked_gpus))
        if own.caused_by:
            return outage
        since_ms = to_ms(own.began_at)
        # Its first count goes back to the fault.
        if outage.gpu_hours or window.previous_end_ms - to_ms(own.opened_at) > 1000 * window.length_s:
            since_ms = max(since_ms, window.previous_end_ms)
        hours = min(window.end_ms - since_ms, _LONGEST_REBOOT_MS) / HOUR_MS
        lost = {model: gpus * hours for model, gpus in shown.losing_gpus.items()}
        return replace(outage, gpu_hours=summed(outage.gpu_hours, lost))


def _is_outage(own: Incident) -> bool:
    return own.kind in _KINDS and own.severity is Severity.CRITICAL


def _is_after_fault(own: Incident, window: Window) -> bool:
    """The window in which a fault comes still shows the work before it."""
    return window.end_ms - 1000 * window.length_s > to_ms(own.began_at)


def _may_be_stalled(own: Incident, window: Window) -> bool:
    """A run that has worked on after the fault stops later for reasons of its own."""
    latest_ms = to_ms(max(own.began_at, own.opened_at, own.raised_at or own.opened_at))
    return bool(own.outage and own.outage.stalled_gpus) or window.end_ms - latest_ms <= _STOPS_WITHIN_MS


def _is_stalled(own: Incident, members: Sequence[Gpu], window: Window) -> bool:
    """A broken GPU's own readings prove nothing, unless it is the run's only GPU."""
    if not (members and _may_be_stalled(own, window)):
        return False
    faulty, now = own.faulty_gpus, window.readings
    others = [gpu for gpu in members if not any(map(gpu.ref.is_same, faulty))] or members
    slots = np.array([gpu.slot for gpu in others])
    if not (_is_after_fault(own, window) and np.count_nonzero(now.working[slots] | now.idle[slots])):
        return bool(own.outage and own.outage.stalled_gpus)
    return not np.count_nonzero(now.working[slots] & ~window.of(Barriers).waiting[slots])
