"""Reports each node's GPUs when they may have changed. The store builds their history from this."""

from schemas.events import GpuInfo, Inventory
from schemas.store import NodeGpus
from stream_jobs.pipeline.fleet.state import Node


class Inventories:
    """Not in the snapshot: a new owner reports each node once more, which fills any gap in the store."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._reported_boot_ms: dict[str, int | None] = {}
        self._pending: list[NodeGpus] = []

    def note(self, node: Node, time_ms: int, changed: bool) -> None:
        # While a node was off, its cards may have been to another and back.
        if changed or self._reported_boot_ms.get(node.name, -1) != node.booted_ms:
            self._reported_boot_ms[node.name] = node.booted_ms
            self._pending.append(NodeGpus(node.name, time_ms, _listed(node), node.booted_ms))

    def rename(self, old: str, new: str, node: Node | None, now_ms: int) -> None:
        """Reports the old and the new name together, since a cold start finds a host's name by its GPUs."""
        self._reported_boot_ms.pop(old, None)
        self._reported_boot_ms.pop(new, None)
        time_ms = (node and node.last_samples.taken_ms) or now_ms
        self._pending.append(NodeGpus(old, time_ms, (), None))
        if node and Inventory.__name__ in node.admission.reported_ms:
            self._pending.append(NodeGpus(new, time_ms, _listed(node), None))

    def end(self, node: Node) -> None:
        self._reported_boot_ms.pop(node.name, None)
        if (listed_ms := node.admission.reported_ms.get(Inventory.__name__)) is not None:
            self._pending.append(
                NodeGpus(node.name, max(listed_ms, node.last_samples.taken_ms or 0), (), None)
            )

    def take(self) -> list[NodeGpus]:
        pending, self._pending = self._pending, []
        return pending


def _listed(node: Node) -> tuple[GpuInfo, ...]:
    return tuple(gpu.info for gpu in node.gpus.values() if gpu.dropped_ms is None)
