"""Moves all that is kept under a node's name to another, so that its GPUs, its bill and its faults go on."""

from dataclasses import dataclass

from detectors.events import NodeRemoved, NodeRenamed
from stream_jobs.pipeline.accounting.ledger import Ledger
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.fleet.allocations import Allocator
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.inventories import Inventories
from stream_jobs.pipeline.fleet.node_status import NodeStatusTracker
from stream_jobs.pipeline.fleet.state import Fleet, Node
from stream_jobs.pipeline.incidents.tracker import Tracker


@dataclass
class Renaming:
    fleet: Fleet
    cluster_cache: ClusterCache
    status_tracker: NodeStatusTracker
    ledger: Ledger
    inventories: Inventories
    allocator: Allocator
    detection: Detection
    tracker: Tracker

    def rename(self, old: str, new: str, now_ms: int) -> None:
        """Where both nodes exist, one only stood for the machine while its GPUs didn't answer."""
        node, other = self.fleet.nodes.get(old), self.fleet.nodes.get(new)
        if node and other:
            placeholder, node = (other, node) if node.gpus and not other.gpus else (node, other)
            self._merge(placeholder, node, now_ms)
        self.detection.publish(now_ms)
        self.tracker.rename_node(old, new, now_ms)
        self.ledger.rename(old, new)
        self.cluster_cache.rename_status(old, new)
        self.inventories.rename(old, new, node, now_ms)
        if node and node.name == old:
            self.fleet.rename(node, new)
            self.allocator.place(node)
        self.detection.dispatch(NodeRenamed(now_ms, old, new))
        self.status_tracker.touch(old)
        self.status_tracker.touch(new)

    def _merge(self, placeholder: Node, node: Node, now_ms: int) -> None:
        # A collector that reads the kernel log again must not repeat the Xids that went to the placeholder.
        node.last_log_seqs |= placeholder.last_log_seqs
        self.detection.dispatch(NodeRemoved(now_ms, placeholder))
        self.allocator.remove(list(placeholder.gpus.values()), now_ms, "node_removed")
        self.fleet.remove_node(placeholder)
