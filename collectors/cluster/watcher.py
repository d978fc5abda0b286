"""States the cluster in hash buckets: each when it changes, and all of them again on a timer."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterable
from functools import partial

import msgspec

from collectors.cluster import objects
from collectors.cluster.api import Api
from collectors.cluster.mirror import Mirror
from collectors.cluster.owners import Owners
from collectors.publishing.spool import Spool
from collectors.settings import KubernetesSettings
from schemas.cluster import MAX_BUCKETS, ClusterState, WatchedObject, bucket_of
from schemas.errors import UserError

logger = logging.getLogger(__name__)

MAX_BUCKET_BYTES = 200_000
_POLL_S = 1.0
_RESTATE_S = 300
_VOLCANO = ["/apis/scheduling.volcano.sh/v1beta1/podgroups"]
_KUEUE = [f"/apis/kueue.x-k8s.io/{version}/workloads" for version in ("v1beta2", "v1beta1")]


def into_buckets(found: Iterable[WatchedObject], at_least: int = 1) -> list[ClusterState]:
    """The fewest buckets that each fit a message."""
    ordered = sorted(found, key=lambda each: each.key)
    sized = [(bucket_of(each.key), len(msgspec.json.encode(each)), each) for each in ordered]
    count = at_least
    while True:
        sizes = [0] * count
        for bucket, size, _ in sized:
            sizes[bucket % count] += size + 1
        if max(sizes) <= MAX_BUCKET_BYTES or count == MAX_BUCKETS:
            break
        count *= 2
    members: list[list[WatchedObject]] = [[] for _ in range(count)]
    for bucket, _, each in sized:
        members[bucket % count].append(each)
    return [ClusterState(bucket, count, tuple(own)) for bucket, own in enumerate(members)]


class ClusterWatcher:
    def __init__(self, settings: KubernetesSettings, spool: Spool) -> None:
        api = Api(settings)
        self._spool = spool
        self._mirrors = [
            Mirror(api, ["/api/v1/pods"], partial(objects.read_pod, owners=Owners(api), settings=settings)),
            Mirror(api, ["/api/v1/nodes"], objects.read_node),
            Mirror(api, _VOLCANO, objects.read_pod_group, settings.discover_every_s),
            Mirror(api, _KUEUE, objects.read_kueue_workload, settings.discover_every_s),
        ]
        self._sent: list[ClusterState] = []
        self._restate_at_s = 0.0

    async def run(self, stop: asyncio.Event) -> None:
        stopping = threading.Event()
        # Daemons, because a thread that is blocked on a watch can't be interrupted.
        threads = [
            threading.Thread(target=mirror.run, args=(stopping,), daemon=True) for mirror in self._mirrors
        ]
        for thread in threads:
            thread.start()
        try:
            while not stop.is_set():
                await asyncio.sleep(_POLL_S)
                if not all(thread.is_alive() for thread in threads):
                    raise UserError("a watch has crashed, for the reason printed above")
                if refusal := next(
                    (each.refusal for each in self._mirrors if each.refusal and not each.listed), None
                ):
                    raise UserError(f"Kubernetes refuses us: {refusal}; see deploy/rbac.yaml")
                # Levels need no backlog: while the broker is away, the next round is simply put off.
                if self._spool.is_empty and all(mirror.live for mirror in self._mirrors):
                    self._state()
        finally:
            stopping.set()

    def _state(self) -> None:
        due = time.monotonic() >= self._restate_at_s
        if not due and not any(mirror.changed.is_set() for mirror in self._mirrors):
            return
        for mirror in self._mirrors:
            mirror.changed.clear()
        buckets = into_buckets(
            (each for mirror in self._mirrors for each in mirror.objects()), max(len(self._sent), 1)
        )
        if not self._sent:
            logger.info("watching %d objects", sum(len(bucket.objects) for bucket in buckets))
        due = due or len(buckets) != len(self._sent)
        for bucket in buckets:
            if due or bucket != self._sent[bucket.bucket]:
                self._spool.add(bucket)
        self._sent = buckets
        self._restate_at_s = time.monotonic() + _RESTATE_S if due else self._restate_at_s
