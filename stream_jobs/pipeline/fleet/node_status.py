"""Keeps the detectors' view of each node in step with what its collector and scheduler say of it."""

import numpy as np

from detectors.arrays.columns import index_of
from detectors.arrays.slots import Slots
from detectors.cluster import NodeNotes
from detectors.window import NodeStatus
from schemas.cluster import (
    BLIND_PROBLEMS,
    DRIVER_PROBLEMS,
    GPU_PROBLEMS,
    PAUSED_PROBLEMS,
    SLURM_GPU,
    Closing,
    ClusterNode,
)
from schemas.events import MAX_GPUS_PER_NODE, SourceStatus
from schemas.gpu_models import assumed_power_limit_w, memory_mib, power_limit_w, temperature_limit_c
from schemas.incidents import Incident
from schemas.vendors import is_whole_gpu, vendor_of
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.service_returns import STARTS_WITHIN_MS, ServiceReturns
from stream_jobs.pipeline.fleet.state import Fleet, Gpu, Node

BOOTING = "the node is booting"
_OF_THE_DRIVER = ("gpu_lost", "logged_fault", "fabric_errors")


class NodeStatusTracker:
    """Derives all but `returns` from the nodes and the cluster cache, so only that is in a snapshot."""

    def __init__(self, fleet: Fleet, cluster_cache: ClusterCache, booting_s: int) -> None:
        self.node_status = NodeStatus()
        self.returns = ServiceReturns()
        self._fleet = fleet
        self._cluster_cache = cluster_cache
        self._booting_ms = booting_s * 1000
        self._node_slots: Slots[str] = Slots()
        self._nodes: dict[int, Node] = {}
        self._pool_slots: Slots[str] = Slots()
        self._stale: set[str] = set()
        # A relay repeats it every step.
        self.source: SourceStatus | None = None

    def touch(self, name: str) -> None:
        self._stale.add(name)

    def note_source(self, status: SourceStatus) -> None:
        if status != self.source:
            self.source = status
            self._stale.update(self._fleet.nodes)

    def _catch_up(self) -> None:
        for name in sorted(self._stale):
            if node := self._fleet.nodes.get(name):
                self._update(node)
            elif name in self._node_slots.of:
                del self._nodes[self._node_slots.of[name]]
                self._node_slots.release(name)
        if self._stale:
            self._release_empty_pools()
        self._stale.clear()

    def refresh(self) -> NodeStatus:
        self._catch_up()
        # The spare cell at the end is what a slot with no node looks up.
        heard_ms = np.full(self._node_slots.high_water + 1, np.nan)
        heard_ms[list(self._nodes)] = np.array(
            [node.last_samples.arrived_ms for node in self._nodes.values()], np.float64
        )
        self.node_status.heard_ms[:] = heard_ms[self.node_status.node]
        return self.node_status

    def _release_empty_pools(self) -> None:
        sizes = np.bincount(self.node_status.pool + 1, minlength=self._pool_slots.high_water + 1)[1:].tolist()
        for pool in [pool for pool, slot in self._pool_slots.of.items() if not sizes[slot]]:
            self._pool_slots.release(pool)

    def _update(self, node: Node) -> None:
        node_status, gpus = self.node_status, list(node.gpus.values())
        slots, listed = index_of([gpu.slot for gpu in gpus]), self._cluster_cache.node(node.name)
        problems = {(each.kind, each.gpu) for each in self._cluster_cache.problems(node.name)}
        # A problem of one GPU that the collector can't name must not be put on the GPUs that it can.
        kinds = {kind for kind, gpu in problems if not gpu and kind not in GPU_PROBLEMS}
        node_status.reset(slots)
        node_status.node[slots] = number = self._node_slots.take(node.name)
        self._nodes[number] = node
        node_status.pool[slots] = [self._pool_slots.take(self.pool_of(gpu)) for gpu in gpus]
        node_status.model_limit_c[slots] = [temperature_limit_c(gpu.model) for gpu in gpus]
        node_status.model_limit_w[slots] = [power_limit_w(gpu.model) for gpu in gpus]
        node_status.assumed_limit_w[slots] = [assumed_power_limit_w(gpu.model) for gpu in gpus]
        vendors = [vendor_of(gpu.model) for gpu in gpus]
        node_status.hot_c[slots] = [vendor.hot_c for vendor in vendors]
        node_status.driver_memory_mib[slots] = [vendor.driver_memory_mib for vendor in vendors]
        node_status.model_memory_mib[slots] = [
            gpu.info.memory_total_mib or memory_mib(gpu.model) for gpu in gpus
        ]
        if node.last_samples.arrived_ms is not None:
            node_status.interval_ms[slots] = node.last_samples.interval_ms
        node_status.bindings_known[slots] = node.bindings is not None and "bindings_unreadable" not in kinds
        node_status.sliced[slots] = bool(node.last_samples.slices) or bool(listed and listed.sharing == "mig")
        for gpu in gpus:
            own = kinds | {kind for kind, named in problems if named == gpu.info.id}
            node_status.gone[gpu.slot] = gpu.dropped_ms is not None or not own.isdisjoint(GPU_PROBLEMS)
            node_status.ended_gone[gpu.slot] = ended = (
                node_status.gone[gpu.slot] and ("stopped", gpu.info.id) in problems
            )
            node_status.paused[gpu.slot] = not (ended or own.isdisjoint(PAUSED_PROBLEMS))
        node_status.stopped[slots] = "stopped" in kinds
        node_status.driver_down[slots] = not kinds.isdisjoint(DRIVER_PROBLEMS)
        node_status.exporter_down[slots] = not kinds.isdisjoint(BLIND_PROBLEMS)
        node_status.is_relayed[slots] = node.is_relayed
        node_status.source_down[slots] = node.is_relayed and bool(self.source and self.source.problem)
        if listed:
            node_status.ready[slots], node_status.closed[slots] = (
                listed.state == "ready",
                listed.state != "ready",
            )
            node_status.cordoned[slots] = listed.state == "cordoned"
            # Slurm has no device plugin to lose a GPU: it drains a node that has too few.
            node_status.advertised[slots] = np.inf if listed.slurm else advertised_gpus(listed)
        if node.last_samples.ports.states:
            node_status.bad_ports[slots] = len(node.last_samples.ports.bad)
            node_status.port_flaps[slots], node_status.port_errors[slots] = (
                node.last_samples.ports.flaps,
                node.last_samples.ports.errors,
            )

    def pool_of(self, gpu: Gpu) -> str:
        listed = self._cluster_cache.node(gpu.node)
        return "/".join((listed.pool, gpu.model, listed.sharing) if listed else ("", gpu.model, ""))

    def pool_members(self, pool: str) -> list[Gpu]:
        self._catch_up()
        slots = np.flatnonzero(self.node_status.pool == self._pool_slots.of.get(pool, -2))
        return [self._fleet.by_slot[slot] for slot in slots.tolist()]

    def notes(self, name: str, now_ms: int) -> NodeNotes:
        node, listed = self._fleet.nodes[name], self._cluster_cache.node(name)
        pool = listed.pool if listed else ""
        return NodeNotes(
            self._cluster_cache.problems(name),
            node.last_samples.processes,
            node.last_samples.ports.by_trouble(now_ms),
            pool,
        )

    def mute_reason(self, name: str, own: Incident, at_ms: int) -> str | None:
        """Why trouble on this node should page nobody, or None if it should page."""
        node, listed = self._fleet.nodes.get(name), self._cluster_cache.node(name)
        problems = {each.kind for each in self._cluster_cache.problems(name) if not each.gpu}
        closed, kind = None, own.kind
        if listed and listed.state == "cordoned":
            closed = "the node is drained" if listed.slurm else "the node is cordoned"
        if kind == "queue_stalled":
            return closed
        if node is None or node.left_cluster:
            return "the node is being removed"
        if closed and listed and _is_expected(own, node, listed.closing):
            return closed
        if kind == "xid":
            return None
        if "driver_released" in problems:
            return "the node's driver is under maintenance"
        # A GPU fails to start at a boot, and a saved log has no later readings that would lift the mute.
        if kind == "logged_fault" or node.has_only_a_log:
            return None
        if kind != "node_silent":
            booting = node.booted_ms is not None and at_ms - node.booted_ms < self._booting_ms
            return BOOTING if booting else None
        back = self.returns.by_node.get(name)
        if back and listed and listed.state == "ready" and at_ms - back.at_ms < STARTS_WITHIN_MS:
            return BOOTING
        taken_back = listed and listed.state != "ready" and listed.capacity_type == "spot"
        return "it is a spot node, most likely taken back" if taken_back else None


def _is_expected(own: Incident, node: Node, closing: Closing | None) -> bool:
    """Whether whoever closed the node is looking at it, or may have caused this trouble."""
    if closing is None or closing.origin != "program":
        return closing is None or closing.origin == "person"
    if own.kind == "node_silent":
        # A node that was closed because it had fallen silent was not switched off on purpose.
        last = node.last_samples
        return closing.at_ms <= (last.arrived_ms or 0) + 2 * last.apart_ms
    # An upgrade takes away the driver and its services, but breaks no hardware.
    return own.kind == "gpus_unadvertised" or (own.blame != "hardware" and own.kind in _OF_THE_DRIVER)


def advertised_gpus(listed: ClusterNode) -> float:
    if not listed.advertised:
        return np.nan
    whole = sum(count for name, count in listed.advertised.items() if name == SLURM_GPU or is_whole_gpu(name))
    offered = sum(listed.advertised.values())
    return (
        np.inf
        if offered and (listed.sharing != "none" or offered > whole)
        else min(max(whole, 0), MAX_GPUS_PER_NODE)
    )
