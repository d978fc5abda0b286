"""Reports a cluster's state in hash buckets: each when it changes, and all of them again on a timer."""

import time
from collections.abc import Callable, Iterable

import msgspec

from collectors.publishing.spool import Spool
from schemas.cluster import MAX_BUCKETS, RESTATE_CLUSTER_MS, ClusterState, WatchedObject, bucket_of

MAX_BUCKET_BYTES = 200_000
# One changed pod sends its whole bucket again, so they are kept far smaller than a message may be.
_MEAN_BUCKET_BYTES = 16_000


def into_buckets(found: Iterable[WatchedObject], at_least: int = 1) -> list[ClusterState]:
    """The fewest buckets that are small enough."""
    ordered = sorted(found, key=lambda each: each.key)
    sized = [(bucket_of(each.key), len(msgspec.json.encode(each)), each) for each in ordered]
    count = at_least
    while True:
        sizes = [0] * count
        for bucket, size, _ in sized:
            sizes[bucket % count] += size + 1
        if (
            max(sizes) <= MAX_BUCKET_BYTES and sum(sizes) <= count * _MEAN_BUCKET_BYTES
        ) or count == MAX_BUCKETS:
            break
        count *= 2
    members: list[list[WatchedObject]] = [[] for _ in range(count)]
    for bucket, _, each in sized:
        members[bucket % count].append(each)
    return [ClusterState(bucket, count, tuple(own)) for bucket, own in enumerate(members)]


class BucketReporter:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._sent: list[ClusterState] = []
        self._resend_at_s = 0.0
        self._stated_ms = 0

    @property
    def has_reported(self) -> bool:
        return bool(self._sent)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._resend_at_s

    def report(self, known: Callable[[int], Iterable[WatchedObject]], is_fresh: bool = True) -> None:
        """`known` is given the time at which the whole cluster was last reported.

        What isn't fresh is never reported whole again, since that would vouch for it.
        """
        if due := is_fresh and self.is_due:
            self._stated_ms = time.time_ns() // 10**6
            self._resend_at_s = time.monotonic() + RESTATE_CLUSTER_MS / 1000
        buckets = into_buckets(known(self._stated_ms), max(len(self._sent), 1))
        for bucket in buckets:
            if due or len(buckets) != len(self._sent) or bucket != self._sent[bucket.bucket]:
                self._spool.add(bucket)
        self._sent = buckets
