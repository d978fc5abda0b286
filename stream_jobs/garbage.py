"""Frees the worker's memory without long pauses.

Python's search for cycles is kept away from the clusters' state, in which it takes a second to find none.
"""

import ctypes
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The oldest generation is never collected unasked.
_THRESHOLDS = 10_000, 10, 2**31 - 1
_COLLECT_EVERY_S = 60
_LONGEST_S = 0.03
# A frozen object is still freed when its last reference goes. Only cycles wait for a thaw.
_THAW_EVERY_S = 86_400
_M_ARENA_MAX = -8


def _call_glibc(name: str, *arguments: int) -> None:
    """Other C libraries have no such functions."""
    with suppress(AttributeError):
        getattr(ctypes.CDLL(None), name)(*arguments)


class Garbage:
    def __init__(self) -> None:
        self._collect_at_s = time.monotonic() + _COLLECT_EVERY_S
        self._thaw_at_s = time.monotonic() + _THAW_EVERY_S

    @contextmanager
    def managed(self) -> Iterator[None]:
        before = gc.get_threshold()
        gc.set_threshold(*_THRESHOLDS)
        # Each thread would have a heap of its own, and keep the most that it has ever needed.
        _call_glibc("mallopt", _M_ARENA_MAX, 1)
        try:
            yield
        finally:
            gc.set_threshold(*before)

    def note_dropped_state(self) -> None:
        """A pipeline's parts refer to each other, so only a whole collection frees it."""
        self._collect_at_s = self._thaw_at_s = 0

    def collect_if_due(self) -> None:
        """Call while no other thread is at work, or what it has in hand would be frozen too."""
        if (now_s := time.monotonic()) < self._collect_at_s:
            return
        if thaws := now_s >= self._thaw_at_s:
            gc.unfreeze()
            self._thaw_at_s = now_s + _THAW_EVERY_S
        self._collect_at_s, started_s = now_s + _COLLECT_EVERY_S, time.thread_time()
        gc.collect()
        if time.thread_time() - started_s > _LONGEST_S:
            gc.freeze()
        if thaws:
            _call_glibc("malloc_trim", 0)
