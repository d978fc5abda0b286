"""The part of a spool that is on disk. SQLite makes it safe against kill -9.

A power cut can lose what the kernel had yet to write. The journal takes about 1 MiB beyond the size limit.
"""

import contextlib
import logging
import sqlite3
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple

from schemas.errors import UserError

logger = logging.getLogger(__name__)

# With the usual pages of 4 KiB, a sample of 2 KiB would waste half of its own.
_PAGE_BYTES = 1024
_TABLES = f"""
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -256;
PRAGMA wal_autocheckpoint = 500;
PRAGMA journal_size_limit = {1 << 20};
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, run TEXT, boot TEXT, mono_ms INT, wall_ms INT, worth INT, event BLOB
);
CREATE INDEX IF NOT EXISTS events_by_worth ON events (worth, id);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value BLOB);
"""
_USED_PAGES = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
_SHED_ONE = "DELETE FROM events WHERE id = (SELECT id FROM events ORDER BY worth, id LIMIT 1)"


class Row(NamedTuple):
    id: int
    run: str
    boot: str
    mono_ms: int
    wall_ms: int
    worth: int
    event: bytes


class SpoolFile:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._max_pages = max_bytes // _PAGE_BYTES
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._db = sqlite3.connect(path, timeout=1)
        try:
            self._db.executescript(_TABLES)
            self.notes: dict[str, bytes] = dict(self._db.execute("SELECT * FROM notes"))
            ends = self._db.execute(
                "SELECT coalesce(min(id), 0), coalesce(max(id), 0) FROM events"
            ).fetchone()
            # As it was opened.
            self.first_id: int = ends[0]
            self.last_id: int = ends[1]
        except sqlite3.Error as error:
            self._db.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UserError(
                    f"the spool {path} can't be opened: another collector is using it; see --state-dir"
                ) from error
            raise

    def after(self, sent_id: int) -> Generator[Row, None, None]:
        query = "SELECT * FROM events WHERE id > ? ORDER BY id"
        with contextlib.closing(self._db.execute(query, (sent_id,))) as rows:
            yield from map(Row._make, rows)

    def write(self, sent_id: int, rows: Iterable[Row], notes: dict[str, bytes]) -> int:
        """Writes in one transaction. Returns how many events were shed to make room."""
        shed = 0
        with self._db:
            self._db.execute("DELETE FROM events WHERE id <= ?", (sent_id,))
            self._db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            self._db.executemany("REPLACE INTO notes VALUES (?, ?)", notes.items() - self.notes.items())
            while self._is_over() and self._db.execute(_SHED_ONE).rowcount:
                shed += 1
        self.notes = dict(notes)
        return shed

    def _is_over(self) -> bool:
        return bool(self._db.execute(_USED_PAGES).fetchone()[0] > self._max_pages)

    def close(self) -> None:
        self._db.close()


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def set_aside(path: Path) -> None:
    logger.error("the spool is damaged, so a new one begins; what it held is in %s.damaged", path)
    path.replace(f"{path}.damaged")
    Path(f"{path}-wal").unlink(missing_ok=True)
