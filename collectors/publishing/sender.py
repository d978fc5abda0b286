"""Drains a spool in order, with one request in flight."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Coroutine
from typing import Any, Protocol

from collectors.publishing.batching import LogState
from collectors.publishing.spool import Spool
from schemas.cluster import Problem

logger = logging.getLogger(__name__)

_MAX_BACKOFF_S = 10
_LAST_SEND_S = 5
_REMIND_S = 60


class UnavailableError(Exception):
    """The destination may accept the events later."""


class Destination(Protocol):
    @property
    def problem(self) -> Problem | None: ...

    def log_at(self, mono_ms: int) -> LogState | None:
        """The state of the cluster's log at that moment, if it is known."""

    async def connect(self) -> None:
        """Separate from `send`, so that no time passes between working out an event's age and sending it."""

    async def send(self, messages: list[bytes]) -> None:
        """Returns once the events are stored.

        Raises `UnavailableError`, or a `UserError` that ends the collector.
        """

    async def close(self) -> None: ...


async def publish(spool: Spool, destination: Destination, produce: Coroutine[Any, Any, None]) -> None:
    """Send for as long as `produce` runs, and a moment longer. What is left stays in the spool."""
    producing = asyncio.ensure_future(produce)
    sending = asyncio.ensure_future(_send(spool, destination, producing))
    try:
        await asyncio.wait([producing, sending], return_when=asyncio.FIRST_COMPLETED)
        spool.filled.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(sending, _LAST_SEND_S)
    finally:
        producing.cancel()
        await asyncio.wait([producing])
        await destination.close()
    producing.result()
    if not spool.is_empty:
        logger.warning("stopping with events that are not sent yet")


async def _send(spool: Spool, destination: Destination, producing: asyncio.Future[None]) -> None:
    failures, remind_at_s = 0, 0.0
    while not (spool.is_empty and producing.done()):
        if not (spool.is_due or producing.done()):
            spool.filled.clear()
            await spool.filled.wait()
            continue
        try:
            await destination.connect()
            batch = spool.peek()
            if batch.messages:
                await destination.send(batch.messages)
        except UnavailableError as error:
            # One failure alone is routine: a leader has moved, or a login has expired.
            if failures and time.monotonic() >= remind_at_s:
                logger.warning("%s; events wait in the spool", error)
                remind_at_s = time.monotonic() + _REMIND_S
            failures, spool.held_up = failures + 1, str(error)
            spool.failed_sends += 1
            # Spread out, so that a whole fleet doesn't come back in the same instant.
            await asyncio.sleep(min(0.25 * 2.0 ** min(failures, 8), _MAX_BACKOFF_S) * random.uniform(0.5, 1))
            continue
        spool.acknowledge(batch)
        if remind_at_s:
            logger.info("sending again")
        failures, remind_at_s, spool.held_up = 0, 0, None
        # A file never makes us wait, and a long backlog must not hold up sampling.
        await asyncio.sleep(0)
