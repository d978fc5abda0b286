"""Drains the outbox. Each channel has its own loop, so that a dead one delays no other."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from schemas.store import StoreUnavailableError
from sinks.channels.base import Channel, RefusedError, TryLaterError
from sinks.links import linked
from sinks.outbox import Outbox
from sinks.settings import DETECTORS_PAGE

logger = logging.getLogger(__name__)

_POLL_S = 0.2
_DATABASE_RETRY_S = 3
_MAX_BACKOFF_S = 60
# A drain that can't deliver must end, and leaves its rows for the next run.
_DRAIN_FAILURES = 4


class Notifier:
    def __init__(
        self,
        outbox: Outbox,
        channels: Sequence[Channel],
        timeout_s: float,
        detectors_url: str = DETECTORS_PAGE,
    ) -> None:
        self.sent: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()
        self._outbox = outbox
        self._channels = channels
        self._timeout_s = timeout_s
        self._detectors_url = detectors_url
        self._failures: Counter[str] = Counter()

    async def run(self, stop: asyncio.Event) -> None:
        steps: list[Callable[[], Awaitable[float]]] = [
            self._route,
            *(partial(self._deliver, channel) for channel in self._channels),
        ]
        async with asyncio.TaskGroup() as tasks:
            for step in steps:
                tasks.create_task(_repeat(step, stop))

    async def drain(self) -> dict[str, int]:
        """Send what is there now. Returns how many deliveries each failing channel still has."""
        while not await self._route():
            pass
        left = await asyncio.gather(*map(self._drain, self._channels))
        return {channel.name: count for channel, count in zip(self._channels, left, strict=True) if count}

    async def _drain(self, channel: Channel) -> int:
        while True:
            if wait_s := await self._deliver(channel):
                left, due_in_s = await asyncio.to_thread(self._outbox.pending, channel.name)
                if not left or self._failures[channel.name] >= _DRAIN_FAILURES or due_in_s > _MAX_BACKOFF_S:
                    return left
                await asyncio.sleep(wait_s)

    async def _route(self) -> float:
        """Like `_deliver`, returns how long to wait before the next call."""
        for_people = [channel.name for channel in self._channels if channel.for_people]
        for_all = [channel.name for channel in self._channels if not channel.for_people]
        return 0 if await asyncio.to_thread(self._outbox.route, for_people, for_all) else _POLL_S

    async def _deliver(self, channel: Channel) -> float:
        # The lease outlasts any send, so another sender takes over only from one that has died.
        delivery = await asyncio.to_thread(self._outbox.take, channel.name, 2 * self._timeout_s)
        if delivery is None:
            return _POLL_S
        event, body = linked(delivery.event, delivery.body, self._detectors_url)
        try:
            await asyncio.wait_for(channel.send(event, body), self._timeout_s)
        except (TryLaterError, TimeoutError) as error:
            self._failures[channel.name] += 1
            asked_s = error.wait_s if isinstance(error, TryLaterError) else 0
            reason = str(error) or "timed out"
            await asyncio.to_thread(
                self._outbox.postpone, delivery, max(asked_s, _backoff_s(delivery.attempts)), reason
            )
            logger.warning("%s: event %s will be tried again: %s", channel.name, delivery.event.id, reason)
            return max(asked_s, _backoff_s(self._failures[channel.name]))
        except RefusedError as refusal:
            await asyncio.to_thread(self._outbox.give_up, delivery, str(refusal))
            logger.error("%s: event %s was refused for good: %s", channel.name, delivery.event.id, refusal)
            self.refused[channel.name] += 1
        else:
            await asyncio.to_thread(self._outbox.mark_sent, delivery)
            logger.info("%s: sent event %s", channel.name, delivery.event.id)
            self.sent[channel.name] += 1
        self._failures[channel.name] = 0
        return 0


def _backoff_s(failures: int) -> float:
    return min(0.25 * 2.0 ** min(failures, 16), _MAX_BACKOFF_S)


async def _repeat(step: Callable[[], Awaitable[float]], stop: asyncio.Event) -> None:
    while not stop.is_set():
        try:
            wait_s = await step()
        except StoreUnavailableError as error:
            logger.warning("%s; trying again in %d s", error, _DATABASE_RETRY_S)
            wait_s = _DATABASE_RETRY_S
        if wait_s:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), wait_s)
