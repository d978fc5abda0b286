"""Takes one channel's deliveries from the queue and sends them."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Awaitable
from functools import partial

from schemas.store import StoreUnavailableError
from sinks.alerts.channels.base import RefusedError, TryLaterError
from sinks.alerts.queue import Delivery, DeliveryQueue, Failure

logger = logging.getLogger(__name__)

WAITING_REST_S, _IDLE_REST_S = 0.5, 30
_RESEND_BATCH = 64
# Time to record the outcome, after the send's own deadline.
_LEASE_MARGIN_S = 5


async def attempt(sending: Awaitable[object], timeout_s: float) -> Failure | None:
    try:
        await asyncio.wait_for(sending, timeout_s)
    except TimeoutError:
        return TryLaterError("timed out")
    except (TryLaterError, RefusedError) as failure:
        return failure
    except Exception as error:
        # One message that trips a fault of ours mustn't stop the rest. The error's text might hold a secret.
        logger.error("".join(traceback.format_tb(error.__traceback__)))
        return RefusedError(f"a fault in Warpvane: {type(error).__name__}")
    return None


class Sender:
    def __init__(self, queue: DeliveryQueue, timeout_s: float) -> None:
        self.name = queue.channel.name
        self.queue = queue
        self.wake = asyncio.Event()
        # Whether its channel had deliveries when the router last looked, due or not.
        self.has_waiting = True
        self.sent = self.refused = 0
        self._timeout_s = timeout_s
        self._resend_at_s = 0.0
        self._unrecorded: list[tuple[Delivery, Failure | None]] = []

    def rest_s(self) -> float:
        """How long to sleep after a step that found nothing to send, unless it is woken."""
        if self.has_waiting:
            return WAITING_REST_S
        if self.queue.channel.resend_s is None:
            return _IDLE_REST_S
        return min(self._resend_at_s - time.monotonic(), _IDLE_REST_S)

    async def step(self) -> bool:
        """Returns whether there was anything to send."""
        self.wake.clear()
        # What went out just as the database failed must not go out again.
        if not self._unrecorded:
            await self._resend_if_due()
            # The lease outlasts any send, so another sender takes over only from one that has died.
            lease_s = min(2 * self._timeout_s, self._timeout_s + _LEASE_MARGIN_S)
            if not (deliveries := await asyncio.to_thread(self.queue.take, lease_s)):
                return False
            failures = await asyncio.gather(*map(self._send, deliveries))
            self._unrecorded = list(zip(deliveries, failures, strict=True))
        await asyncio.to_thread(self.queue.finish, self._unrecorded)
        self._unrecorded = []
        return True

    async def _send(self, delivery: Delivery) -> Failure | None:
        notice = delivery.notice
        notice.remember = partial(self._remember, delivery)
        failure = await attempt(self.queue.channel.send(notice), self._timeout_s)
        what = f"{self.name}: {notice.reason} {notice.event.id}"
        if failure is None:
            self.sent += 1
            logger.info("%s: sent event %s (%s)", self.name, notice.event.id, notice.reason)
        elif isinstance(failure, RefusedError):
            self.refused += 1
            logger.error("%s was refused for good: %s", what, failure)
        else:
            logger.warning("%s will be tried again: %s", what, failure)
        return failure

    async def _remember(self, delivery: Delivery) -> None:
        # It is stored again with the outcome.
        with contextlib.suppress(StoreUnavailableError):
            await asyncio.to_thread(self.queue.remember, delivery)

    async def _resend_if_due(self) -> None:
        channel = self.queue.channel
        if channel.resend_s is None or time.monotonic() < self._resend_at_s:
            return
        notices = await asyncio.to_thread(self.queue.notices_to_resend)
        self._resend_at_s = time.monotonic() + channel.resend_s
        failure = None
        for start in range(0, len(notices), _RESEND_BATCH):
            batch = notices[start : start + _RESEND_BATCH]
            if failure := await attempt(channel.resend(batch), self._timeout_s):
                logger.warning("%s: what is open couldn't be sent again: %s", self.name, failure)
                break
        if notices:
            await asyncio.to_thread(self.queue.note_resent, failure)
