"""The cluster's nodes and GPUs, each GPU's allocation, and its slot in the arrays."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from detectors.arrays.columns import Columns
from detectors.arrays.slots import Slots
from detectors.baselines.table import CLASS, UNNAMED, Baselines
from detectors.cluster import Allocation, Share
from detectors.window import Placement
from schemas.clock import MINUTE_MS
from schemas.cluster import Pod
from schemas.events import NODE_GONE_MS, Binding, GpuInfo
from schemas.incidents import GpuRef
from stream_jobs.pipeline.accounting.mig_usage import SliceMinutes
from stream_jobs.pipeline.fleet.admission import Admission
from stream_jobs.pipeline.fleet.last_samples import LastSamples
from stream_jobs.pipeline.fleet.shares import evaluated_as
from stream_jobs.pipeline.timers import Timers
from stream_jobs.pipeline.windows.sample_layout import Layout, packed

# A node that Kubernetes has dropped still gets this long to drain its spool.
_DRAINING_MS = 5 * MINUTE_MS
# A run that has its GPUs this soon after its node was first seen was under way before.
_ALREADY_THERE_MS = MINUTE_MS
_COMMON_TO_MANY_GPUS = "model", "pci", "memory_total_mib", "driver", "vbios"


class Gpu(Struct, array_like=True):
    node: str
    info: GpuInfo
    slot: int
    shares: tuple[Share, ...] = ()
    since_ms: int = 0
    # Its last allocation before the present one.
    former: Allocation | None = None
    # When the inventory stopped listing it, with nothing in its place.
    dropped_ms: int | None = None
    # By MIG instance.
    slice_minutes: dict[int, SliceMinutes] | None = None

    @property
    def allocation(self) -> Allocation | None:
        return evaluated_as(self.shares, self.info.id)

    @property
    def ref(self) -> GpuRef:
        return GpuRef(self.node, self.info.index, self.info.uuid, self.info.pci)

    @property
    def model(self) -> str:
        return self.info.model or ""

    @property
    def order(self) -> tuple[str, int, str]:
        return self.node, self.info.index or 0, self.info.id


class NodeInfo(Struct, frozen=True):
    """What Kubernetes says of a node. It outlasts the node object, since a spool may drain later."""

    pool: str = ""
    capacity: str = ""
    # From the node's labels, for GPUs that don't say.
    model: str = ""
    drained: bool = False


class Node(Struct, forbid_unknown_fields=True):
    """A snapshot with other fields than these starts cold, which is safer than loading half of it."""

    name: str
    first_seen_ms: int
    # By a clock that stands still while the whole log is silent.
    seen_ms: int
    # The earliest time that its collector has reported, which is before `first_seen_ms` if a spool drained.
    watched_since_ms: int = 0
    gpus: dict[str, Gpu] = {}
    # None until the node has reported its bindings. An empty tuple means that it has none.
    bindings: tuple[Binding, ...] | None = None
    first_bindings_ms: int = 0
    # Pods that have ended, though a process of theirs is still bound.
    dead_pods: list[str] = []
    left_cluster: bool = False
    has_collector: bool = False
    is_relayed: bool = False
    boot_id: str | None = None
    # None unless it was seen to restart.
    booted_ms: int | None = None
    reported_pool: str = ""
    info: NodeInfo = field(default=NodeInfo(), name="home")
    last_samples: LastSamples = field(default_factory=LastSamples)
    admission: Admission = field(default_factory=Admission)

    @property
    def pool(self) -> str:
        return self.info.pool

    @property
    def has_only_a_log(self) -> bool:
        return not (self.gpus or self.has_collector)

    def was_under_way(self, allocated_ms: int, watched_ms: int) -> bool:
        """Whether a run that seemed to get its GPUs then may have had them before the watch began.

        A reader that begins in mid-log gets the node's bindings only when its collector repeats them.
        """
        return allocated_ms <= max(watched_ms + _ALREADY_THERE_MS, self.first_bindings_ms)

    @property
    def gone_after_ms(self) -> int:
        return self.seen_ms + (_DRAINING_MS if self.left_cluster else NODE_GONE_MS)


_common: Callable[[Any], Any] = lru_cache(maxsize=1024)(lambda value: value)


def share_values(node: Node) -> None:
    """Decoding gives each GPU its own copy of every name and allocation. One copy of each is enough."""
    node.last_samples.metrics = _common(node.last_samples.metrics)
    shares: dict[tuple[Share, ...], tuple[Share, ...]] = {}
    for name, gpu in node.gpus.items():
        info = gpu.info
        common = {each: _common(getattr(info, each)) for each in _COMMON_TO_MANY_GPUS}
        gpu.info = replace(info, id=name, uuid=name if info.uuid == name else info.uuid, **common)
        gpu.node, gpu.shares = node.name, shares.setdefault(gpu.shares, gpu.shares)


class Fleet:
    def __init__(self, placement: Placement, baselines: Baselines) -> None:
        self.placement = placement
        self.nodes: dict[str, Node] = {}
        self.by_slot: dict[int, Gpu] = {}
        self.gpu_slots: Slots[tuple[str, str]] = Slots()
        self.baselines = baselines
        # How many GPUs each baseline has now.
        self.baseline_sizes: Counter[int] = Counter()
        self._runs: dict[str, dict[int, Gpu]] = {}
        self._run_slots: Slots[str] = Slots()
        self._peer_counts: dict[tuple[str, str], int] = {}
        self._peer_slots: Slots[tuple[str, str]] = Slots()
        # By node. An entry is valid until the node's GPUs change.
        self.layouts: dict[str, Layout] = {}
        # Likewise: bindings that changed nothing when last applied, with their pods as they were then.
        self.applied_bindings: dict[str, tuple[tuple[Binding, ...], list[Pod | None]]] = {}
        # Each node's GPUs and allocations, packed for the store, and valid until either changes.
        self.entries_by_node: dict[str, Raw] = {}
        # Columns that grow by themselves. A removed GPU's slot is reset in each.
        self.growing_columns: list[Columns] = []
        # Each of these sets is given the nodes whose GPUs, allocations or pool may have changed.
        self.change_sets: list[set[str]] = []
        self._departures = Timers()

    def restore(self, nodes: Iterable[Node]) -> None:
        """Loads saved nodes. The caller assigns their GPUs once the columns are large enough."""
        self.nodes = {node.name: node for node in nodes}
        self.by_slot = {gpu.slot: gpu for node in self.nodes.values() for gpu in node.gpus.values()}
        self.gpu_slots = Slots({(gpu.node, gpu.info.id): slot for slot, gpu in self.by_slot.items()})
        for node in self.nodes.values():
            self.expect_departure(node)
            share_values(node)

    def expect_departure(self, node: Node) -> None:
        """Sets the timer that removes a silent node.

        Call it for a new node, or one that may now go sooner.
        """
        self._departures.set(node.name, node.gone_after_ms)

    def take_departed(self, now_ms: int) -> list[Node]:
        """The nodes that have been silent for too long, by the clock of their `seen_ms`."""
        due = [self.nodes[name] for name, _ in self._departures.take_before(now_ms)]
        for node in due:
            if node.gone_after_ms >= now_ms:
                self.expect_departure(node)
        return sorted((node for node in due if node.gone_after_ms < now_ms), key=lambda node: node.name)

    def remove_node(self, node: Node) -> None:
        del self.nodes[node.name]
        self._departures.cancel(node.name)
        self.forget(node.name)

    def rename(self, node: Node, name: str) -> None:
        """Its GPUs keep their slots, and so all that is known of them."""
        self.remove_node(node)
        for gpu_id, gpu in node.gpus.items():
            self.gpu_slots.of[name, gpu_id] = self.gpu_slots.of.pop((node.name, gpu_id))
            gpu.node = name
        node.name, node.left_cluster = name, False
        self.nodes[name] = node
        self.expect_departure(node)

    def add(self, node: Node, gpu_id: str) -> Gpu:
        slot = self.gpu_slots.take((node.name, gpu_id))
        gpu = self.by_slot[slot] = node.gpus[gpu_id] = Gpu(node.name, GpuInfo(gpu_id), slot)
        self.forget(node.name)
        return gpu

    def remove(self, gpu: Gpu) -> None:
        del self.by_slot[gpu.slot], self.nodes[gpu.node].gpus[gpu.info.id]
        self.gpu_slots.release((gpu.node, gpu.info.id))
        self.forget(gpu.node)
        for columns in self.growing_columns:
            columns.reset(slice(gpu.slot, gpu.slot + 1))

    def forget(self, name: str) -> None:
        """Drops what is cached about this node's GPUs."""
        self.layouts.pop(name, None)
        self.applied_bindings.pop(name, None)
        self.note_change(name)

    def note_change(self, name: str) -> None:
        self.entries_by_node.pop(name, None)
        for changed in self.change_sets:
            changed.add(name)

    def lay_out(self, node: Node, ids: tuple[str, ...], metrics: tuple[str, ...], gpus: list[Gpu]) -> Layout:
        slots = [gpu.slot for gpu in gpus]
        absent = sorted({gpu.slot for gpu in node.gpus.values()} - set(slots))
        layout = self.layouts[node.name] = Layout(ids, _common(metrics), packed(slots), packed(absent))
        return layout

    def members(self, run: str) -> list[Gpu]:
        return sorted(self._runs.get(run, {}).values(), key=lambda gpu: gpu.order)

    def run_size(self, run: str) -> int:
        return len(self._runs.get(run, ()))

    def assign(self, gpu: Gpu) -> None:
        """Adds a GPU to its allocation's groups: its run, its peers and its baselines."""
        self.note_change(gpu.node)
        if (allocation := gpu.allocation) is None:
            return
        peers = allocation.run, gpu.model
        self._runs.setdefault(allocation.run, {})[gpu.slot] = gpu
        self._peer_counts[peers] = self._peer_counts.get(peers, 0) + 1
        placed = self.placement
        placed.run[gpu.slot] = self._run_slots.take(allocation.run)
        placed.peers[gpu.slot] = self._peer_slots.take(peers)
        # Nothing says that two unnamed runs are the same program, so each learns alone.
        placed.baseline[gpu.slot] = owner = self.baselines.slot(
            allocation.qualified or UNNAMED + allocation.run, gpu.model
        )
        self.baseline_sizes[owner] += 1
        self.baselines.used_ms[owner] = max(self.baselines.used_ms[owner], gpu.since_ms)
        if allocation.workload_class != "unknown":
            placed.class_baseline[gpu.slot] = self.baselines.slot(
                CLASS + allocation.workload_class, gpu.model
            )
        placed.sharers[gpu.slot] = len(gpu.shares)
        placed.interactive[gpu.slot] = allocation.workload_class == "interactive"
        placed.held_share[gpu.slot] = sum(share.fraction for share in gpu.shares)
        placed.named[gpu.slot] = bool(allocation.workload)
        placed.serving[gpu.slot] = allocation.workload_class == "inference"
        placed.since_ms[gpu.slot] = gpu.since_ms

    def unassign(self, gpu: Gpu) -> None:
        """Takes a GPU out of its groups, before its allocation or its model changes."""
        if (allocation := gpu.allocation) is None:
            return
        peers = allocation.run, gpu.model
        del self._runs[allocation.run][gpu.slot]
        if not self._runs[allocation.run]:
            del self._runs[allocation.run]
            self._run_slots.release(allocation.run)
        self._peer_counts[peers] -= 1
        if not self._peer_counts[peers]:
            del self._peer_counts[peers]
            self._peer_slots.release(peers)
        self.baseline_sizes[self.placement.baseline.item(gpu.slot)] -= 1
        self.placement.reset([gpu.slot])
