"""Watches this node's labels for the NVIDIA GPU Operator's sign that the driver must be let go."""

import asyncio
import os
import random
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import quote

import httpx
import msgspec

from schemas.cluster import Problem

_UNLOADING_STATES = ("pod-deletion-required", "drain-required", "pod-restart-required")
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_WATCH_S, _RETRY_S = 300, 10
_ADVICE = {
    403: "; the service account needs to get and watch nodes, as in deploy/rbac.yaml",
    404: "; Kubernetes has no such node, so pass its name with --node",
}


class _RefusedError(Exception):
    pass


class _Metadata(msgspec.Struct):
    labels: dict[str, str] = {}


class _NodeOrFailure(msgspec.Struct):
    metadata: _Metadata
    message: str = ""


class _WatchEvent(msgspec.Struct):
    type: str
    object: _NodeOrFailure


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
        """While the API server is away, the last labels stand."""
        while True:
            try:
                await self._watch()
            except (_RefusedError, httpx.HTTPError, OSError, ValueError, msgspec.DecodeError) as error:
                # The text of other errors can quote the token.
                reason = isinstance(error, _RefusedError | httpx.ConnectError | OSError) and str(error)
                detail = (
                    f"can't watch node {self._node} for driver upgrades: {reason or type(error).__name__}"
                )
                self.problem = Problem("operator_unwatched", detail)
            self.answered.set()
            # Spread out, so that a whole fleet doesn't come back in the same instant.
            await asyncio.sleep((_RETRY_S if self.problem else 1) * random.uniform(0.5, 1))

    async def _watch(self) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", 443)
        token = (self._account_dir / "token").read_text().strip()
        # Version 0 starts from the node as the server's cache has it, so nothing can expire. With no version
        # the cache must first catch up with etcd, and on a quiet cluster that times out.
        query = {
            "watch": "1",
            "resourceVersion": "0",
            "fieldSelector": f"metadata.name={self._node}",
            "timeoutSeconds": str(_WATCH_S),
        }
        async with httpx.AsyncClient(
            base_url=httpx.URL(scheme="https", host=host, port=int(port)),
            headers={"authorization": f"Bearer {token}", "accept": _METADATA_ONLY},
            verify=ssl.create_default_context(cafile=self._account_dir / "ca.crt"),
            timeout=10,
            trust_env=False,
        ) as client:
            # A watch of a name that no node has is accepted, and then says nothing for ever.
            _check(await client.get(f"/api/v1/nodes/{quote(self._node, safe='')}"))
            timeout = httpx.Timeout(10, read=_WATCH_S + 30)
            async with client.stream("GET", "/api/v1/nodes", params=query, timeout=timeout) as response:
                _check(response)
                async for line in response.aiter_lines():
                    event = msgspec.json.decode(line, type=_WatchEvent)
                    if event.type == "ERROR":
                        raise _RefusedError(event.object.message[:200])
                    if event.type in ("ADDED", "MODIFIED"):
                        self._note(event.object.metadata.labels)

    def _note(self, labels: Mapping[str, str]) -> None:
        before, self.maintenance, self.problem = self.maintenance, maintenance(labels), None
        self.answered.set()
        if self.maintenance != before:
            self._on_change()


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        raise _RefusedError(f"HTTP {response.status_code}{_ADVICE.get(response.status_code, '')}")
