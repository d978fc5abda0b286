"""Where the numbers of a node's samples go. A collector repeats itself, so that is worked out once."""

import struct
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from msgspec import Struct


class Shape(Struct, frozen=True, gc=False):
    """Shared by all nodes with these metrics and this many GPUs."""

    metrics: tuple[str, ...]
    _pack: Callable[..., bytes]

    def pack(self, values: list[float | None]) -> bytes:
        """As float64. For so few numbers, `struct` takes a quarter of numpy's time."""
        try:
            return self._pack(*values)
        except struct.error:
            return np.array(values, np.float64).tobytes()


@lru_cache(maxsize=256)
def shape_of(metrics: tuple[str, ...], gpus: int) -> Shape:
    return Shape(metrics, struct.Struct(f"{gpus * len(metrics)}d").pack)


class Layout(Struct, frozen=True, gc=False):
    """The slots of the GPUs that a node's samples list, and of those that they leave out, as int64."""

    ids: tuple[str, ...]
    shape: Shape
    slots: bytes
    absent: bytes


def packed(slots: list[int]) -> bytes:
    return struct.pack(f"{len(slots)}q", *slots)
