"""Opens a file as lines of text, however it was compressed, encoded or cut off."""

import codecs
import gzip
import hashlib
import io
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import webencodings

from schemas.errors import UserError
from schemas.text import printable

MAX_LINE_CHARS = 1 << 20
MAX_TEXT_CHARS = 16 << 30
HEAD_LINES = 200
# Readings with times shrink some 10 to 100 times, and a file made to exhaust its reader 1,000 times.
MAX_COMPRESSION = 400
STANDARD_INPUT = Path("-")
NO_ROWS = "there is a header but no rows"

_SNIFF_BYTES = 1 << 16
# Small, since what has been read ahead counts as unpacked, and so delays a refusal.
_BUFFER_BYTES = 1 << 13
_PASSAGE_BYTES = 1 << 17
_ANY_COMPRESSION_CHARS = 8 << 20
# An empty line takes as long to read as a short one.
_LEAST_LINE_CHARS = 16
# A few torn lines are an accident. When most are bad, the file is being misread.
_TOLERATED_SKIPS = 20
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


class NotTextError(FileError):
    """It is empty or binary."""


class NoMetricError(FileError):
    """It is well formed, but has nothing that the detectors read."""


class Passage(NamedTuple):
    """Whole lines, of which the first has this number. Only a file's last line can lack its newline."""

    number: int
    text: str

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line that isn't blank, with its number."""
        numbered = enumerate(io.StringIO(self.text, newline="\n"), self.number)
        return ((number, line) for number, line in numbered if not line.isspace())


class _Metered(io.RawIOBase):
    """Counts and hashes the bytes as they are read, which works on a pipe too."""

    def __init__(self, file: io.BufferedIOBase, on_read: Callable[[int], None]) -> None:
        self.hash = hashlib.sha256()
        self.size = 0
        self._file = file
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(buffer)
        self.hash.update(buffer[:size])
        self.size += size
        self._on_read(self.size)
        return size


