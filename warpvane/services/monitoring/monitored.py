"""Serves a service's health and metrics while it runs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from warpvane.services.monitoring.probe import LoopCheck, Posts, Probe, ServiceSettings


@asynccontextmanager
async def monitored(
    settings: ServiceSettings, probe: Probe, posts: Posts | None = None
) -> AsyncIterator[None]:
    if not settings.listen:
        yield
        return
    # Prometheus's library is loaded only by a service that listens.
    from warpvane.services.monitoring.server import serving

    loop_check = LoopCheck()
    with serving(settings.address(), probe, loop_check, posts or {}):
        keeping = asyncio.ensure_future(loop_check.keep())
        try:
            yield
        finally:
            keeping.cancel()
