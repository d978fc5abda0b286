"""Watches this node's labels for the NVIDIA GPU Operator's sign that the driver must be let go."""

import asyncio
import os
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path

import httpx
import msgspec

from schemas.cluster import Problem

_UNLOADING_STATES = ("pod-deletion-required", "drain-required", "pod-restart-required")
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_WATCH_S, _RETRY_S = 300, 5


class _Metadata(msgspec.Struct):
    labels: dict[str, str] = {}


class _Node(msgspec.Struct):
    metadata: _Metadata


class _WatchEvent(msgspec.Struct):
    type: str
    object: _Node


def maintenance(labels: Mapping[str, str]) -> str | None:
    """What the operator is doing to the driver, if anything."""
    paused = " ".join(value for key, value in labels.items() if key.startswith("nvidia.com/gpu.deploy."))
    if "paused-for-mig-change" in paused or labels.get("nvidia.com/mig.config.state") in (
        "pending",
        "rebooting",
    ):
        return "the GPU Operator is changing MIG"
    if "paused-for-" in paused or labels.get("nvidia.com/gpu-driver-upgrade-state") in _UNLOADING_STATES:
        return "the GPU Operator is upgrading the driver"
    return None


class OperatorWatch:
    """Plain HTTP, because the Kubernetes client alone would take more memory than the collector may."""

    def __init__(self, node: str, account_dir: Path, on_change: Callable[[], None]) -> None:
        self.maintenance: str | None = None
        self.problem: Problem | None = None
        self.answered = asyncio.Event()
        self._node = node
        self._account_dir = account_dir
        self._on_change = on_change

    async def run(self) -> None:
        while True:
            try:
                await self._watch()
            except (httpx.HTTPError, OSError, ValueError, msgspec.DecodeError) as error:
                cause = str(error) if isinstance(error, ValueError) else type(error).__name__
                self.problem = Problem(
                    "operator_unwatched", f"can't watch node {self._node} for driver upgrades: {cause}"
                )
            self.answered.set()
            await asyncio.sleep(_RETRY_S if self.problem else 1)

    async def _watch(self) -> None:
        port = int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))
        url = httpx.URL(
            scheme="https", host=os.environ["KUBERNETES_SERVICE_HOST"], port=port, path="/api/v1/nodes"
        )
        # With no resource version, a watch starts with the node as it is, so nothing can expire.
        query = {
            "watch": "1",
            "fieldSelector": f"metadata.name={self._node}",
            "timeoutSeconds": str(_WATCH_S),
        }
        token = (self._account_dir / "token").read_text().strip()
        headers = {"authorization": f"Bearer {token}", "accept": _METADATA_ONLY}
        context = ssl.create_default_context(cafile=self._account_dir / "ca.crt")
        async with (
            httpx.AsyncClient(
                verify=context, timeout=httpx.Timeout(10, read=_WATCH_S + 30), trust_env=False
            ) as client,
            client.stream("GET", url, params=query, headers=headers) as response,
        ):
            if not response.is_success:
                raise ValueError(f"HTTP {response.status_code}; the service account needs to watch nodes")
            async for line in response.aiter_lines():
                event = msgspec.json.decode(line, type=_WatchEvent)
                if event.type in ("ADDED", "MODIFIED"):
                    before, self.maintenance, self.problem = (
                        self.maintenance,
                        maintenance(event.object.metadata.labels),
                        None,
                    )
                    self.answered.set()
                    if self.maintenance != before:
                        self._on_change()
