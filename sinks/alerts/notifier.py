"""Runs the routing and the senders. Each channel has its own loop, so that a dead one delays no other."""

import asyncio
import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from schemas.store import StoreUnavailableError
from sinks.alerts.channels.base import Channel, RefusedError, TryLaterError
from sinks.alerts.channels.http import new_client, request
from sinks.alerts.digest import send_digests
from sinks.alerts.dispatch import route_outbox
from sinks.alerts.future_times import pull_back_future_times
from sinks.alerts.grouping import Grouper
from sinks.alerts.pending_work import PendingWork, find_work, waiting_channels
from sinks.alerts.queue import DeliveryQueue
from sinks.alerts.review import Review
from sinks.alerts.routes import Routes
from sinks.alerts.sender import WAITING_REST_S, Sender
from sinks.alerts.storage_alarm import StorageAlarm
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.alerts.watchdog import Watchdog
from sinks.alerts.weekly import ReportWriter, WeeklyReports
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.outbox_listener import watch_outbox

logger = logging.getLogger(__name__)

_LOOK_EVERY_S, _CHECK_EVERY_S = 1, 0.5
# A review comes sooner after new revisions. With thousands of open alerts it comes later, so that it
# takes only this share of a core. A silence that ends calls for one at once.
_BUSY_REVIEW_EVERY_S, _IDLE_REVIEW_EVERY_S, _REVIEW_SHARE = 1, 5, 0.005
_DATABASE_RETRY_S, _REPORT_EVERY_S = 3, 10
# A drain that can't deliver must end, and leaves its rows for the next run.
_DRAIN_FAILURES, _DRAIN_WAIT_S, _DRAIN_REST_S = 4, 60, 0.1
# Routing that has stood still this long isn't alive.
_STALLED_S = 30
# A smaller step of the clock delays an alert no more than a retry does.
_CLOCK_STEP_S = 10


