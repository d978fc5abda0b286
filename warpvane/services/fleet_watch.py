"""`watch --prometheus`: a pipeline for each cluster in Prometheus, in this process."""

import asyncio
import heapq
import logging
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress

from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.follower import FIRST_START_MS, WARM_UP_MS, Follower, Pace, Resumption, Stretch
from collectors.prometheus.kept_runs import inferred_runs
from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.errors import UserError
from schemas.events import NODE_GONE_MS, Event, SourceStatus, Timed
from schemas.incidents import Change
from schemas.store import FencedError, Store, StoreUnavailableError
from schemas.text import counted
from sinks.alerts.storage_alarm import StorageAlarm
from sinks.history.baselines import BaselinesResetError
from stream_jobs.stepped_cluster import SteppedCluster
from warpvane.services.following import stretches
from warpvane.services.monitoring.probe import Metric, PlainProbe, Values, coverage_metrics
from warpvane.services.watcher_queue import WatcherQueue
from warpvane.settings.all import Settings

logger = logging.getLogger(__name__)

# Each try asks Prometheus for the whole fleet.
_RETRY_S = 30
# To read one cluster's gap again holds up the alerts of the others.
_LONGEST_REREAD_MS = 2 * HOUR_MS
# As long as the notifier waits for a worker that is catching up.
_LONGEST_HOLD_MS = 5 * MINUTE_MS


class _RewindError(Exception):
    """A cluster needs steps that the follower has passed."""

    def __init__(self, since_ms: int) -> None:
        self.since_ms = since_ms


