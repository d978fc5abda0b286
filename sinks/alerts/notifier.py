"""Runs the routing and the senders. Each channel has its own loop, so that a dead one delays no other."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from sqlalchemy import select

from schemas.store import StoreUnavailableError
from sinks.alerts.channels.base import Channel, RefusedError, TryLaterError
from sinks.alerts.channels.http import new_client, request
from sinks.alerts.digest import send_digests
from sinks.alerts.dispatch import ROUTING_BATCH, has_unrouted, route_outbox
from sinks.alerts.future_times import pull_back_future_times
from sinks.alerts.grouping import Grouper
from sinks.alerts.queue import DeliveryQueue
from sinks.alerts.review import Review
from sinks.alerts.routes import Routes
from sinks.alerts.sender import Sender
from sinks.alerts.storage_alarm import StorageAlarm
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.alerts.watchdog import Watchdog
from sinks.alerts.weekly import ReportWriter, WeeklyReports
from sinks.database import tables
from sinks.database.connection import Database

logger = logging.getLogger(__name__)

_ROUTE_EVERY_S, _SEND_EVERY_S, _REVIEW_EVERY_S = 0.1, 0.5, 1
_DATABASE_RETRY_S, _REPORT_EVERY_S = 3, 10
# A drain that can't deliver must end, and leaves its rows for the next run.
_DRAIN_FAILURES, _DRAIN_WAIT_S = 4, 60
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
        self._review_every_s: float = _REVIEW_EVERY_S
        self._failing: set[str] = set()

    @property
    def problem(self) -> str | None:
        return self.storage.problem or (None if self._has_routed else "it is starting")

    @property
    def is_routing(self) -> bool:
        return time.monotonic() - self._reviewed_at_s < _STALLED_S

    async def run(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_repeat(self._route, stop, _ROUTE_EVERY_S))
            for sender in self.senders:
                tasks.create_task(_repeat(partial(self._send, sender), stop, _SEND_EVERY_S, sender.wake))
            tasks.create_task(_repeat(self.storage.step, stop, _SEND_EVERY_S))
            if self.reports:
                tasks.create_task(_repeat(self.reports.step, stop, _REPORT_EVERY_S))
            if self._settings.heartbeat_url:
                tasks.create_task(self._beat(stop))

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
                await asyncio.sleep(min(max(due_in_s, _ROUTE_EVERY_S), _SEND_EVERY_S))
                await asyncio.to_thread(self.decide, False, True)

    async def _send(self, sender: Sender) -> bool:
        with self.storage.watching(f"channel {sender.name}"):
            return await sender.step()

    async def _route(self) -> bool:
        self.turned_at_s = time.monotonic()
        # After a failure, only the whole of the work can show that the database takes it again.
        review = not self._registered or self.turned_at_s - self._reviewed_at_s >= self._review_every_s
        try:
            with self.storage.watching("routing"):
                if not (review or await asyncio.to_thread(self._has_unrouted)):
                    return False
                more = await asyncio.to_thread(self.decide, review, False)
        except StoreUnavailableError:
            # It may come back as an older copy, which lacks a channel's row.
            self._registered = False
            await asyncio.to_thread(self._forget_if_away)
            raise
        self._has_routed = True
        if review:
            # With thousands of open alerts, it still takes only a tenth of the time.
            taken_s = time.monotonic() - self.turned_at_s
            self._review_every_s = min(max(10 * taken_s, _REVIEW_EVERY_S), _STALLED_S / 2)
        for sender in self.senders:
            sender.wake.set()
        return more

    def _forget_if_away(self) -> None:
        """Resets the watchdog only if reads fail too.

        On a full disk its alert must keep failing, to be noticed.
        """
        try:
            self._has_unrouted()
        except StoreUnavailableError:
            self._watchdog.forget()

    def _has_unrouted(self) -> bool:
        with alert_transaction(self._database, write=False) as transaction:
            return has_unrouted(transaction)

    def decide(self, review: bool = True, draining: bool = False) -> bool:
        """In one transaction, so that no sender sees a storm before it is held. True if more rows wait."""
        with alert_transaction(self._database) as transaction:
            self._register(transaction)
            offset_s = transaction.now.timestamp() - time.monotonic()
            set_back = self._clock_offset_s is not None and self._clock_offset_s - offset_s > _CLOCK_STEP_S
            if set_back or review:
                pull_back_future_times(transaction, self._settings, set_back)
            more = route_outbox(transaction, self._routes, self._topic) == ROUTING_BATCH
            if review and not more:
                self._review.run(transaction)
                if not draining:
                    send_digests(transaction, self._routes)
                    self._failing = self._watchdog.run(transaction)
            delivery = tables.deliveries.c
            for channel in self._routes.channels:
                waiting = select(delivery.id).where(
                    delivery.channel == channel.name, delivery.state == "pending"
                )
                if channel.backlog != "all" and transaction.connection.scalar(waiting.limit(1)):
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
                await _sleep(self._settings.heartbeat_every_s if alive else _SEND_EVERY_S, stop)


async def _repeat(
    step: Callable[[], Awaitable[bool]],
    stop: asyncio.Event,
    every_s: float,
    wake: asyncio.Event | None = None,
) -> None:
    """`step` returns whether it has more to do."""
    while not stop.is_set():
        try:
            if not await step():
                await _sleep(every_s, wake or stop)
        except StoreUnavailableError as error:
            logger.warning("%s; trying again in %d s", error, _DATABASE_RETRY_S)
            await _sleep(_DATABASE_RETRY_S, stop)


async def _sleep(seconds: float, until: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(until.wait(), seconds)
