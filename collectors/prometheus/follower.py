"""Follows Prometheus as a log: reads on from a cursor, up to a little before the present."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.fleet import ByCluster, CounterReader, FleetReader
from collectors.prometheus.kept_runs import KeptRuns
from collectors.recordings.exporter.histories import USUAL_INTERVAL_MS
from collectors.settings import USER_LABEL, PrometheusSettings
from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.errors import UserError
from schemas.events import Bindings, Inventory, Samples, SourceStatus, Status, Timed
from schemas.text import clean_name, digest, duration

logger = logging.getLogger(__name__)

# Long enough for most pending periods to have passed, so that trouble which is under way alerts at once.
FIRST_START_MS = 30 * MINUTE_MS
# A reader that resumes needs this much of the past to know its targets, its GPUs and their old Xids.
WARM_UP_MS = 15 * MINUTE_MS
# VictoriaMetrics gives its latest samples only to an instant query.
_FRESH_MS = MINUTE_MS
# Steps that are still empty at this age are not asked for again.
_SETTLED_MS = 30 * MINUTE_MS
_LONGEST_LAG_MS = 10 * MINUTE_MS
_MISSED_SCRAPES = 2.5


def wall_ms() -> int:
    return time.time_ns() // 10**6


class Pace(NamedTuple):
    step_ms: int = USUAL_INTERVAL_MS
    # A sample is dated when its scrape begins, and stored up to a scrape's timeout later.
    lag_ms: int = 12_000
    # With a step's wait it is less than `node_silent`'s pending period, and more than a restart takes.
    patience_ms: int = 150_000
    now_ms: Callable[[], int] = wall_ms


class Stretch(NamedTuple):
    # The last step that had samples.
    until_ms: int
    events: ByCluster
    # Nothing more can be read yet.
    is_latest: bool


class Follower:
    """`poll` blocks. The other methods may be called meanwhile, from another thread."""

    def __init__(
        self,
        api: PrometheusApi,
        settings: PrometheusSettings,
        cluster: str,
        since_ms: int,
        pace: Pace,
        user_label: str = USER_LABEL,
        counters_only: bool = False,
    ) -> None:
        """`cluster` is for series that name none."""
        self.pace = pace
        self.lag_ms = pace.lag_ms
        self.since_ms = self._cursor_ms = self._empty_until_ms = self._due_ms = since_ms
        self._api = api
        self._narrowed = " that --match allows" if settings.match else ""
        self._source = clean_name(f"{api.name} {digest(settings.match, settings.tenant)[:6]}")
        reader = CounterReader if counters_only else FleetReader
        self._reader = reader(api, settings, cluster, pace.step_ms, user_label)
        self._wanted = "workload counters" if counters_only else "GPU series"
        self._interval_ms = self._lag_changed_ms = 0
        # Since when we have waited for samples, and why the last poll gave none.
        self._waiting_since_ms: int | None = None
        self._cause: str | None = None
        self._is_empty = False

    @property
    def patience_ms(self) -> float:
        """How long samples may stay away."""
        return max(self.pace.patience_ms, _MISSED_SCRAPES * self._interval_ms)

    def status(self) -> SourceStatus:
        since_ms, cause = self._waiting_since_ms, self._cause
        patience_ms = self.patience_ms if self._is_empty else self.pace.patience_ms
        if since_ms is None or self.pace.now_ms() - since_ms < patience_ms:
            return SourceStatus(self._source)
        return SourceStatus(self._source, cause or f"{self._api.name} answers too slowly")

    def wait_s(self) -> float:
        """Until another step is due."""
        due_ms = self._due_ms + self.pace.step_ms + self.lag_ms
        return min(max(due_ms - self.pace.now_ms(), 0), self.pace.step_ms) / 1000

    def poll(self) -> Stretch | None:
        """None if Prometheus failed. The next poll then asks for the same steps."""
        began_ms, before_ms = self.pace.now_ms(), self._cursor_ms
        if self._waiting_since_ms is None:
            self._waiting_since_ms = began_ms
        try:
            stretch = self._read(began_ms)
        except UserError as error:
            if str(error) != self._cause:
                logger.warning("%s; trying again", error)
            self._cause, self._is_empty = str(error), False
            return None
        if self._cause and not self._is_empty:
            logger.info("%s answers again", self._api.name)
        now_ms, self._is_empty = self.pace.now_ms(), not stretch.events
        if self._is_empty and self._cursor_ms == self.since_ms and not self._cause:
            logger.warning(
                "%s has no recent %s%s; waiting for some", self._api.name, self._wanted, self._narrowed
            )
        self._cause = (
            f"{self._api.name} has no new {self._wanted}{self._narrowed}" if self._is_empty else None
        )
        is_recent = now_ms - stretch.until_ms < self.lag_ms + self.patience_ms
        catches_up = stretch.until_ms - before_ms >= 2 * (now_ms - began_ms)
        if stretch.events and (is_recent or catches_up):
            self._waiting_since_ms = None
        return stretch

    def _read(self, now_ms: int) -> Stretch:
        reader, step_ms = self._reader, self.pace.step_ms
        try:
            self._adjust_lag(now_ms)
        finally:
            # After a failure too, so that the next poll waits for the next step.
            self._due_ms = (now_ms - self.lag_ms) // step_ms * step_ms
        since_ms, due_ms = max(self._cursor_ms, self._empty_until_ms), self._due_ms
        fresh_ms = max(min((now_ms - _FRESH_MS) // step_ms, due_ms // step_ms) * step_ms, since_ms)
        singly = (
            reader.stretches(at_ms, min(at_ms + step_ms, due_ms))
            for at_ms in range(fresh_ms, due_ms, step_ms)
        )
        for until_ms, events in chain(reader.stretches(since_ms, fresh_ms), *singly):
            if events:
                # The steps after the last sample may yet be filled, as when remote write is behind.
                self._cursor_ms = max(own[-1].time_ms for own in events.values())
                self._interval_ms = max(_intervals_ms(events), default=self._interval_ms)
                return Stretch(self._cursor_ms, events, until_ms == due_ms)
            if until_ms < now_ms - _SETTLED_MS:
                self._empty_until_ms = until_ms
        return Stretch(self._cursor_ms, {}, True)

    def _adjust_lag(self, now_ms: int) -> None:
        """Read too early, every step would lack the same nodes: those that are scraped near its end."""
        least_ms = self.pace.lag_ms
        if self._reader.was_read_too_early():
            self.lag_ms, self._lag_changed_ms = min(self.lag_ms + least_ms, _LONGEST_LAG_MS), now_ms
            logger.info(
                "%s stores samples late, so we wait %s for them", self._api.name, duration(self.lag_ms / 1000)
            )
        elif self.lag_ms > least_ms and now_ms - self._lag_changed_ms > HOUR_MS:
            self.lag_ms, self._lag_changed_ms = max(self.lag_ms * 3 // 4, least_ms), now_ms


def _intervals_ms(events: ByCluster) -> Iterator[int]:
    return (each.event.interval_ms for own in events.values() for each in own if type(each.event) is Samples)


class Resumption:
    """Passes over one cluster's events up to `after_ms`, but for each node's last state snapshots."""

    def __init__(self, after_ms: int, runs: Mapping[str, str]) -> None:
        """`runs` has each GPU's inferred run at that time."""
        self.kept_runs = KeptRuns(runs)
        self._after_ms = after_ms
        self._snapshots: dict[tuple[str, type], Inventory | Bindings | Status] = {}

    def new_events(self, events: list[Timed]) -> list[Timed]:
        return self.kept_runs.renamed(self._after(events))

    def _after(self, events: list[Timed]) -> list[Timed]:
        new = []
        for each in events:
            if each.time_ms > self._after_ms:
                new.append(each)
            elif isinstance(each.event, Inventory | Bindings | Status):
                self._snapshots[each.event.node, type(each.event)] = each.event
        if not (new and self._snapshots):
            return new
        snapshots, self._snapshots = self._snapshots, {}
        # A node that has left since must not be brought back.
        present = {each.event.node for each in new if type(each.event) is Samples}
        return [Timed(new[0].time_ms, each) for each in snapshots.values() if each.node in present] + new