class Notifier:
    def __init__(
        self,
        database: Database,
        routes: Routes,
        topic: Channel | None = None,
        write_report: ReportWriter | None = None,
    ) -> None:
        self._database = database
        self._routes = routes
        self._settings = settings = routes.settings
        self._topic = topic
        # In shadow mode the topic's events wait, so that its consumers miss nothing.
        sent_to = [*routes.channels, *([topic] if topic and not settings.shadow else [])]
        self.senders = [Sender(DeliveryQueue(database, routes, each), settings.timeout_s) for each in sent_to]
        self._review = Review(routes)
        self._watchdog = Watchdog(settings, [each.name for each in sent_to])
        self.storage = StorageAlarm(routes)
        self.reports = write_report and WeeklyReports(database, routes, write_report)
        self._has_routed = False
        # The wall clock less the monotonic one, which changes when the wall clock is set.
        self._clock_offset_s: float | None = None
        self.turned_at_s = time.monotonic()
        self._registered = False
        self._reviewed_at_s = -math.inf
        # Of the last two, since one alone may have had to read every incident.
        self._reviews_cpu_s = deque([0.0], maxlen=2)
        self._has_unreviewed = self._is_review_owed = False
        # The watchdog must look several times within its own periods.
        periods_s = filter(None, (settings.quiet_after_s, settings.behind_after_s, settings.stale_after_s))
        self._idle_review_every_s = min([_IDLE_REVIEW_EVERY_S, *(each / 20 for each in periods_s)])
        self._silences_in_force: set[str] = set()
        self._waiting_channels: set[str] = set()
        self._news = asyncio.Event()
        self._failing: set[str] = set()

    @property
    def problem(self) -> str | None:
        return self.storage.problem or (None if self._has_routed else "it is starting")

    @property
    def is_routing(self) -> bool:
        return time.monotonic() - self._reviewed_at_s < _STALLED_S

    async def run(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            listener = tasks.create_task(watch_outbox(self._database, self._news.set))
            tasks.create_task(_repeat(self._route, stop, lambda: _LOOK_EVERY_S, self._news))
            for sender in self.senders:
                tasks.create_task(_repeat(partial(self._send, sender), stop, sender.rest_s, sender.wake))
            tasks.create_task(_repeat(self.storage.step, stop, lambda: _CHECK_EVERY_S))
            if self.reports:
                tasks.create_task(_repeat(self.reports.step, stop, lambda: _REPORT_EVERY_S))
            if self._settings.heartbeat_url:
                tasks.create_task(self._beat(stop))
            await stop.wait()
            listener.cancel()
            for wake in (self._news, *(each.wake for each in self.senders)):
                wake.set()

    @contextlib.asynccontextmanager
    async def in_background(self) -> AsyncIterator[None]:
        """Alerts go out while the caller works. If sending them breaks, so does the caller."""
        stop = asyncio.Event()
        caller, running = asyncio.current_task(), asyncio.ensure_future(self.run(stop))
        running.add_done_callback(lambda _: stop.is_set() or (caller and caller.cancel()))
        try:
            yield
        finally:
            stop.set()
            await running

    async def drain(self) -> dict[str, int]:
        """Send what is there now. Returns how many deliveries each failing channel still has."""
        while await asyncio.to_thread(self.decide, True, True):
            pass
        left = await asyncio.gather(*map(self._drain, self.senders))
        return {each.name: count for each, count in zip(self.senders, left, strict=True) if count}

    async def _drain(self, sender: Sender) -> int:
        while True:
            if not await sender.step():
                left, due_in_s = await asyncio.to_thread(sender.queue.waiting)
                if not left or sender.queue.failures >= _DRAIN_FAILURES or due_in_s > _DRAIN_WAIT_S:
                    return left
                await asyncio.sleep(min(max(due_in_s, _DRAIN_REST_S), WAITING_REST_S))
                await asyncio.to_thread(self.decide, False, True)

    async def _send(self, sender: Sender) -> bool:
        with self.storage.watching(f"channel {sender.name}"):
            return await sender.step()

    async def _route(self) -> bool:
        self.turned_at_s = time.monotonic()
        self._news.clear()
        try:
            with self.storage.watching("routing"):
                more = await asyncio.to_thread(self.turn)
        except StoreUnavailableError:
            # It may come back as an older copy, which lacks a channel's row.
            self._registered = False
            await asyncio.to_thread(self._forget_if_away)
            raise
        self._has_routed = True
        for sender in self.senders:
            sender.has_waiting = sender.name in self._waiting_channels
            if sender.has_waiting:
                sender.wake.set()
        return more

    def turn(self) -> bool:
        """Decides if anything calls for it, and otherwise only reads. True if more rows wait."""
        work = self._find_work()
        self._waiting_channels = work.channels
        if not self._silences_in_force <= work.silences_in_force:
            self._is_review_owed = True
        self._silences_in_force = work.silences_in_force
        # After a failure, only the whole of the work can show that the database takes it again.
        review = not self._registered or self._is_review_owed or self._is_review_due()
        if not (review or work.has_unrouted or any(map(self._may_hold, self._routes.channels))):
            return False
        more = self.decide(review)
        # A review waits until all is routed.
        self._is_review_owed &= more
        self._has_unreviewed = more or (not review and (work.has_unrouted or self._has_unreviewed))
        return more

    def _is_review_due(self) -> bool:
        wanted_s = 0 if self._has_unreviewed else self._idle_review_every_s
        affordable_s = min(min(self._reviews_cpu_s) / _REVIEW_SHARE, _STALLED_S / 2)
        return time.monotonic() - self._reviewed_at_s >= max(wanted_s, affordable_s, _BUSY_REVIEW_EVERY_S)

    def _may_hold(self, channel: Channel) -> bool:
        return channel.backlog != "all" and channel.name in self._waiting_channels

    def _forget_if_away(self) -> None:
        """Resets the watchdog only if reads fail too.

        On a full disk its alert must keep failing, to be noticed.
        """
        try:
            self._find_work()
        except StoreUnavailableError:
            self._watchdog.forget()

    def _find_work(self) -> PendingWork:
        with alert_transaction(self._database, write=False) as transaction:
            return find_work(transaction)

    def decide(self, review: bool = True, draining: bool = False) -> bool:
        """In one transaction, so that no sender sees a storm before it is held. True if more rows wait."""
        with alert_transaction(self._database) as transaction:
            self._register(transaction)
            offset_s = transaction.now.timestamp() - time.monotonic()
            set_back = self._clock_offset_s is not None and self._clock_offset_s - offset_s > _CLOCK_STEP_S
            if set_back or review:
                pull_back_future_times(transaction, self._settings, set_back)
            more = route_outbox(transaction, self._routes, self._topic)
            if review and not more:
                started_s = time.thread_time()
                self._review.run(transaction)
                self._reviews_cpu_s.append(time.thread_time() - started_s)
                if not draining:
                    send_digests(transaction, self._routes)
                    self._failing = self._watchdog.run(transaction)
            self._waiting_channels = waiting_channels(transaction)
            for channel in filter(self._may_hold, self._routes.channels):
                grouper = Grouper(transaction, channel, self._settings)
                grouper.hold()
                if not more:
                    grouper.release(at_once=draining)
        self._registered, self._clock_offset_s = True, offset_s
        if review:
            self._reviewed_at_s = time.monotonic()
        return more

    def _register(self, transaction: AlertTransaction) -> None:
        if self.senders and not self._registered:
            rows = [
                {
                    "name": each.name,
                    "not_before": transaction.now,
                    "digest_at": transaction.now,
                    "refused": False,
                }
                for each in self.senders
            ]
            transaction.connection.execute(
                self._database.insert(tables.channels).on_conflict_do_nothing(), rows
            )

    async def _beat(self, stop: asyncio.Event) -> None:
        """Pings the heartbeat URL, whose monitor alerts when we can't store or have no channel left."""
        platform = {each.name for each in self._routes.platform}
        async with new_client() as client:
            ping = partial(request, client, "GET", self._settings.heartbeat_url)
            while not stop.is_set():
                alive = self.is_routing and not (self.problem or (platform and platform <= self._failing))
                if alive:
                    try:
                        await asyncio.wait_for(ping(), self._settings.timeout_s)
                    except (TryLaterError, RefusedError, TimeoutError) as error:
                        logger.warning("the heartbeat failed: %s", str(error) or "timed out")
                await _sleep(self._settings.heartbeat_every_s if alive else _CHECK_EVERY_S, stop)


async def _repeat(
    step: Callable[[], Awaitable[bool]],
    stop: asyncio.Event,
    rest_s: Callable[[], float],
    wake: asyncio.Event | None = None,
) -> None:
    """`step` returns whether it has more to do."""
    while not stop.is_set():
        try:
            if not await step():
                await _sleep(rest_s(), wake or stop)
        except StoreUnavailableError as error:
            logger.warning("%s; trying again in %d s", error, _DATABASE_RETRY_S)
            await _sleep(_DATABASE_RETRY_S, stop)


async def _sleep(seconds: float, until: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await until.wait()
