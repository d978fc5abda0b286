"""Samples from an existing dcgm-exporter or AMD device-metrics-exporter, which needs no privileges."""

import asyncio
import time

import httpx
from msgspec.structs import replace

from collectors.gpus.dcgm_hosts import OwnHost
from collectors.gpus.dcgm_page import read_page
from collectors.gpus.dcgm_staleness import FROZEN, StalenessCheck
from collectors.gpus.host_driver import HostDriver
from collectors.gpus.reading import Device, NodeReading
from schemas.cluster import Problem
from schemas.vendors import AMD, NVIDIA, vendor_of

MAX_PAGE_BYTES = 16 << 20


class DcgmSource:
    def __init__(self, url: str, timeout_s: float, node: str, host: HostDriver | None = None) -> None:
        parsed = httpx.URL(url)
        self._url = parsed if parsed.path != "/" else parsed.copy_with(path="/metrics")
        self._timeout_s = timeout_s
        self._client: httpx.AsyncClient | None = None
        self._staleness = StalenessCheck()
        self._own_host = OwnHost(node)
        self._host = host
        self._vendor = NVIDIA
        self._addresses: dict[str, str | None] = {}

    async def poll(self) -> NodeReading:
        try:
            async with asyncio.timeout(self._timeout_s):
                page = await self._fetch()
            devices = await asyncio.to_thread(read_page, page, self._own_host.select)
        except TimeoutError:
            return self._failed(f"no whole page within {self._timeout_s:g} s")
        except httpx.HTTPError as error:
            # Only the type, since the text may quote a password in the URL.
            refused = isinstance(error, httpx.ConnectError)
            return self._failed("can't connect" if refused else type(error).__name__)
        except ValueError as error:
            return self._failed(str(error))
        if not devices:
            detail = f"the page at {self._url.netloc.decode()} has no DCGM metrics, and none of AMD's"
            return NodeReading(problems=[Problem("no_gpus", detail)])
        self._vendor = vendor_of(devices[0].info.model)
        if self._vendor is AMD and self._host:
            await self._add_addresses(devices, self._host)
        return self._staleness.check(devices, time.monotonic()) or self._failed(f"its page {FROZEN}")

    async def _add_addresses(self, devices: list[Device], host: HostDriver) -> None:
        """AMD's exporter gives no bus id, which is how the kernel's log and kubelet name a GPU."""
        if new := {device.info.id for device in devices} - self._addresses.keys():
            by_serial = await asyncio.to_thread(host.amd_gpus_by_serial)
            self._addresses |= {gpu: by_serial.get(gpu) for gpu in new}
        for device in devices:
            device.info = replace(device.info, pci=self._addresses[device.info.id])

    def _failed(self, cause: str) -> NodeReading:
        detail = f"{self._vendor.exporter} at {self._url.netloc.decode()}: {cause}"
        return NodeReading(problems=[Problem("exporter_unreachable", detail)])

    async def _fetch(self) -> str:
        if self._client is None:
            # The exporter is on this node, so no proxy applies, and plain HTTP needs no certificates loaded.
            self._client = httpx.AsyncClient(
                timeout=None, trust_env=False, verify=self._url.scheme == "https"
            )
        page = bytearray()
        async with self._client.stream("GET", self._url, headers={"accept-encoding": "identity"}) as response:
            if not response.is_success:
                raise ValueError(f"HTTP {response.status_code}")
            async for chunk in response.aiter_bytes():
                page += chunk
                if len(page) > MAX_PAGE_BYTES:
                    raise ValueError(f"the page is over the limit of {MAX_PAGE_BYTES >> 20} MiB")
        return page.decode("utf-8-sig", errors="replace")

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()
