"""A file as a destination: each line is a message, with the time that a broker would have given it."""

import contextlib
import os
import time
from pathlib import Path

from collectors.publishing.sender import UnavailableError
from schemas.errors import UserError

LINE_START = '{"time_ms":'


def as_line(time_ms: int, message: bytes) -> bytes:
    return b'%s%d,"message":%s}\n' % (LINE_START.encode(), time_ms, message)


class FileDestination:
    problem = None

    def __init__(self, path: Path) -> None:
        self._path = path
        # A line that a crash or a full disk cut short must not take the next one with it.
        self._torn = False
        try:
            self._file = path.open("ab", buffering=0)
            if path.is_file() and path.stat().st_size:
                self._check_earlier()
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from error

    def _check_earlier(self) -> None:
        with self._path.open("rb") as earlier:
            if not LINE_START.encode().startswith(earlier.read(len(LINE_START))):
                raise UserError(f"{self._path} exists and is not a collector's output")
            earlier.seek(-1, os.SEEK_END)
            self._torn = earlier.read(1) != b"\n"

    def log_at(self, mono_ms: int) -> None:
        """None, since a file gains nothing if events wait."""

    async def connect(self) -> None:
        """Begin a new file if the old one has been rotated away or deleted."""
        try:
            opened = os.fstat(self._file.fileno())
            if not (self._path.exists() and os.path.samestat(self._path.stat(), opened)):
                earlier, self._file, self._torn = self._file, self._path.open("ab", buffering=0), False
                earlier.close()
        except OSError as error:
            raise UnavailableError(f"{self._path}: {error.strerror}") from error

    async def send(self, messages: list[bytes]) -> None:
        now_ms = time.time_ns() // 10**6
        lines = b"\n" * self._torn + b"".join(as_line(now_ms, message) for message in messages)
        size = os.fstat(self._file.fileno()).st_size
        was_torn, self._torn = self._torn, True
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
        except BrokenPipeError as error:
            raise UserError(f"{self._path}: its reader has gone") from error
        except OSError as error:
            # These lines will be sent again, so what a full disk took of them is taken back.
            with contextlib.suppress(OSError):
                if os.fstat(self._file.fileno()).st_size > size:
                    self._file.truncate(size)
                self._torn = was_torn
            raise UnavailableError(f"{self._path}: {error.strerror}") from error
        self._torn = False

    async def close(self) -> None:
        self._file.close()
