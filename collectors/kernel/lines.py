"""Follows /dev/kmsg, or a log file through its rotations, from wherever the last run stopped."""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from dateutil.tz import tzlocal
from msgspec import Struct

from collectors.driver_messages import mentions_driver
from collectors.recordings.log_stamps import StampReader
from schemas.errors import UserError
from schemas.text import digest

_READ_BYTES = 1 << 16
_KMSG_RECORD = re.compile(rb"(\d{1,9}),(\d{1,18}),(\d{1,18})[^;]*;(.*)")
_FINGERPRINT_BYTES = 256


class Position(Struct):
    """`epoch` is a boot for /dev/kmsg, and one file's life for a file. `seq` is the last line handled."""

    epoch: str = ""
    seq: int = -1


class Line(NamedTuple):
    epoch: str
    seq: int
    age_ms: int
    text: str
    injected: bool = False


class Follower(Protocol):
    position: Position
    lost_lines: int

    def read(self) -> Iterator[Line]:
        """The driver's lines that are there now. Raises OSError if the log can't be read."""

    def close(self) -> None: ...


def open_follower(path: Path, position: Position, boot_id: str) -> Follower:
    if stat.S_ISREG(path.stat().st_mode):
        return FileFollower(path, position)
    return KmsgFollower(path, position, boot_id)


def _since_uptime_ms(uptime_ms: int) -> int:
    return max(time.monotonic_ns() // 10**6 - uptime_ms, 0)


class KmsgFollower:
    """A fresh open starts at the oldest record, and disturbs no other reader."""

    def __init__(self, path: Path, position: Position, boot_id: str) -> None:
        self.position = position if position.epoch == boot_id else Position(boot_id)
        self.lost_lines = 0
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._partial = b""
        self._caught_up = False

    def read(self) -> Iterator[Line]:
        while chunk := self._read_chunk():
            *records, self._partial = (self._partial[-_READ_BYTES:] + chunk).split(b"\n")
            # A line that starts with a space is data about the record above it, and doesn't match.
            for match in filter(None, map(_KMSG_RECORD.match, records)):
                prefix, seq, stamp_us = int(match[1]), int(match[2]), int(match[3])
                if seq <= self.position.seq:
                    continue
                self.lost_lines += seq - self.position.seq - 1 if self.position.seq >= 0 else 0
                self.position.seq = seq
                if mentions_driver(text := match[4].decode(errors="replace")):
                    # The kernel's stamps drift on a long uptime, so a live record is dated by its arrival.
                    age_ms = 0 if self._caught_up else _since_uptime_ms(stamp_us // 1000)
                    # User space can't write with the kernel's facility, which is 0.
                    yield Line(self.position.epoch, seq, age_ms, text, injected=prefix >> 3 != 0)
        self._caught_up = True

    def _read_chunk(self) -> bytes:
        while True:
            try:
                return os.read(self._fd, _READ_BYTES)
            except OSError as error:
                if error.errno == errno.EAGAIN:
                    return b""
                # After EPIPE the position has moved past what was overwritten, as the next number shows.
                if error.errno != errno.EPIPE:
                    raise

    def close(self) -> None:
        os.close(self._fd)


class FileFollower:
    """A line's `seq` is the offset of its end."""

    def __init__(self, path: Path, position: Position) -> None:
        self.position = position
        self.lost_lines = 0
        self._path = path
        self._file = self._find_earlier() or path.open("rb")
        self._caught_up = False

    def _find_earlier(self) -> BinaryIO | None:
        """The file that we were reading may have been renamed or copied away."""
        for candidate in [self._path, *sorted(self._path.parent.glob(f"{self._path.name}[.-]*"))]:
            if self.position.epoch and candidate.is_file():
                file = candidate.open("rb")
                if _epoch(file) == self.position.epoch:
                    return file
                file.close()
        return None

    def read(self) -> Iterator[Line]:
        if _epoch(self._file) != self.position.epoch and (copy := self._find_earlier()):
            # logrotate's copytruncate has moved our unread lines to another file.
            self._file.close()
            self._file = copy
        # Until the new file has something in it, the writer may still be adding to the old one.
        current = self._path.stat() if self._path.exists() else None
        rotated = current and current.st_size and not os.path.samestat(current, os.fstat(self._file.fileno()))
        yield from self._read_open_file()
        if rotated:
            self._file.close()
            self._file = self._path.open("rb")
            yield from self._read_open_file()
        self._caught_up = True

    def _read_open_file(self) -> Iterator[Line]:
        if not (epoch := _epoch(self._file)):
            return
        if epoch != self.position.epoch:
            self.position = Position(epoch, 0)
        now_ms = time.time_ns() // 10**6
        stamps = None if self._caught_up else StampReader(tzlocal(), now_ms)
        # Seeking to the end first drops whatever was buffered before a truncation.
        self._file.seek(0, os.SEEK_END)
        self._file.seek(self.position.seq)
        # A line with no newline yet is still being written, unless it is past any sane length.
        while (raw := self._file.readline(_READ_BYTES)).endswith(b"\n") or len(raw) == _READ_BYTES:
            self.position.seq += len(raw)
            if mentions_driver(text := raw.decode(errors="replace")):
                yield Line(epoch, self.position.seq, _age_ms(stamps, text, now_ms) if stamps else 0, text)

    def close(self) -> None:
        self._file.close()


def _epoch(file: BinaryIO) -> str:
    """Names a file by its first line, which survives a rename or a copy. Empty until it has one."""
    start = os.pread(file.fileno(), _FINGERPRINT_BYTES, 0)
    first, newline, _ = start.partition(b"\n")
    return f"file-{digest(first)}" if newline or len(start) == _FINGERPRINT_BYTES else ""


def _age_ms(stamps: StampReader, text: str, now_ms: int) -> int:
    try:
        stamp = stamps.read(text[: max(text.find("NVRM"), text.find("SXid"), 0)])
    except UserError:
        return 0
    if stamp.wall_ms is not None:
        return max(now_ms - stamp.wall_ms, 0)
    return 0 if stamp.uptime_ms is None else _since_uptime_ms(stamp.uptime_ms)
