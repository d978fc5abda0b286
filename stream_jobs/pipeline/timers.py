"""At most one time for each key, so that finding what is due doesn't mean looking at everything."""

import heapq
from collections.abc import Iterator


class Timers:
    def __init__(self) -> None:
        self._due_ms: dict[str, int] = {}
        # An entry whose key has since been cancelled or set anew is passed over.
        self._heap: list[tuple[int, str]] = []

    def set(self, key: str, due_ms: int) -> None:
        if self._due_ms.get(key) != due_ms:
            self._due_ms[key] = due_ms
            heapq.heappush(self._heap, (due_ms, key))

    def cancel(self, key: str) -> None:
        self._due_ms.pop(key, None)

    def take_before(self, time_ms: int) -> Iterator[tuple[str, int]]:
        """Earliest first."""
        while self._heap and self._heap[0][0] < time_ms:
            due_ms, key = heapq.heappop(self._heap)
            if self._due_ms.get(key) == due_ms:
                del self._due_ms[key]
                yield key, due_ms
