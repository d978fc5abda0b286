"""Events wait here until their destination has acknowledged them.

Every event passes through, so an outage needs no other path. Each goes to disk at once. While the disk
won't take them they stay in memory, because a node with a full disk still needs watching.
"""

import asyncio
import contextlib
import heapq
import logging
import sqlite3
import time
import uuid
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from collectors.publishing.spool_file import Row, SpoolFile, is_damage, set_aside
from schemas.clock import DAY_MS
from schemas.cluster import Problem
from schemas.events import SCHEMA_VERSION, Event, LogLine, Samples

logger = logging.getLogger(__name__)

_BATCH_EVENTS, _BATCH_BYTES = 500, 400_000
_MAX_AGE_MS = 3650 * DAY_MS
_FALLBACK_BYTES = 8 << 20
_DISK_RETRY_S = 1
_Value = TypeVar("_Value")


def monotonic_ms() -> int:
    """Counts through a suspend, where the system has such a clock."""
    return time.clock_gettime_ns(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)) // 10**6


class _Envelope(msgspec.Struct, omit_defaults=True):
    """A `Message` whose event is already encoded."""

    v: int
    collector_run: str
    seq: int
    age_ms: int
    event: msgspec.Raw
    mono_ms: int | None = None


class Batch(NamedTuple):
    last_id: int
    messages: list[bytes]


class _Unsaved:
    """Rows in memory, with a queue for each priority."""

    def __init__(self) -> None:
        self._queues: list[deque[Row]] = [deque(), deque(), deque()]
        self._bytes = 0

    def __iter__(self) -> Iterator[Row]:
        return iter(heapq.merge(*self._queues))

    def add(self, row: Row) -> None:
        self._queues[row.worth].append(row)
        self._bytes += len(row.event)

    def drop_until(self, last_id: int) -> None:
        for queue in self._queues:
            while queue and queue[0].id <= last_id:
                self._bytes -= len(queue.popleft().event)

    def shed_to(self, max_bytes: int) -> int:
        shed = 0
        while self._bytes > max_bytes:
            self._bytes -= len(next(filter(None, self._queues)).popleft().event)
            shed += 1
        return shed


