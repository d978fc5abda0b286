"""Applies inventories and bindings to GPUs. When a GPU is reallocated, its detector state is reset."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from detectors.arrays.columns import index_of
from detectors.arrays.slots import roomy
from detectors.cluster import Allocation, Share, find_gpu
from detectors.events import GpusReleased, RunEnded, RunMeasured
from detectors.registry import BY_KIND
from schemas.clock import DAY_MS
from schemas.events import MAX_GPUS_PER_NODE, Binding, Inventory, SampleBlock
from schemas.incidents import Resolution, Severity
from schemas.text import clean_name
from stream_jobs.pipeline.accounting.goodput.tracker import GoodputTracker
from stream_jobs.pipeline.accounting.ledger import Ledger
from stream_jobs.pipeline.accounting.mig_usage import reset_reallocated
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.fleet.limits import MAX_GPUS, NAMES_PER_GPU, DroppedError
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.fleet.shares import evaluated_as, resolve_shares
from stream_jobs.pipeline.fleet.slurm_bindings import with_slurm_jobs
from stream_jobs.pipeline.fleet.state import Gpu, Node, NodeInfo, share_values
from stream_jobs.pipeline.windows.sample_layout import Layout
from stream_jobs.pipeline.windows.windows import Windows

# A GPU that vanishes from the inventory is lost. After this long its time is no longer booked.
_DROPPED_MS = DAY_MS
_BREAKING_KINDS = [kind for kind, detector in BY_KIND.items() if detector.breaks_gpus]


class Allocator:
    def __init__(
        self,
        model: ClusterModel,
        windows: Windows,
        ledger: Ledger,
        goodput: GoodputTracker,
        detection: Detection,
    ) -> None:
        self._fleet, self._cluster_cache, self._status_tracker = model.fleet, model.cache, model.status
        self._replicas = model.replicas
        self._windows = windows
        self._ledger, self._goodput = ledger, goodput
        self._detection = detection
        self._broken: set[int] = set()

    def grow(self, capacity: int) -> None:
        per_gpu = self._fleet.placement, self._status_tracker.node_status, self._detection.overrides
        for columns in (
            *per_gpu,
            self._ledger,
            self._goodput,
            self._windows.history,
            *self._detection.parts.values(),
        ):
            columns.grow(capacity)

    def assign(self, gpu: Gpu) -> None:
        self._fleet.assign(gpu)
        self._apply_to_slot(gpu)

    def _apply_to_slot(self, gpu: Gpu) -> None:
        self._detection.overrides.assign(gpu)
        self._ledger.assign(gpu, self._fleet.nodes[gpu.node], gpu.slot in self._broken)

    def update_node_info(self, node: Node) -> None:
        info = node.info
        if listed := self._cluster_cache.node(node.name):
            pool, model = clean_name(listed.pool), clean_name(listed.gpu_model)
            info = NodeInfo(pool, listed.capacity_type, model, drained=listed.state != "ready")
        node.info = replace(info, pool=node.reported_pool or info.pool)
        self._fleet.note_change(node.name)
        for gpu in node.gpus.values():
            self._detection.overrides.assign(gpu)
            self._ledger.assign(gpu, node, gpu.slot in self._broken)

    def mark_broken(self, also_on: Iterable[str] = ()) -> None:
        """Marks GPUs with a critical fault in the ledger, on the nodes whose incidents have changed."""
        index = self._detection.index
        changed, index.changed_nodes = index.changed_nodes.union(also_on), set()
        for node in filter(None, map(self._fleet.nodes.get, changed)):
            incidents = (each for kind in _BREAKING_KINDS for each in index.firing_on(kind, node.name))
            refs = (
                ref for each in incidents if each.severity is Severity.CRITICAL for ref in each.faulty_gpus
            )
            slots = {gpu.slot for ref in refs if (gpu := find_gpu(node, ref))}
            for gpu in node.gpus.values():
                if (gpu.slot in slots) != (gpu.slot in self._broken):
                    self._broken ^= {gpu.slot}
                    self._apply_to_slot(gpu)

    def _gpus(self, node: Node, ids: Iterable[str]) -> list[Gpu]:
        """Samples and bindings may name a GPU before any inventory has."""
        names = [clean_name(gpu_id) or "?" for gpu_id in ids]
        if len(node.gpus.keys() | set(names)) > MAX_GPUS_PER_NODE:
            raise DroppedError(f"more than {MAX_GPUS_PER_NODE} GPUs on a node")
        if len(self._fleet.by_slot) + len(set(names) - node.gpus.keys()) > MAX_GPUS:
            raise DroppedError(f"more than {MAX_GPUS:,} GPUs in a cluster")
        for name in names:
            if name not in node.gpus:
                gpu = self._fleet.add(node, name)
                if gpu.slot >= self._ledger.capacity:
                    self.grow(roomy(gpu.slot + 1))
                self._apply_to_slot(gpu)
                self._status_tracker.touch(node.name)
        return [node.gpus[name] for name in names]

    def layout(self, node: Node, event: SampleBlock) -> Layout:
        known = self._fleet.layouts.get(node.name)
        if known is not None and known.ids == event.gpus and known.metrics == event.metrics:
            return known
        return self._fleet.lay_out(node, event.gpus, event.metrics, self._gpus(node, event.gpus))

    def apply_inventory(self, node: Node, event: Inventory, time_ms: int) -> bool:
        """Returns whether the node's GPUs changed."""
        if (pool := clean_name(event.pool)) != node.reported_pool:
            node.admission.admit_names(1, time_ms)
            node.reported_pool, node.info = pool, replace(node.info, pool="")
            self.update_node_info(node)
        if list(event.gpus) == [gpu.info for gpu in node.gpus.values() if gpu.dropped_ms is None]:
            return False
        reported = {
            clean_name(info.id): replace(
                info, id=clean_name(info.id), model=info.model and clean_name(info.model)
            )
            for info in event.gpus
        }
        if reported == {name: gpu.info for name, gpu in node.gpus.items() if gpu.dropped_ms is None}:
            return False
        known = {name: gpu.info for name, gpu in node.gpus.items()}
        node.admission.admit_names(
            NAMES_PER_GPU * sum(info != known.get(name) for name, info in reported.items()), time_ms
        )
        unlisted = [gpu for name, gpu in node.gpus.items() if name not in reported]
        # A collector that has restarted can't know that the node once had more.
        shrunk = not reported or len(unlisted) < len(node.gpus) > len(reported)
        places = {info.pci for info in reported.values()} - {None}
        lost = [gpu for gpu in unlisted if shrunk and gpu.info.uuid and gpu.info.pci not in places]
        for gpu in lost:
            gpu.dropped_ms = gpu.dropped_ms or time_ms
        self.remove([gpu for gpu in unlisted if gpu not in lost], time_ms, "replaced")
        for gpu in self._gpus(node, reported):
            self._fleet.unassign(gpu)
            gpu.info, gpu.dropped_ms = reported[gpu.info.id], None
            self.assign(gpu)
        share_values(node)
        self._fleet.forget(node.name)
        self._status_tracker.touch(node.name)
        return True

    def remove_dropped(self, now_ms: int) -> None:
        gpus = [
            gpu for gpu in self._fleet.by_slot.values() if now_ms - (gpu.dropped_ms or now_ms) > _DROPPED_MS
        ]
        self.remove(sorted(gpus, key=lambda gpu: gpu.order), now_ms, None)

    def apply_bindings(self, node: Node, reported: tuple[Binding, ...], time_ms: int) -> None:
        """Also called with the same bindings again, when the cluster says something new about their pods."""
        bindings = with_slurm_jobs(node, reported, self._cluster_cache, time_ms)
        pods = [self._cluster_cache.pod_of(each) for each in bindings]
        if self._fleet.applied_bindings.get(node.name) == (bindings, pods):
            node.bindings = reported
            return
        if reported != node.bindings:
            node.admission.admit_names(len(_accounts(reported) - _accounts(node.bindings or ())), time_ms)
        self._gpus(node, (gpu for binding in bindings for gpu in binding.gpus))
        infos = {name: gpu.info for name, gpu in node.gpus.items()}
        were_dead, node.dead_pods = (
            node.dead_pods,
            [
                each.pod_uid
                for each, pod in zip(bindings, pods, strict=True)
                if each.pod_uid and (pod.state == "finished" if pod else each.pod_uid in node.dead_pods)
            ],
        )
        wanted = resolve_shares(
            [each for each in bindings if each.pod_uid not in node.dead_pods],
            infos,
            self._cluster_cache,
            {name: gpu.shares for name, gpu in node.gpus.items()},
            self._replicas.classified,
        )
        changed = [
            gpu for name, gpu in node.gpus.items() if gpu.shares != wanted[name] or node.bindings is None
        ]
        if node.bindings is None:
            node.first_bindings_ms = time_ms
            self._status_tracker.touch(node.name)
        node.bindings = reported
        if not changed and node.dead_pods == were_dead:
            self._fleet.applied_bindings[node.name] = bindings, pods
            return
        self._fleet.applied_bindings.pop(node.name, None)
        reallocated = [
            gpu
            for gpu in changed
            if _run(gpu.allocation) != _run(evaluated_as(wanted[gpu.info.id], gpu.info.id))
        ]
        self._note_ended_runs(node, reallocated, wanted, time_ms)
        self._release(reallocated, time_ms, "run_ended")
        for gpu in reallocated:
            gpu.since_ms, gpu.former = time_ms, gpu.allocation or gpu.former
        for gpu in changed:
            self._fleet.unassign(gpu)
            gpu.shares = wanted[gpu.info.id]
            if gpu.slice_minutes:
                reset_reallocated(gpu.slice_minutes, gpu.shares, time_ms)
            self.assign(gpu)

    def reclassify(self, nodes: Iterable[str], time_ms: int) -> None:
        """For nodes on which a workload has turned out to be a server."""
        for node in map(self._fleet.nodes.__getitem__, nodes):
            self._fleet.applied_bindings.pop(node.name, None)
            with suppress(DroppedError):
                self.apply_bindings(node, node.bindings or (), time_ms)

    def _note_ended_runs(
        self, node: Node, leaving: list[Gpu], wanted: dict[str, tuple[Share, ...]], time_ms: int
    ) -> None:
        # A pod whose run has only been renamed after its owner is still the same program.
        staying = {share.allocation.origin for shares in wanted.values() for share in shares}
        runs = {
            allocation.run: allocation
            for gpu in leaving
            if (allocation := gpu.allocation) and allocation.origin not in staying
        }
        for run, allocation in sorted(runs.items()):
            gpus = [gpu for gpu in leaving if _run(gpu.allocation) == run]
            if len(gpus) < self._fleet.run_size(run):
                continue
            self._detection.dispatch(RunEnded(time_ms, gpus))
            since_ms, slots = min(gpu.since_ms for gpu in gpus), [gpu.slot for gpu in gpus]
            if allocation.workload and not node.was_under_way(since_ms, node.first_seen_ms):
                placed = self._fleet.placement
                owner = int(placed.baseline[slots[0]])
                # A service's replicas come and go, so one's lifetime says nothing about the others.
                going = sum(placed.baseline[gpu.slot] == owner for gpu in leaving)
                if allocation.workload_class == "unknown" and self._fleet.baseline_sizes[owner] > going:
                    continue
                self._detection.dispatch(RunMeasured(time_ms, gpus, (time_ms - since_ms) / 1000))

    def remove(self, gpus: list[Gpu], time_ms: int, reason: Resolution | None) -> None:
        if not gpus:
            return
        self._release(gpus, time_ms, reason)
        slots = [gpu.slot for gpu in gpus]
        self._windows.forget(slots)
        self._status_tracker.node_status.reset(slots)
        for gpu in gpus:
            self._fleet.unassign(gpu)
            self._fleet.remove(gpu)
            self._broken.discard(gpu.slot)

    def _release(self, gpus: list[Gpu], time_ms: int, reason: Resolution | None) -> None:
        if gpus:
            self._goodput.release(gpus, time_ms)
            self._detection.release(GpusReleased(time_ms, gpus, index_of([gpu.slot for gpu in gpus]), reason))


def _accounts(bindings: Iterable[Binding]) -> set[tuple[str, ...]]:
    return {
        (each.namespace, each.workload, each.team, each.user)
        for each in bindings
        if each.workload or each.user
    }


def _run(allocation: Allocation | None) -> str | None:
    return allocation.run if allocation else None
