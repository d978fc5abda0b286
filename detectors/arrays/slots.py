"""Small integers for keys that come and go, so that arrays stay as large as the present needs."""

import heapq
from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Slots(Generic[_Key]):
    """Always hands out the lowest free slot, so the choice depends only on which are taken."""

    def __init__(self, taken: dict[_Key, int] | None = None) -> None:
        self.of: dict[_Key, int] = taken or {}
        self.high_water = max(self.of.values(), default=-1) + 1
        self._free = sorted(set(range(self.high_water)) - set(self.of.values()))

    def take(self, key: _Key) -> int:
        if key not in self.of:
            if self._free:
                self.of[key] = heapq.heappop(self._free)
            else:
                self.of[key] = self.high_water
                self.high_water += 1
        return self.of[key]

    def release(self, key: _Key) -> None:
        heapq.heappush(self._free, self.of.pop(key))


def roomy(needed: int) -> int:
    """A capacity that makes growth rare and leaves few slots empty, which cost as much as the others."""
    return max(8, needed + needed // 8)
