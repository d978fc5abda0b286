"""The cluster's objects, reported in buckets as the watcher reports them."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from schemas.cluster import MAX_BUCKETS, ClusterNode, ClusterState, WatchedObject, bucket_of
from warpvane.simulator.nodes import Node

POOL_LABEL = "karpenter.sh/nodepool"
_RESEND_MS = 300_000
# With a few objects to a GPU at most, a bucket stays under 200 KB.
_GPUS_PER_BUCKET = 128


class Kubernetes:
    """With `present` off, objects are kept but never reported."""

    def __init__(self, present: bool, gpus: int) -> None:
        self.present = present
        count = min(1 << (gpus // _GPUS_PER_BUCKET).bit_length(), MAX_BUCKETS)
        self._buckets: list[dict[str, WatchedObject]] = [{} for _ in range(count)]
        self._changed: set[int] = set()
        self._resend_at_ms = 0

    def _bucket(self, key: str) -> dict[str, WatchedObject]:
        number = bucket_of(key, len(self._buckets))
        self._changed.add(number)
        return self._buckets[number]

    def put(self, item: WatchedObject) -> str:
        self._bucket(item.key)[item.key] = item
        return item.key

    def change(self, key: str, **fields: Any) -> None:
        if key in (bucket := self._bucket(key)):
            bucket[key] = replace(bucket[key], **fields)

    def remove(self, key: str) -> None:
        self._bucket(key).pop(key, None)

    def add_node(self, node: Node) -> None:
        self.put(
            ClusterNode(
                name=node.name,
                state="ready",
                pool=node.pool,
                gpu_model=node.kit.model.name.replace(" ", "-"),
                advertised={node.kit.vendor.resource: len(node.slots)},
                labels={POOL_LABEL: node.pool},
            )
        )

    def change_node(self, node: Node, **fields: Any) -> None:
        self.change(f"node//{node.name}", **fields)

    def advertise(self, node: Node, gpus: int) -> None:
        self.change_node(node, advertised={node.kit.vendor.resource: gpus})

    def remove_node(self, node: Node) -> None:
        self.remove(f"node//{node.name}")

    def states(self, time_ms: int) -> Iterator[ClusterState]:
        if time_ms >= self._resend_at_ms:
            self._changed, self._resend_at_ms = set(range(len(self._buckets))), time_ms + _RESEND_MS
        changed, self._changed = self._changed, set()
        for number in sorted(changed) if self.present else ():
            objects = tuple(item for _, item in sorted(self._buckets[number].items()))
            yield ClusterState(number, len(self._buckets), objects)
