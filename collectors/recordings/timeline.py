"""Keeps events that come in any order in a temporary file, and plays them in order of time.

It is an external merge sort, so its memory doesn't grow with the events.
"""

import pickle
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush, heapreplace
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.disk_array import DiskArray
from collectors.recordings.sample_columns import Blocking, SampleColumns
from schemas.events import Timed

_SORTED_BYTES = 4 << 20
_PAGE_BYTES = 64 << 10

# The time, the sequence number and the order of arrival, by which entries are sorted. Then the content.
_Entry = tuple[int, int, int, Any]
_Key = tuple[float, ...]


class Timeline:
    def __init__(self) -> None:
        self._count = self._unsorted_bytes = 0
        self._unsorted: list[_Entry] = []
        # Each sorted part's first key, and where its pages begin and end in the file.
        self._parts: list[tuple[_Key, NDArray[np.int64]]] = []
        self._file = DiskArray(np.uint8)

    def add(self, item: Timed | SampleColumns, seq: int = 0) -> None:
        """Events of one time are played by `seq`, and then as they were added."""
        time_ms = item.time_ms if isinstance(item, Timed) else int(item.times_ms[0])
        self._unsorted.append((time_ms, seq, self._count, packed := pickle.dumps(item, 5)))
        self._count += 1
        self._unsorted_bytes += len(packed)
        if self._unsorted_bytes >= _SORTED_BYTES:
            self.flush()

    def flush(self) -> None:
        """To be called after the last `add`."""
        if not (entries := sorted(self._unsorted)):
            return
        pages, first, size = [], 0, 0
        for stop, entry in enumerate(entries, 1):
            size += len(entry[3])
            if size >= _PAGE_BYTES or stop == len(entries):
                page = pickle.dumps(entries[first:stop], 5)
                pages.append(self._file.append(np.frombuffer(page, np.uint8)))
                first, size = stop, 0
        self._parts.append((entries[0][:3], np.array([pages[0].start, *(each.stop for each in pages)])))
        self._unsorted, self._unsorted_bytes = [], 0

    def events(self, blocking: Blocking | None) -> Iterator[Timed]:
        def unpacked(time_ms: int, seq: int, number: int, packed: bytes) -> tuple[_Key, Iterator[_Entry]]:
            item = pickle.loads(packed)
            events = (item,) if isinstance(item, Timed) else item.events(blocking)
            return (time_ms, seq, number), ((each.time_ms, seq, number, each) for each in events)

        entries = _merged((key, self._read(edges)) for key, edges in sorted(self._parts))
        return (entry[3] for entry in _merged(unpacked(*entry) for entry in entries))

    def _read(self, edges: NDArray[np.int64]) -> Iterator[_Entry]:
        for start, stop in pairwise(edges):
            yield from pickle.loads(self._file.read(range(start, stop)).data)


def _merged(streams: Iterable[tuple[_Key, Iterator[_Entry]]]) -> Iterator[_Entry]:
    """Unlike `heapq.merge`, it opens a stream only when its key is reached. Keys must rise."""
    heap: list[tuple[_Entry, Iterator[_Entry]]] = []

    def before(key: _Key) -> Iterator[_Entry]:
        while heap and heap[0][0] < key:
            entry, rest = heap[0]
            yield entry
            if following := next(rest, None):
                heapreplace(heap, (following, rest))
            else:
                heappop(heap)

    for key, stream in streams:
        yield from before(key)
        heappush(heap, (next(stream), stream))
    yield from before((inf,))
