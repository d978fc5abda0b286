"""Where the numbers of a node's samples go. A collector repeats itself, so that is worked out once."""

import struct

from msgspec import Struct


class Layout(Struct, frozen=True, gc=False):
    """The slots of the GPUs that a node's samples list, and of those that they leave out, as int64."""

    ids: tuple[str, ...]
    metrics: tuple[str, ...]
    slots: bytes
    absent: bytes


def packed(slots: list[int]) -> bytes:
    return struct.pack(f"{len(slots)}q", *slots)