class TextFile:
    """`head` is for recognising the format; `lines` starts from the top and reads it through once."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        self.path = path
        self.name = "standard input" if path == STANDARD_INPUT else str(path)
        self.skipped_lines = 0
        self.first_skip = ""
        self._on_read = on_read
        self._head: list[tuple[int, str]] | None = None
        self._copy: IO[str] | None = None
        self._bytes_reported = 0
        self._can_reopen = self._is_cut_short = False
        if not self.head:
            raise NotTextError(f"{self.name}: the file is empty")
        sample = self.head_text[:_SNIFF_BYTES]
        if len(_CONTROL.findall(sample)) + sample.count("\ufffd") / 10 > len(sample) / 50:
            raise NotTextError(f"{self.name}: this is a binary file, not a CSV table or a kernel log")

    @property
    def head(self) -> list[tuple[int, str]]:
        if self._head is None:
            self._open()
            self._head = []
            self.extend_head(HEAD_LINES)
        return self._head

    @property
    def head_text(self) -> str:
        return "".join(line for _, line in self.head)

    def extend_head(self, lines: int) -> None:
        self.head.extend(islice(self._after_head, max(lines - len(self.head), 0)))

    def release(self) -> None:
        """Closes the file until it is next read, so that a large folder needs few open. A pipe stays open."""
        if self._can_reopen and self._head is not None:
            self._rest.close()
            self._head = None

    def allow_rereading(self) -> None:
        """After this, `release` rewinds the file. A pipe is copied to a temporary file for that."""
        if self._can_reopen:
            return
        try:
            self._copy, written = tempfile.NamedTemporaryFile("w", encoding="utf-8"), 0  # noqa: SIM115
            for number, line in self.lines():
                self._copy.write("\n" * (number - written - 1) + line)
                written = number
            self._copy.flush()
        except OSError as error:
            raise self.error(
                f"can't be copied to the temporary folder: {error.strerror}; set TMPDIR"
            ) from error
        self._can_reopen, self._head = True, None

    def _report_progress(self, position: int) -> None:
        """What is read a second time is no progress."""
        self._on_read(max(position - self._bytes_reported, 0))
        self._bytes_reported = max(position, self._bytes_reported)

    def _open(self) -> None:
        path = Path(self._copy.name) if self._copy else self.path
        try:
            self._file = (
                cast(io.BufferedIOBase, sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb")
            )
        except OSError as error:
            raise self.error(error.strerror or "can't be opened") from error
        self._can_reopen = path != STANDARD_INPUT and path.is_file()
        self.modified_ms = int((path.stat().st_mtime if self._can_reopen else time.time()) * 1000)
        self._metered = _Metered(self._file, self._report_progress)
        self._rest = self._read()
        self._passages_of_head: list[Passage] = []
        self._after_head = self._read_head()

    def _read_head(self) -> Iterator[tuple[int, str]]:
        for passage in self._rest:
            self._passages_of_head.append(passage)
            yield from passage.lines()

    @property
    def digest(self) -> str:
        return self._metered.hash.hexdigest()

    def error(self, cause: str) -> FileError:
        return FileError(f"{self.name}: {cause}")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Adds the file's name to errors from code that doesn't know which file is being read."""
        try:
            yield
        except FileError:
            raise
        except UserError as error:
            raise self.error(str(error)) from error

    def check_rows(self, rows: int) -> None:
        """For a table that has been read to its end."""
        if not rows or self.skipped_lines > max(rows, _TOLERATED_SKIPS):
            cause = f"most lines don't fit the columns; {self.first_skip}"
            raise self.error(cause if self.skipped_lines else NO_ROWS)

    def skip(self, number: int, cause: str) -> None:
        self.skipped_lines += 1
        self.first_skip = self.first_skip or f"line {number}: {printable(cause)[:200]}"

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line that isn't blank, with its number. Only a last line can lack its newline."""
        return chain.from_iterable(map(Passage.lines, self.passages()))

    def passages(self) -> Iterator[Passage]:
        """The same text as `lines` gives, many lines at a time."""
        return chain(self._passages_of_head, self._rest) if self.head else iter(())

    def _read(self) -> Generator[Passage, None, None]:
        try:
            with self._file:
                yield from self._split(self._decode())
        except EOFError:
            if not self._is_cut_short:
                self.skip(0, "the gzip stream is cut short")
            self._is_cut_short = True
        except (OSError, zlib.error) as error:
            raise self.error(f"can't be read: {error}") from error

    def _decode(self) -> Iterator[str]:
        stream: io.BufferedReader | gzip.GzipFile = io.BufferedReader(self._metered, _BUFFER_BYTES)
        if stream.peek(2).startswith(b"\x1f\x8b"):
            # Not xopen, which loses the last lines of a file that a crash cut short.
            stream = gzip.GzipFile(fileobj=stream)
        start = stream.peek(512)[:512]
        if start[257:262] == b"ustar":
            raise NotTextError(f"{self.name}: this is a tar archive; unpack it, and pass its folder")
        for magic, what in _BINARY_FORMATS.items():
            if start.startswith(magic):
                raise NotTextError(f"{self.name}: this is {what}")
        _, encoding = webencodings.decode(start, "utf-8")
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding.name)("replace"), True)
        # One read at a time, so that an error loses nothing that came before it.
        while data := stream.read1(_PASSAGE_BYTES):
            yield decoder.decode(data)
        yield decoder.decode(b"", final=True)

    def _split(self, parts: Iterator[str]) -> Iterator[Passage]:
        number, total_chars, begun = 1, 0, ""
        for part in parts:
            # A crash or a log rotation leaves runs of NUL where data was never written.
            text, lines = begun + part.replace("\0", ""), part.count("\n")
            total_chars += max(len(part), lines * _LEAST_LINE_CHARS)
            if (text.index("\n") + 1 if lines else len(text)) >= MAX_LINE_CHARS:
                raise self.error(f"line {number} is longer than the limit of {MAX_LINE_CHARS:,} characters")
            if total_chars > MAX_TEXT_CHARS:
                raise self.error(f"holds more than the limit of {MAX_TEXT_CHARS >> 30} GiB of text")
            if total_chars > _ANY_COMPRESSION_CHARS and total_chars > MAX_COMPRESSION * self._metered.size:
                raise self.error(
                    f"grows past the limit of {MAX_COMPRESSION} times its size; unpack it if you trust it"
                )
            begun = text[(end := text.rfind("\n") + 1) :]
            if lines:
                yield Passage(number, _cleaned(text[:end]))
            number += lines
        if begun := _cleaned(begun):
            yield Passage(number, begun)


def _cleaned(text: str) -> str:
    """Without a byte-order mark, and what a copy from a web page or from a terminal leaves behind."""
    if text.isascii() and "\x1b" not in text:
        return text
    return _COLOUR.sub("", text).replace("\ufeff", "").replace("\xa0", " ")
