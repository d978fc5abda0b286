"""Follows /dev/kmsg, or a pipe that carries its records."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from collectors.kernel.faults.reader import may_matter
from collectors.kernel.lines import READ_BYTES, Line, Position, since_uptime_ms
from schemas.text import counted

_RECORD = re.compile(rb"(\d{1,9}),(\d{1,18}),(\d{1,18})[^;]*;(.*)")


class KmsgFollower:
    """A fresh open starts at the oldest record, and disturbs no other reader."""

    def __init__(self, path: Path, position: Position, boot_id: str) -> None:
        self.position = position if position.epoch == boot_id else Position(boot_id)
        self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        self._is_pipe = stat.S_ISFIFO(os.fstat(self._fd).st_mode)
        self._partial = b""
        self._lost_lines = 0
        self._caught_up = False

    def read(self) -> Iterator[Line | None]:
        while chunk := self._read_chunk():
            *records, self._partial = (self._partial[-READ_BYTES:] + chunk).split(b"\n")
            if not records and not self._is_pipe:
                raise OSError(errno.EINVAL, "it gives no kernel records")
            # A line that starts with a space is data about the record above it, and doesn't match.
            for match in map(_RECORD.match, records):
                yield self._line(int(match[1]), int(match[2]), int(match[3]), match[4]) if match else None
        self._caught_up = True

    def _line(self, prefix: int, seq: int, stamp_us: int, raw: bytes) -> Line | None:
        if seq <= self.position.seq:
            return None
        self._lost_lines += seq - self.position.seq - 1 if self.position.seq >= 0 else 0
        self.position.seq = seq
        if not may_matter(text := raw.decode(errors="replace")):
            return None
        # The kernel's stamps drift on a long uptime, so a live record is dated by its arrival.
        age_ms = 0 if self._caught_up else since_uptime_ms(stamp_us // 1000)
        # User space can't write with the kernel's facility, which is 0.
        return Line(self.position.epoch, seq, age_ms, text, injected=prefix >> 3 != 0)

    def _read_chunk(self) -> bytes:
        while True:
            try:
                chunk = os.read(self._fd, READ_BYTES)
            except BlockingIOError:
                return b""
            except BrokenPipeError:
                # The position has moved past what was overwritten, as the next number shows.
                continue
            # The kernel's log never ends. Some containers put /dev/null in its place.
            if not chunk and not self._is_pipe:
                raise OSError(errno.EINVAL, "it gives no kernel records")
            return chunk

    def take_loss(self) -> str | None:
        lost, self._lost_lines = self._lost_lines, 0
        return f"the kernel overwrote {counted(lost, 'line')} before we read that far" if lost else None

    def close(self) -> None:
        os.close(self._fd)
