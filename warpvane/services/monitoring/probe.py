"""What a service offers to its monitoring. This loads no library, as every collector imports it."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

_ADDRESS = re.compile(r"(?:([\w.-]+|\[[0-9a-fA-F:]+\])?:)?([0-9]{1,5})")

# By the values of the labels.
Values = dict[tuple[str, ...], float]
# By path, what answers a POST: from its body to a status and JSON.
Posts = dict[str, Callable[[bytes], tuple[int, bytes]]]


class ServiceSettings(Struct, frozen=True):
    listen: str = ""
    """`PORT` or `HOST:PORT` for [health, readiness and metrics](operations.md#health-and-metrics). A port
    alone is on loopback."""
    log_format: Literal["text", "json"] = "text"
    """`text`, or `json` for one object a line."""

    def __post_init__(self) -> None:
        if self.listen:
            self.address()

    def address(self) -> tuple[str, int]:
        match = _ADDRESS.fullmatch(self.listen)
        if not match or not 0 < int(match[2]) < 65_536:
            raise ValueError("listen must be PORT or HOST:PORT, as in 9471 or 0.0.0.0:9471")
        return (match[1] or "127.0.0.1").strip("[]"), int(match[2])


class Metric(NamedTuple):
    """A name that ends in `_total` is a counter's."""

    name: str
    help: str
    labels: tuple[str, ...]
    values: Values


def coverage_metrics(age_s: Values, expected: Values, reporting: Values) -> Iterable[Metric]:
    """Each is by cluster."""
    yield Metric("cluster_data_age_seconds", "The age of the last record read.", ("cluster",), age_s)
    yield Metric("gpus_expected", "GPUs that should be reporting.", ("cluster",), expected)
    yield Metric("gpus_reporting", "GPUs that have reported lately.", ("cluster",), reporting)


class Probe(Protocol):
    """Called from the server's threads, while the service goes on."""

    def stuck(self) -> str | None:
        """Why only a restart would help. An outage of Kafka or the database is no such reason."""

    def unready(self) -> str | None:
        """Why the service can't do its work just now."""

    def metrics(self) -> Iterable[Metric]: ...


class PlainProbe:
    def __init__(self, problem: Callable[[], str | None]) -> None:
        self._problem = problem

    def stuck(self) -> str | None:
        return None

    def unready(self) -> str | None:
        return self._problem()

    def metrics(self) -> Iterable[Metric]:
        return ()


class LoopCheck:
    """Shows whether the event loop is still running."""

    def __init__(self) -> None:
        self.at_s = time.monotonic()

    async def keep(self) -> None:
        while True:
            self.at_s = time.monotonic()
            await asyncio.sleep(5)
