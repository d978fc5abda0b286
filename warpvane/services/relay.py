"""`collect --prometheus`: each cluster's events go through a spool of its own, as a node collector's do."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, aclosing, closing

from msgspec import Struct

from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.follower import FIRST_START_MS, WARM_UP_MS, Follower, Pace, Resumption, Stretch
from collectors.publishing.sender import Destination, publish
from collectors.publishing.spool import Spool, monotonic_ms
from schemas.clock import MINUTE_MS
from schemas.events import NODE_GONE_MS, SourceStatus
from warpvane.services.following import stretches
from warpvane.services.monitoring.collectors import spool_metrics
from warpvane.services.monitoring.probe import Metric, PlainProbe
from warpvane.settings.common import CommonSettings

logger = logging.getLogger(__name__)

_PLACE = "place"
# A cluster that had no samples for this long before an outage is not said to be waiting for its end.
_GONE_MS = 15 * MINUTE_MS
# Older counters would come after their windows have closed.
_COUNTERS_FROM_MS = 2 * MINUTE_MS
_DRAIN_POLL_S = 0.05


class _Place(Struct):
    # Each cluster's last step that is in its spool or has been sent.
    read_ms: dict[str, int] = {}
    # By cluster and GPU, the runs that no label names.
    runs: dict[str, dict[str, str]] = {}


class Relay(PlainProbe):
    def __init__(
        self,
        api: PrometheusApi,
        settings: CommonSettings,
        open_spool: Callable[[str], Spool],
        open_destination: Callable[[str], Destination],
        pace: Pace,
        counters_only: bool = False,
    ) -> None:
        """Both functions take a cluster's name. The spool of `""` holds only our place in Prometheus."""
        super().__init__(lambda: next(filter(None, (each.held_up for each in self._all())), None))
        self._api = api
        self._settings = settings
        self._open_spool = open_spool
        self._open_destination = open_destination
        self._pace = pace
        self._counters_only = counters_only
        self._spools: dict[str, Spool] = {}
        self._resumptions: dict[str, Resumption] = {}
        self._senders: list[asyncio.Future[None]] = []
        self._reported_ms = 0

    async def run(self, stop: asyncio.Event) -> None:
        self._stop, self._finished = stop, asyncio.Event()
        with ExitStack() as self._stack:
            self._notes = self._stack.enter_context(closing(self._open_spool("")))
            self._place = self._notes.recall(_PLACE, _Place) or _Place()
            try:
                await self._follow()
            finally:
                self._finished.set()
                ended = await asyncio.gather(*self._senders, return_exceptions=True)
        for error in filter(None, ended):
            raise error

    async def _follow(self) -> None:
        settings, now_ms = self._settings, self._pace.now_ms()
        if self._counters_only:
            since_ms = now_ms - _COUNTERS_FROM_MS
            if not self._place.read_ms:
                await asyncio.to_thread(self._api.check)
        elif read_ms := max(self._place.read_ms.values(), default=None):
            since_ms = max(read_ms - WARM_UP_MS, now_ms - NODE_GONE_MS)
        else:
            since_ms = now_ms - FIRST_START_MS
            await asyncio.to_thread(self._api.check)
        follower = Follower(
            self._api,
            settings.prometheus,
            settings.collect.cluster,
            since_ms,
            self._pace,
            settings.kubernetes.user_label,
            self._counters_only,
        )
        logger.info("collecting from %s", self._api.name)
        for cluster in self._expected():
            self._spool(cluster)
        async with aclosing(stretches(follower, self._stop)) as polls:
            async for stretch in polls:
                if stretch and stretch.events:
                    self._add(follower, stretch)
                # Collectors go on watching the GPUs, so counters that fail leave nobody blind.
                elif not self._counters_only and (status := follower.status()).problem:
                    self._report(status)
                # Prometheus keeps the backlog better than a spool that would fill.
                while self._spools and not (
                    self._stop.is_set() or any(each.is_empty for each in self._all())
                ):
                    await asyncio.sleep(_DRAIN_POLL_S)

    def _add(self, follower: Follower, stretch: Stretch) -> None:
        read_ms, runs = self._place.read_ms, self._place.runs
        # An event is dated when it could first be read, so that it has a window's wait for its way to Kafka.
        to_mono_ms = follower.lag_ms + monotonic_ms() - self._pace.now_ms()
        for cluster, events in stretch.events.items():
            if not (resumption := self._resumptions.get(cluster)):
                resumption = Resumption(read_ms.get(cluster, 0), runs.get(cluster, {}))
                self._resumptions[cluster] = resumption
            if events := resumption.new_events(events):
                with (spool := self._spool(cluster)).together():
                    for time_ms, event, _ in events:
                        spool.add(event, time_ms + to_mono_ms)
                    if not self._counters_only:
                        spool.add(follower.status())
                read_ms[cluster], runs[cluster] = events[-1].time_ms, resumption.kept_runs.runs
        self._place.read_ms = {
            name: at_ms for name, at_ms in read_ms.items() if stretch.until_ms - at_ms < NODE_GONE_MS
        }
        self._place.runs = {name: own for name, own in runs.items() if name in self._place.read_ms}
        self._notes.remember(_PLACE, self._place)

    def _report(self, status: SourceStatus) -> None:
        """Repeated, so that no cluster is also taken for quiet."""
        if abs((now_ms := self._pace.now_ms()) - self._reported_ms) >= self._pace.step_ms:
            self._reported_ms = now_ms
            for cluster in self._expected():
                self._spool(cluster).add(status)

    def _expected(self) -> list[str]:
        read_ms = self._place.read_ms
        latest_ms = max(read_ms.values(), default=0)
        return [cluster for cluster, at_ms in read_ms.items() if latest_ms - at_ms < _GONE_MS]

    def _spool(self, cluster: str) -> Spool:
        if cluster not in self._spools:
            spool = self._spools[cluster] = self._stack.enter_context(closing(self._open_spool(cluster)))
            sender = asyncio.ensure_future(
                publish(spool, self._open_destination(cluster), self._until_finished())
            )
            # A sender ends early only when its destination refuses us for good.
            sender.add_done_callback(lambda _: self._stop.set())
            self._senders.append(sender)
        return self._spools[cluster]

    async def _until_finished(self) -> None:
        await self._finished.wait()

    def _all(self) -> list[Spool]:
        """A copy, since monitoring asks from another thread."""
        return list(self._spools.values())

    def metrics(self) -> Iterator[Metric]:
        return spool_metrics(self._all())
