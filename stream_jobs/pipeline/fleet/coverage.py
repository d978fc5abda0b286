"""How many of a cluster's GPUs are being watched."""

from math import isfinite
from typing import NamedTuple

from schemas.cluster import ClusterNode
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.node_status import advertised_gpus
from stream_jobs.pipeline.fleet.state import Fleet

_MISSED_SAMPLES, _AT_LEAST_MS = 3, 90_000


class Coverage(NamedTuple):
    expected: int
    reporting: int


def count_gpus(fleet: Fleet, cluster_cache: ClusterCache, now_ms: int) -> Coverage:
    """Expects the GPUs of every node that hasn't left, and those Kubernetes offers on other nodes."""
    expected = reporting = 0
    # A copy, since monitoring asks from another thread.
    for node in list(fleet.nodes.values()):
        if not node.left_cluster:
            expected += len(node.gpus)
            if node.last_samples.arrived_ms and now_ms - node.last_samples.arrived_ms <= max(
                _MISSED_SAMPLES * node.last_samples.apart_ms, _AT_LEAST_MS
            ):
                reporting += node.last_samples.gpu_count
    unwatched = (
        each for each in cluster_cache.all() if isinstance(each, ClusterNode) and each.name not in fleet.nodes
    )
    # A node that shares its GPUs offers slices, which don't tell how many it has.
    expected += int(sum(filter(isfinite, map(advertised_gpus, unwatched))))
    return Coverage(expected, reporting)
