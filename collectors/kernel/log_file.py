"""Follows a log file through its rotations, by rename or by copy and truncation."""

import glob
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dateutil.tz import tzlocal

from collectors.kernel.faults.reader import may_matter, message_start
from collectors.kernel.lines import READ_BYTES, Line, Position, since_uptime_ms
from collectors.recordings.kernel_logs.timestamps import StampReader
from schemas.errors import UserError
from schemas.text import digest

_FINGERPRINT_BYTES = 256
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
# During a rotation there is briefly no file with that name.
_MISSING_GRACE_S = 60


class FileFollower:
    """A line's `seq` is the offset of its end."""

    def __init__(self, path: Path, position: Position) -> None:
        self.position = position
        self._path = path
        earlier = self._find_earlier()
        self._file = earlier or path.open("rb")
        self._lost_place = bool(position.epoch and not earlier)
        self._caught_up = False
        self._seen_s = time.monotonic()

    def _rotated(self) -> list[Path]:
        """Oldest first."""
        found = self._path.parent.glob(f"{glob.escape(self._path.name)}[.-][0-9]*")
        plain = (each for each in found if os.access(each, os.R_OK) and each.suffix not in _COMPRESSED)
        return sorted(plain, key=lambda each: each.stat().st_mtime_ns)

    def _continues(self, file: BinaryIO) -> bool:
        """Two files may start alike, as when each begins at a boot, so where we stopped must match too."""
        epoch, seq, tail = self.position.epoch, self.position.seq, self.position.tail
        if not (name := _name(file)) or not epoch.startswith(name):
            return False
        return os.pread(file.fileno(), len(tail), seq - len(tail)) == tail

    def _find_earlier(self) -> BinaryIO | None:
        """The file that we were reading may have been renamed or copied away."""
        for candidate in [self._path, *self._rotated()] if self.position.epoch else ():
            file = candidate.open("rb")
            if self._continues(file):
                return file
            file.close()
        return None

    def skip_to_end(self) -> None:
        if name := _name(self._file):
            size = os.fstat(self._file.fileno()).st_size
            start = max(size - _FINGERPRINT_BYTES, 0)
            self.position = Position(name, size, os.pread(self._file.fileno(), size - start, start))

    def read(self) -> Iterator[Line | None]:
        if not self._continues(self._file) and (copy := self._find_earlier()):
            # logrotate's copytruncate has moved our unread lines to another file.
            self._switch(copy)
        successors = self._successors()
        yield from self._read_open_file()
        for path in successors:
            self._switch(path.open("rb"))
            yield from self._read_open_file()
        self._caught_up = True

    def _successors(self) -> list[Path]:
        try:
            current = self._path.stat()
        except FileNotFoundError:
            if time.monotonic() - self._seen_s > _MISSING_GRACE_S:
                raise
            return []
        self._seen_s, ours = time.monotonic(), os.fstat(self._file.fileno())
        if os.path.samestat(current, ours):
            return []
        between = [path for path in self._rotated() if self._came_after(path, ours)]
        # Until the new file has something in it, the writer may still be adding to the old one.
        return [*between, self._path] if current.st_size else between

    def _came_after(self, path: Path, ours: os.stat_result) -> bool:
        """True of a file that was itself rotated away before we came to it. A copy of ours is not one."""
        if path.stat().st_mtime_ns <= ours.st_mtime_ns:
            return False
        with path.open("rb") as file:
            return not self._continues(file)

    def _switch(self, file: BinaryIO) -> None:
        self._file.close()
        self._file = file

    def _read_open_file(self) -> Iterator[Line | None]:
        if not self._continues(self._file):
            if not (name := _name(self._file)):
                return
            # Readers drop a line whose epoch and offset they have seen.
            alike = self.position.epoch.startswith(name)
            self.position = Position(f"{name}-{digest(self.position)}" if alike else name, 0)
        position, now_ms = self.position, time.time_ns() // 10**6
        stamps = None if self._caught_up else StampReader(tzlocal(), now_ms)
        # Seeking to the end first drops whatever was buffered before a truncation.
        self._file.seek(0, os.SEEK_END)
        self._file.seek(position.seq)
        # A line with no newline yet is still being written, unless it is past any sane length.
        while (raw := self._file.readline(READ_BYTES)).endswith(b"\n") or len(raw) == READ_BYTES:
            position.seq += len(raw)
            position.tail = (position.tail + raw)[-_FINGERPRINT_BYTES:]
            if may_matter(text := raw.decode(errors="replace")):
                yield Line(position.epoch, position.seq, _age_ms(stamps, text, now_ms) if stamps else 0, text)
            else:
                yield None

    def take_loss(self) -> str | None:
        lost, self._lost_place = self._lost_place, False
        return f"{self._path} was compressed or removed before we had seen its end" if lost else None

    def close(self) -> None:
        self._file.close()


def _name(file: BinaryIO) -> str:
    """Names a file by its first line, which survives a rename or a copy. Empty until it has one."""
    start = os.pread(file.fileno(), _FINGERPRINT_BYTES, 0)
    first, newline, _ = start.partition(b"\n")
    return f"file-{digest(first)}" if newline or len(start) == _FINGERPRINT_BYTES else ""


def _age_ms(stamps: StampReader, text: str, now_ms: int) -> int:
    try:
        stamp = stamps.read(text[: message_start(text)])
    except UserError:
        return 0
    if stamp.wall_ms is not None:
        return max(now_ms - stamp.wall_ms, 0)
    return 0 if stamp.uptime_ms is None else since_uptime_ms(stamp.uptime_ms)
