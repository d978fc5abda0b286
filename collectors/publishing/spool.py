"""Events wait here until their destination has acknowledged them.

Every event passes through, so an outage needs no other path. SQLite makes that safe against kill -9.
"""

import asyncio
import contextlib
import logging
import sqlite3
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from schemas.clock import DAY_MS
from schemas.errors import UserError
from schemas.events import SCHEMA_VERSION, Event, Samples, Xid

logger = logging.getLogger(__name__)

_BATCH_EVENTS, _BATCH_BYTES = 500, 400_000
_MAX_AGE_MS = 3650 * DAY_MS
_Value = TypeVar("_Value")

_TABLES = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -256;
PRAGMA wal_autocheckpoint = 200;
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT, boot TEXT, mono_ms INT, wall_ms INT, worth INT, event BLOB
);
CREATE INDEX IF NOT EXISTS events_by_worth ON events (worth, id);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value BLOB);
"""
_BYTES = "SELECT coalesce(sum(length(event)), 0) FROM events"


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


class Spool:
    def __init__(self, path: Path | None, max_bytes: int, boot_id: str) -> None:
        """With no path it is in memory, for events that are stated again anyway."""
        self.shed = 0
        self.filled = asyncio.Event()
        self._max_bytes = max_bytes
        self._boot_id = boot_id
        self._run = uuid.uuid4().hex[:16]
        self._notes: dict[str, bytes] = {}
        self._db, self._bytes = _open(path)

    @property
    def is_empty(self) -> bool:
        return self._bytes == 0

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All that is added and remembered inside survives a crash, or none of it does."""
        self._db.execute("SAVEPOINT together")
        yield
        self._db.execute("RELEASE together")

    def add(self, event: Event, mono_ms: int | None = None) -> None:
        now_ms = monotonic_ms()
        mono_ms = now_ms if mono_ms is None else mono_ms
        encoded = msgspec.json.encode(event)
        # A level gives meaning to many samples, and an Xid is never stated again.
        worth = 0 if isinstance(event, Samples) else 2 if isinstance(event, Xid) else 1
        row = self._run, self._boot_id, mono_ms, time.time_ns() // 10**6 - (now_ms - mono_ms), worth, encoded
        self._db.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
        self._bytes += len(encoded)
        while self._bytes > self._max_bytes:
            oldest = "SELECT id, length(event) FROM events ORDER BY worth, id LIMIT 1"
            shed_id, size = self._db.execute(oldest).fetchone()
            self._db.execute("DELETE FROM events WHERE id = ?", (shed_id,))
            self._bytes, self.shed = self._bytes - size, self.shed + 1
        self.filled.set()

    def peek(self) -> Batch:
        """The oldest events, with their ages as of now."""
        now_ms, wall_now_ms = monotonic_ms(), time.time_ns() // 10**6
        messages: list[bytes] = []
        last_id = size = 0
        oldest = self._db.execute("SELECT * FROM events ORDER BY id LIMIT ?", (_BATCH_EVENTS,))
        for row_id, run, boot, mono_ms, wall_ms, _, event in oldest:
            if messages and size + len(event) > _BATCH_BYTES:
                break
            # Only across a reboot does the node's wall clock have to be trusted.
            age_ms = now_ms - mono_ms if boot == self._boot_id else wall_now_ms - wall_ms
            envelope = _Envelope(
                SCHEMA_VERSION, run, row_id, min(max(age_ms, 0), _MAX_AGE_MS), msgspec.Raw(event)
            )
            envelope.mono_ms = mono_ms if mono_ms >= 0 else None
            messages.append(msgspec.json.encode(envelope))
            last_id, size = row_id, size + len(event)
        oldest.close()
        return Batch(last_id, messages)

    def acknowledge(self, batch: Batch) -> None:
        self._bytes -= self._db.execute(f"{_BYTES} WHERE id <= ?", (batch.last_id,)).fetchone()[0]
        self._db.execute("DELETE FROM events WHERE id <= ?", (batch.last_id,))

    def remember(self, name: str, value: object) -> None:
        if (encoded := msgspec.json.encode(value)) != self._notes.get(name):
            self._db.execute("REPLACE INTO notes VALUES (?, ?)", (name, encoded))
            self._notes[name] = encoded

    def recall(self, name: str, shape: type[_Value]) -> _Value | None:
        row = self._db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        try:
            return msgspec.json.decode(row[0], type=shape) if row else None
        except msgspec.DecodeError:
            return None

    def close(self) -> None:
        self._db.close()


def _open(path: Path | None) -> tuple[sqlite3.Connection, int]:
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        db = sqlite3.connect(path or ":memory:", timeout=1, isolation_level=None)
        db.executescript(_TABLES)
        return db, db.execute(_BYTES).fetchone()[0]
    except sqlite3.OperationalError as error:
        cause = "another collector is using it" if "locked" in str(error) else error
        raise UserError(f"the spool {path} can't be opened: {cause}; see --state-dir") from error
    except sqlite3.DatabaseError:
        db.close()
        assert path is not None
        logger.error(
            "the spool is damaged; it is kept as %s, and a new one begins", path.replace(f"{path}.damaged")
        )
        return _open(path)
    except OSError as error:
        raise UserError(f"the spool {path} can't be made: {error.strerror}; see --state-dir") from error
