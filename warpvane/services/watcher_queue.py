"""Runs the Kubernetes watcher in `watch`. Its events wait until Prometheus has been read up to their time."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from collectors.cluster.buckets import MAX_BUCKET_BYTES
from collectors.cluster.watcher import ClusterWatcher
from collectors.publishing.sender import publish
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.cluster import MAX_BUCKETS
from schemas.events import Event
from schemas.text import listed
from schemas.wire import decode_record
from warpvane.settings.common import CommonSettings

logger = logging.getLogger(__name__)

# The watcher reports every bucket again within five minutes, so older messages can be spared.
_MAX_MESSAGES = MAX_BUCKETS
_SPOOL_BYTES = MAX_BUCKETS * MAX_BUCKET_BYTES
_FIRST_LISTING_S = 30


class WatcherQueue:
    """A collector's destination."""

    problem = None

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._messages: deque[tuple[int, bytes]] = deque(maxlen=_MAX_MESSAGES)
        self._has_warned = False

    @asynccontextmanager
    async def filled(self, settings: CommonSettings, stop: asyncio.Event) -> AsyncIterator[None]:
        """Runs the watcher. If Kubernetes refuses it, that sets `stop` and is raised at the end."""
        with closing(Spool(None, _SPOOL_BYTES, "")) as spool:
            watcher = ClusterWatcher(settings.kubernetes, Path(settings.collect.service_account_dir), spool)
            watching = asyncio.ensure_future(publish(spool, self, watcher.run(stop)))
            watching.add_done_callback(lambda _: stop.set())
            try:
                # Without the first listing, a fault on a cordoned node would page.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FIRST_LISTING_S):
                        while not (self._messages or stop.is_set()):
                            await asyncio.sleep(0.1)
                yield
            finally:
                stop.set()
                await watching

    def cluster_among(self, names: Collection[str]) -> str | None:
        """The cluster that was named, or else the only one."""
        if self._cluster in names:
            return self._cluster
        if len(names) == 1 and self._cluster == CollectSettings().cluster:
            return next(iter(names))
        if self._messages and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Kubernetes is not used, until --cluster says which it is of %s", listed(sorted(names), 8)
            )
        return None

    def take(self, until_ms: int, everything: bool) -> list[tuple[int, Event]]:
        """With `everything`, later events are taken too, and dated `until_ms`."""
        taken = []
        while self._messages and (everything or self._messages[0][0] <= until_ms):
            time_ms, message = self._messages.popleft()
            taken.append((min(time_ms, until_ms), decode_record(time_ms, message).message.event))
        return taken

    def log_at(self, mono_ms: int) -> None:
        """With no broker, nothing is gained if events wait."""

    async def connect(self) -> None:
        pass

    async def send(self, messages: list[bytes]) -> None:
        now_ms = time.time_ns() // 10**6
        self._messages.extend((now_ms, each) for each in messages)

    async def close(self) -> None:
        pass
