"""Opens a file as lines of text, however it was compressed, encoded or cut off."""

import codecs
import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from schemas.errors import UserError
from schemas.text import printable

MAX_LINE_CHARS = 1 << 20
MAX_TEXT_CHARS = 16 << 30
HEAD_LINES = 200

_SNIFF_BYTES = 1 << 16
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"LPKSHHRH": "a binary journal; export it with `journalctl --file FILE -k -o json`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; decompress it first",
    b"\xfd7zXZ": "compressed with xz; decompress it first",
    b"BZh9": "compressed with bzip2; decompress it first",
}


class FileError(UserError):
    """Its message starts with the file's path."""


class _Metered(io.RawIOBase):
    """Counts and hashes the bytes as they are read, which works on a pipe too."""

    def __init__(self, file: io.BufferedReader, on_read: Callable[[int], None]) -> None:
        self.hash = hashlib.sha256()
        self._file = file
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(buffer)
        self.hash.update(buffer[:size])
        self._on_read(size)
        return size


class TextFile:
    """`head` is for telling what the file is; `lines` starts from the top and can be read once."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        self.path = path
        self.skipped_lines = 0
        self.first_skip = ""
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise self.error(error.strerror or "can't be opened") from error
        self.modified_ms = int(os.fstat(self._file.fileno()).st_mtime * 1000)
        self._metered = _Metered(self._file, on_read)
        self._rest = self._read()
        self.head = list(islice(self._rest, HEAD_LINES))
        if not self.head:
            raise self.error("the file is empty")
        sample = "".join(line for _, line in self.head)[:_SNIFF_BYTES]
        if len(_CONTROL.findall(sample)) + sample.count("\ufffd") / 10 > len(sample) / 50:
            raise self.error("this is a binary file, not a CSV table or a kernel log")

    @property
    def digest(self) -> str:
        return self._metered.hash.hexdigest()

    def error(self, cause: str) -> FileError:
        return FileError(f"{self.path}: {cause}")

    def skip(self, number: int, cause: str) -> None:
        self.skipped_lines += 1
        self.first_skip = self.first_skip or f"line {number}: {printable(cause)[:200]}"

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line that isn't blank, with its number. Only a last line can lack its newline."""
        return chain(self.head, self._rest)

    def _read(self) -> Iterator[tuple[int, str]]:
        try:
            with self._file:
                yield from self._split(self._decode())
        except EOFError:
            self.skip(0, "the gzip stream is cut short")
        except (OSError, zlib.error, UnicodeError) as error:
            raise self.error(f"can't be read: {error}") from error

    def _decode(self) -> io.TextIOWrapper:
        stream: io.BufferedReader | gzip.GzipFile = io.BufferedReader(self._metered, _SNIFF_BYTES)
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream)
        start = stream.peek(64)[:64]
        for magic, what in _BINARY_FORMATS.items():
            if start.startswith(magic):
                raise self.error(f"this is {what}")
        return io.TextIOWrapper(stream, _encoding(start), errors="replace")

    def _split(self, text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
        number = total_chars = 0
        while line := text.readline(MAX_LINE_CHARS):
            number += 1
            total_chars += len(line)
            if "\0" in line:
                # A crash or a log rotation leaves runs of NUL where data was never written.
                line = line.replace("\0", "")
            if len(line) == MAX_LINE_CHARS:
                raise self.error(f"line {number} is longer than the limit of {MAX_LINE_CHARS:,} characters")
            if total_chars > MAX_TEXT_CHARS:
                raise self.error(f"holds more than the limit of {MAX_TEXT_CHARS >> 30} GiB of text")
            # What a copy from a web page or from a terminal leaves behind.
            if "\xa0" in line or "\x1b" in line:
                line = _COLOUR.sub("", line).replace("\xa0", " ")
            if line and not line.isspace():
                yield number, line


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 8 and all(start[::2]) and not any(start[1::2]):
        return "utf-16-le"
    if len(start) >= 8 and all(start[1::2]) and not any(start[::2]):
        return "utf-16-be"
    return "utf-8-sig"
