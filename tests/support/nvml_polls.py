"""Polls the collector's NVML source in this process, for tests that have set up the fake driver."""

import asyncio

from collectors.agent import gpu_source
from collectors.settings import CollectSettings


def poll_nvml(count=2):
    async def poll():
        source = gpu_source(CollectSettings(watchdog_s=20))
        readings = [await asyncio.sleep(0.15) or await source.poll() for _ in range(count)]
        await source.close()
        return readings

    return asyncio.run(poll())
