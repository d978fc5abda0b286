"""Applies inventories and bindings: when a GPU changes hands, everything that was known of it ends."""

from collections.abc import Iterable

from msgspec.structs import replace

from detectors.columns import Columns
from detectors.slots import roomy
from schemas.events import MAX_GPUS_PER_NODE, Binding, Inventory
from schemas.incidents import Resolution
from schemas.text import clean_name
from stream_jobs.pipeline.directory import Directory
from stream_jobs.pipeline.fleet import Fleet, Gpu, Layout, Node
from stream_jobs.pipeline.holders import Holder, judged_as, resolve_shares
from stream_jobs.pipeline.ledger import Ledger
from stream_jobs.pipeline.lifecycle import Lifecycle


class OverLimitError(Exception):
    """The event would take the cluster past a stated limit, so it is dropped."""


class Attribution:
    def __init__(
        self,
        fleet: Fleet,
        directory: Directory,
        ledger: Ledger,
        lifecycles: list[Lifecycle],
        history: Columns,
    ) -> None:
        self._fleet = fleet
        self._directory = directory
        self._ledger = ledger
        self._lifecycles = lifecycles
        self._per_holder = [history, *(lifecycle.detector for lifecycle in lifecycles)]
        self._broken: set[int] = set()

    def grow(self, capacity: int) -> None:
        holds = (lifecycle.holds for lifecycle in self._lifecycles)
        for columns in (self._fleet.placement, self._ledger, *self._per_holder, *holds):
            columns.grow(capacity)

    def seat(self, gpu: Gpu) -> None:
        self._fleet.seat(gpu)
        self._assign(gpu)

    def _assign(self, gpu: Gpu) -> None:
        self._ledger.assign(gpu, self._fleet.nodes[gpu.node].bindings is not None, gpu.slot in self._broken)

    def set_broken(self, slots: set[int]) -> None:
        changed, self._broken = slots ^ self._broken, slots
        for slot in changed:
            self._assign(self._fleet.by_slot[slot])

    def _gpus(self, node: Node, ids: Iterable[str]) -> list[Gpu]:
        """Samples and bindings may name a GPU before any inventory has."""
        names = [clean_name(gpu_id) or "?" for gpu_id in ids]
        if len(node.gpus.keys() | set(names)) > MAX_GPUS_PER_NODE:
            raise OverLimitError(f"more than {MAX_GPUS_PER_NODE} GPUs on a node")
        for name in names:
            if name not in node.gpus:
                gpu = self._fleet.add(node, name)
                if gpu.slot >= self._ledger.capacity:
                    self.grow(roomy(gpu.slot + 1))
                self._assign(gpu)
        return [node.gpus[name] for name in names]

    def layout(self, node: Node, ids: tuple[str, ...]) -> Layout:
        return self._fleet.known_layout(node, ids) or self._fleet.lay_out(node, ids, self._gpus(node, ids))

    def apply_inventory(self, node: Node, event: Inventory, time_ms: int) -> bool:
        """Returns whether anything changed."""
        stated = {
            clean_name(info.id): replace(
                info, id=clean_name(info.id), model=info.model and clean_name(info.model)
            )
            for info in event.gpus
        }
        if stated == {name: gpu.info for name, gpu in node.gpus.items()}:
            return False
        self.remove([gpu for name, gpu in node.gpus.items() if name not in stated], time_ms, "replaced")
        for gpu in self._gpus(node, stated):
            self._fleet.unseat(gpu)
            gpu.info = stated[gpu.info.id]
            self.seat(gpu)
        return True

    def apply_bindings(self, node: Node, bindings: tuple[Binding, ...], time_ms: int) -> None:
        """Also called with the same bindings again, when the cluster says something new about their pods."""
        self._gpus(node, (gpu for binding in bindings for gpu in binding.gpus))
        infos = {name: gpu.info for name, gpu in node.gpus.items()}
        wanted = resolve_shares(
            bindings, infos, self._directory, {name: gpu.shares for name, gpu in node.gpus.items()}
        )
        changed = [
            gpu for name, gpu in node.gpus.items() if gpu.shares != wanted[name] or node.bindings is None
        ]
        node.bindings = bindings
        handed_over = [
            gpu for gpu in changed if _run(gpu.holder) != _run(judged_as(wanted[gpu.info.id], gpu.info.id))
        ]
        self._release(handed_over, time_ms, "run_ended")
        for gpu in handed_over:
            gpu.since_ms = time_ms
        for gpu in changed:
            self._fleet.unseat(gpu)
            gpu.shares = wanted[gpu.info.id]
            self.seat(gpu)

    def remove(self, gpus: list[Gpu], time_ms: int, reason: Resolution) -> None:
        self._release(gpus, time_ms, reason)
        for gpu in gpus:
            self._fleet.unseat(gpu)
            self._fleet.remove(gpu)
            self._broken.discard(gpu.slot)

    def _release(self, gpus: list[Gpu], time_ms: int, reason: Resolution) -> None:
        if not gpus:
            return
        for lifecycle in self._lifecycles:
            lifecycle.release(gpus, time_ms, reason)
        for columns in self._per_holder:
            columns.reset([gpu.slot for gpu in gpus])


def _run(holder: Holder | None) -> str | None:
    return holder.run if holder else None
