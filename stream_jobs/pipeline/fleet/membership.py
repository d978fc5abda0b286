"""Adds nodes to the cluster, renames them and removes them, in every part that keeps something of a node."""

from detectors.events import NodeRemoved, NodeRenamed
from stream_jobs.pipeline.accounting.ledger import Ledger
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.fleet.allocations import Allocator
from stream_jobs.pipeline.fleet.limits import MAX_NODES, DroppedError
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.fleet.state import Node
from stream_jobs.pipeline.incidents.faults import serious_on
from stream_jobs.pipeline.snapshot import Clock


class Membership:
    def __init__(
        self, model: ClusterModel, ledger: Ledger, allocator: Allocator, detection: Detection
    ) -> None:
        self._model, self._fleet = model, model.fleet
        self._ledger = ledger
        self._allocator = allocator
        self._detection = detection

    def seen(self, name: str, clock: Clock) -> Node:
        """The node that has just sent a message, which is added if it is new."""
        now_ms, nodes = clock.now_ms, self._fleet.nodes
        if (node := nodes.get(name)) is None:
            if len(nodes) >= MAX_NODES:
                raise DroppedError(f"more than {MAX_NODES:,} nodes in a cluster")
            node = nodes[name] = Node(name, now_ms, now_ms - clock.silent_ms, now_ms)
            self._fleet.expect_departure(node)
            self._allocator.update_node_info(node)
        node.seen_ms = now_ms - clock.silent_ms
        return node

    def remove_departed(self, clock: Clock) -> list[str]:
        """Removes the nodes that have been silent for too long, and returns their names."""
        departed = []
        for node in self._fleet.take_departed(now_ms := clock.now_ms - clock.silent_ms):
            if self._is_in_repair(node):
                node.seen_ms = now_ms
                self._fleet.expect_departure(node)
            else:
                departed.append(node)
        for node in departed:
            self._remove(node, clock.now_ms)
            self._model.status.touch(node.name)
            self._ledger.end(node.name)
            self._model.inventories.end(node)
            self._model.cache.forget_status(node.name)
        return [node.name for node in departed]

    def _is_in_repair(self, node: Node) -> bool:
        """A machine may be off for weeks while a part is on order, and its fault must outlast that."""
        listed, incidents = self._model.cache.node(node.name), self._detection.index.hardware_on(node.name)
        is_broken = any(each.blame != "unknown" and serious_on(each, node.name) for each in incidents)
        return bool(listed and listed.is_closed and is_broken)

    def rename(self, old: str, new: str, now_ms: int) -> None:
        """Moves a node's GPUs, ledger cursor and incidents to a new name.

        Where both nodes exist, one was only a placeholder for the machine while its GPUs didn't answer.
        """
        model, node, other = self._model, self._fleet.nodes.get(old), self._fleet.nodes.get(new)
        if node and other:
            placeholder, node = (other, node) if node.gpus and not other.gpus else (node, other)
            # A collector that reads the kernel log again must not repeat the placeholder's Xids.
            node.admission.last_log_seqs |= placeholder.admission.last_log_seqs
            self._remove(placeholder, now_ms)
        self._detection.publish(now_ms)
        self._detection.tracker.rename_node(old, new, now_ms)
        self._ledger.rename(old, new)
        model.cache.rename_status(old, new)
        model.inventories.rename(old, new, node, now_ms)
        if node and node.name == old:
            self._fleet.rename(node, new)
            self._allocator.update_node_info(node)
        self._detection.dispatch(NodeRenamed(now_ms, old, new))
        model.status.touch(old)
        model.status.touch(new)

    def _remove(self, node: Node, now_ms: int) -> None:
        self._detection.dispatch(NodeRemoved(now_ms, node))
        self._allocator.remove(list(node.gpus.values()), now_ms, "node_removed")
        self._fleet.remove_node(node)
