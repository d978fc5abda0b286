"""The interface for following a log from wherever the last run stopped."""

import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from msgspec import Struct

READ_BYTES = 1 << 16


class Position(Struct):
    """`epoch` is a boot for /dev/kmsg, and one file's life for a file. `seq` is the last line handled."""

    epoch: str = ""
    seq: int = -1
    # For a file, the bytes that end at `seq`. They find it again after a rename or a copy.
    tail: bytes = b""


class Line(NamedTuple):
    epoch: str
    seq: int
    age_ms: int
    text: str
    injected: bool = False


class Follower(Protocol):
    position: Position

    def read(self) -> Iterator[Line | None]:
        """The lines that are there now, with None for each that can't matter. Raises OSError."""

    def take_loss(self) -> str | None:
        """What has gone unread for good since the last call, in words."""

    def close(self) -> None: ...


def since_uptime_ms(uptime_ms: int) -> int:
    return max(time.monotonic_ns() // 10**6 - uptime_ms, 0)
