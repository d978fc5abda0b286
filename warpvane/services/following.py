"""Runs a Prometheus follower beside an event loop, for `watch` and `collect`."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress

from collectors.prometheus.follower import Follower, Stretch
from schemas.clock import MINUTE_MS
from schemas.text import duration
from warpvane.doctor.threads import Daemons

logger = logging.getLogger(__name__)

_LOOK_EVERY_S = 5
_SAY_EVERY_MS = MINUTE_MS


async def stretches(follower: Follower, stop: asyncio.Event) -> AsyncGenerator[Stretch | None]:
    """Gives None for a poll that has failed or is taking long, so that the caller can report its status."""
    stopping, pace = asyncio.ensure_future(stop.wait()), follower.pace
    said_ms = pace.now_ms()
    try:
        while not stop.is_set():
            # A request can't be interrupted, and must not hold up a stop.
            polling = asyncio.wrap_future(Daemons().submit(follower.poll))
            either: list[asyncio.Future[object]] = [polling, stopping]  # type: ignore[list-item]
            wait_s = min(_LOOK_EVERY_S, pace.step_ms / 1000)
            while not (await asyncio.wait(either, timeout=wait_s, return_when=asyncio.FIRST_COMPLETED))[0]:
                yield None
            if not polling.done():
                polling.cancel()
                return
            yield (stretch := polling.result())
            if not stretch or stretch.is_latest:
                # The events of a large fleet are not kept for the wait.
                del stretch, polling, either
                said_ms = pace.now_ms()
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), follower.wait_s())
            elif pace.now_ms() - said_ms >= _SAY_EVERY_MS:
                said_ms = pace.now_ms()
                logger.info(
                    "catching up with Prometheus: %s behind", duration((said_ms - stretch.until_ms) / 1000)
                )
    finally:
        stopping.cancel()