class Spool:
    def __init__(self, path: Path | None, max_bytes: int, boot_id: str, run_prefix: str = "") -> None:
        """With no path the spool is in memory, for events that are sent again anyway."""
        self.shed = self.failed_sends = 0
        # Why the destination accepts nothing just now.
        self.held_up: str | None = "nothing has been sent yet"
        self.problem: Problem | None = None
        self.filled = asyncio.Event()
        self._path = path
        self._max_bytes = max_bytes
        self._boot_id = boot_id
        self._run = run_prefix + uuid.uuid4().hex[:16]
        self._unsaved = _Unsaved()
        self._depth = self._sent_id = 0
        # While the disk is failing, when to try it again.
        self._retry_at_s: float | None = None
        self._file = self._open()
        self._notes = dict(self._file.notes) if self._file else {}
        self._last_id = self._due_id = self._file.last_id if self._file else 0

    @property
    def is_empty(self) -> bool:
        return self._sent_id == self._last_id

    @property
    def is_due(self) -> bool:
        return self._sent_id < self._due_id

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All that is added and remembered inside survives a crash, or none of it does."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        self._save()

    def add(self, event: Event, mono_ms: int | None = None, wait_ms: int = 0) -> None:
        """The event may wait so long after `mono_ms`, to share a request with a later one."""
        now_ms = monotonic_ms()
        mono_ms = now_ms if mono_ms is None else mono_ms
        wall_ms = time.time_ns() // 10**6 - (now_ms - mono_ms)
        # Many samples depend on one state snapshot, and an Xid is never sent again.
        worth = 0 if isinstance(event, Samples) else 2 if isinstance(event, LogLine) else 1
        self._last_id += 1
        self._unsaved.add(
            Row(self._last_id, self._run, self._boot_id, mono_ms, wall_ms, worth, msgspec.json.encode(event))
        )
        self._save()
        if wait_ms:
            # The event that it waits for may come late, as when the driver hangs.
            left_s = (mono_ms + wait_ms - now_ms) / 1000
            asyncio.get_running_loop().call_later(left_s, self._make_due, self._last_id)
        else:
            self._make_due(self._last_id)

    def _make_due(self, row_id: int) -> None:
        self._due_id = max(self._due_id, row_id)
        self.filled.set()

    @property
    def waiting(self) -> int:
        """An upper bound, since some of the oldest events may have been shed."""
        return self._last_id - max(self._sent_id, self._file.first_id - 1 if self._file else 0)

    def peek(self) -> Batch:
        """The oldest events, with their ages as of now. There are none if all that waited were shed."""
        try:
            rows = self._oldest()
        except sqlite3.Error as error:
            self._give_up_file(error)
            rows = self._oldest()
        return Batch(rows[-1].id if rows else self._last_id, [self._message(row) for row in rows])

    def acknowledge(self, batch: Batch) -> None:
        self._sent_id = batch.last_id
        self._unsaved.drop_until(batch.last_id)
        self._save()

    def remember(self, name: str, value: object) -> None:
        self._notes[name] = msgspec.json.encode(value)
        self._save()

    def recall(self, name: str, shape: type[_Value]) -> _Value | None:
        try:
            return msgspec.json.decode(self._notes.get(name, b""), type=shape)
        except msgspec.DecodeError:
            return None

    def close(self) -> None:
        if self._retry_at_s is not None:
            self._retry_at_s = 0
            self._save()
        if self._file:
            self._file.close()

    def _oldest(self) -> list[Row]:
        rows: list[Row] = []
        size = 0
        saved = self._file.after(self._sent_id) if self._file else ()
        for row in islice(chain(saved, self._unsaved), _BATCH_EVENTS):
            size += len(row.event)
            if rows and size > _BATCH_BYTES:
                break
            rows.append(row)
        return rows

    def _message(self, row: Row) -> bytes:
        # Only across a reboot does the node's wall clock have to be trusted.
        same_boot = row.boot == self._boot_id
        age_ms = monotonic_ms() - row.mono_ms if same_boot else time.time_ns() // 10**6 - row.wall_ms
        age_ms, mono_ms = min(max(age_ms, 0), _MAX_AGE_MS), row.mono_ms if row.mono_ms >= 0 else None
        return msgspec.json.encode(
            _Envelope(SCHEMA_VERSION, row.run, row.id, age_ms, msgspec.Raw(row.event), mono_ms)
        )

    def _save(self) -> None:
        if self._depth:
            return
        if self._file and time.monotonic() >= (self._retry_at_s or 0):
            try:
                self.shed += self._file.write(self._sent_id, self._unsaved, self._notes)
            except sqlite3.Error as error:
                if is_damage(error):
                    self._give_up_file(error)
                else:
                    self._disk_failed(error)
            else:
                # A write of nothing succeeds on any disk.
                if self._retry_at_s is not None and any(self._unsaved):
                    self._retry_at_s = self.problem = None
                self._unsaved = _Unsaved()
        limit_bytes = min(self._max_bytes, _FALLBACK_BYTES) if self._path else self._max_bytes
        self.shed += self._unsaved.shed_to(limit_bytes)

    def _open(self, damaged: bool = False) -> SpoolFile | None:
        if self._path is None:
            return None
        try:
            if damaged:
                set_aside(self._path)
            return SpoolFile(self._path, self._max_bytes)
        except (sqlite3.Error, OSError) as error:
            if is_damage(error) and not damaged:
                return self._open(damaged=True)
            self._disk_failed(error)
            return None

    def _give_up_file(self, error: sqlite3.Error) -> None:
        """A file that can't be read would hold up every event behind it."""
        assert self._file is not None
        logger.error("the spool %s can't be read: %s", self._path, error)
        self._file.close()
        self._file = self._open(damaged=True)

    def _disk_failed(self, error: Exception) -> None:
        cause = getattr(error, "strerror", error)
        detail = f"{self._path} can't be written ({cause}), so events wait in memory; see --state-dir"
        self.problem = Problem("spool_unwritable", detail)
        self._retry_at_s = time.monotonic() + _DISK_RETRY_S