class FleetWatch(PlainProbe):
    def __init__(
        self,
        api: PrometheusApi,
        settings: Settings,
        store: Store,
        alarm: StorageAlarm,
        show: Callable[[Change], None],
        watcher: WatcherQueue,
        pace: Pace,
    ) -> None:
        super().__init__(lambda: self._alarm.problem or (None if self._has_polled else "it is starting"))
        self._api = api
        self._settings = settings
        self._store = store
        self._alarm = alarm
        self._show = show
        self._watcher = watcher
        self._pace = pace
        self._clusters: dict[str, SteppedCluster] = {}
        self._resumptions: dict[str, Resumption] = {}
        # What the store was last told of the source as a whole, under None, and of each cluster in it.
        self._reported: dict[str | None, SourceStatus] = {}
        self._has_polled = self._has_caught_up = False
        self._held_since_ms = 0
        # The last step in which any cluster had samples, and the first after the last break in all of them.
        self._sampled_ms = self._unbroken_since_ms = 0

    async def run(self, stop: asyncio.Event) -> None:
        since_ms = None
        while not stop.is_set():
            try:
                await self._follow(since_ms or self._pace.now_ms() - FIRST_START_MS, stop)
            except _RewindError as rewind:
                since_ms = rewind.since_ms
            except StoreUnavailableError as error:
                # The commit's fate is unknown, so we go on from what is stored.
                self._clusters, since_ms, self._has_caught_up = {}, None, False
                if not isinstance(error, BaselinesResetError):
                    logger.warning("%s; trying again", error)
                    self._alarm.note("pipeline", str(error))
                    with suppress(TimeoutError):
                        await asyncio.wait_for(stop.wait(), _RETRY_S)
            except FencedError as error:
                raise UserError("another process has taken over a cluster in this database") from error
        self._save()

    def _save(self) -> None:
        for cluster in self._clusters.values():
            # The next start reads again whatever can't be stored now.
            with suppress(StoreUnavailableError, FencedError):
                cluster.commit(is_latest=False, is_last=True)

    async def _follow(self, since_ms: int, stop: asyncio.Event) -> None:
        settings, self._resumptions = self._settings, {}
        follower = Follower(
            self._api,
            settings.prometheus,
            settings.collect.cluster,
            since_ms,
            self._pace,
            settings.kubernetes.user_label,
        )
        async with aclosing(stretches(follower, stop)) as polls:
            async for stretch in polls:
                await asyncio.to_thread(self._take, follower, stretch)

    def _take(self, follower: Follower, stretch: Stretch | None) -> None:
        status, self._has_polled = follower.status(), True
        if stretch:
            self._claim(follower, stretch)
            for name, events in stretch.events.items():
                self._feed(name, events, status, stretch.is_latest)
            self._commit(stretch)
            self._note_breaks(follower, stretch)
            # Where samples are stored late, the latest step is always empty.
            if stretch.is_latest and self._clusters:
                self._note_caught_up()
                self._report_missing(follower, stretch, status)
        # A poll that has only just begun is no sign of health.
        if status.problem or (stretch and stretch.events):
            self._report(status, None)

    def _claim(self, follower: Follower, stretch: Stretch) -> None:
        needed_ms = []
        for name in stretch.events.keys() - self._clusters.keys():
            cluster = self._clusters[name] = SteppedCluster(name, self._store, self._settings.detection)
            if not cluster.is_new and cluster.next_ms - WARM_UP_MS < follower.since_ms:
                longest_ms = _LONGEST_REREAD_MS if self._has_caught_up else NODE_GONE_MS
                needed_ms.append(max(cluster.next_ms, stretch.until_ms - longest_ms))
        for name in stretch.events.keys() & self._reported.keys():
            # Remote write sends a cluster's backlog first, so by now its gap may have been filled.
            if (status := self._reported[name]).problem:
                self._report(SourceStatus(status.source), name)
                needed_ms.append(max(self._clusters[name].next_ms, stretch.until_ms - _LONGEST_REREAD_MS))
        if needed_ms:
            raise _RewindError(min(needed_ms) - WARM_UP_MS)

    def _feed(self, name: str, events: list[Timed], status: SourceStatus, is_latest: bool) -> None:
        cluster, step_ms = self._clusters[name], self._pace.step_ms
        if name not in self._resumptions:
            # Rounded up, since a snapshot of another kind of collector may be of any time.
            after_ms = -(-cluster.next_ms // step_ms) * step_ms
            self._resumptions[name] = Resumption(after_ms, inferred_runs(cluster.runner.pipeline.bindings()))
        if not (events := self._resumptions[name].new_events(events)):
            return
        # Dated at the start of its step, a sample is in a window that has ended, and is evaluated at once.
        own: Iterator[tuple[int, Event]] = ((each.time_ms - step_ms, each.event) for each in events)
        first_ms, until_ms = events[0].time_ms - step_ms, events[-1].time_ms
        if name == self._watcher.cluster_among(self._clusters):
            # A new cluster's pods and cordons are better known early than late.
            last_ms = first_ms if cluster.is_new else until_ms
            watched = self._watcher.take(last_ms, everything=is_latest or cluster.is_new)
            own = heapq.merge(watched, own, key=lambda each: each[0])
        cluster.feed(own, until_ms, status)

    def _commit(self, stretch: Stretch) -> None:
        """Not in the middle of a gap, since the end of an old alert may be in the next stretch."""
        now_ms = self._pace.now_ms()
        if not stretch.is_latest and now_ms - stretch.until_ms > self._pace.patience_ms:
            self._held_since_ms = self._held_since_ms or now_ms
            if now_ms - self._held_since_ms < _LONGEST_HOLD_MS:
                return
        self._held_since_ms = 0
        for cluster in self._clusters.values():
            for change in cluster.commit(stretch.is_latest):
                self._show(change)
        self._alarm.note("pipeline", None)

    def _note_caught_up(self) -> None:
        if not self._has_caught_up:
            self._has_caught_up = True
            for name, cluster in self._clusters.items():
                gpus = counted(cluster.runner.pipeline.coverage(0).expected, "GPU")
                logger.info("cluster %s: following %s from %s", name, gpus, self._api.name)

    def _note_breaks(self, follower: Follower, stretch: Stretch) -> None:
        for step_ms in sorted({each.time_ms for own in stretch.events.values() for each in own}):
            if step_ms - self._sampled_ms > follower.patience_ms / 2:
                self._unbroken_since_ms = step_ms
            self._sampled_ms = max(self._sampled_ms, step_ms)

    def _report_missing(self, follower: Follower, stretch: Stretch, status: SourceStatus) -> None:
        # A Prometheus that has restarted takes a whole interval to scrape every cluster again.
        has_just_resumed = stretch.until_ms - self._unbroken_since_ms <= follower.patience_ms
        for name, cluster in self._clusters.items():
            is_missing = stretch.until_ms - cluster.next_ms > follower.patience_ms
            if is_missing and has_just_resumed:
                continue
            problem = f"{self._api.name} has new GPU series only of other clusters" if is_missing else ""
            self._report(SourceStatus(status.source, problem), name)

    def _report(self, status: SourceStatus, cluster: str | None) -> None:
        """Only a change is written, so an incident that a person has resolved stays so."""
        if status != self._reported.get(cluster):
            self._store.report_source(status, cluster)
            self._reported[cluster] = status

    def metrics(self) -> Iterator[Metric]:
        columns: list[Values] = [{}, {}, {}]
        age_s, expected, reporting = columns
        for name, cluster in dict(self._clusters).items():
            age_s[name,] = max(self._pace.now_ms() - cluster.next_ms, 0) / 1000
            expected[name,], reporting[name,] = cluster.runner.pipeline.coverage(0)
        yield from coverage_metrics(age_s, expected, reporting)
