"""Works out when each of one host's reports was printed."""

import re
from collections.abc import Callable
from contextlib import suppress

from collectors.recordings.kernel_logs.timestamps import StampReader
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.timestamps import CTIME, TimeParser, time_in_name
from collectors.recordings.text_file import TextFile
from schemas.errors import UserError

_OWN_DATE = re.compile(rf"{CTIME.pattern}(?!\S*\])")
_ANY_TIME = re.compile(r"\d:\d\d:\d\d|^\W*1\d{9}")
_STEP_MS = 1000


class ReportClock:
    """nvidia-smi's own date is best, and then the last line with a time, such as `date` prints."""

    def __init__(self, file: TextFile, options: ReadOptions, say: Callable[[str], None]) -> None:
        self._file = file
        self._say = say
        self._times = TimeParser.of(options)
        self._stamps = StampReader(options.timezone, file.modified_ms)
        self._interval_ms = round((options.interval_s or 0) * 1000)
        self._own_date = self._timed_line = ""
        self._last_ms: int | None = None
        self._gap_ms = _STEP_MS
        self._last_undated = ""

    def notice(self, line: str) -> bool:
        """True for a line that has nvidia-smi's date."""
        if not _ANY_TIME.search(line):
            return False
        if own := _OWN_DATE.search(line):
            self._own_date = own[0]
        else:
            self._timed_line = line
        return own is not None

    def take_written_ms(self) -> int | None:
        """The time that has been printed since this was last asked."""
        own_date, line = self._own_date, self._timed_line
        self._own_date = self._timed_line = ""
        for text in filter(None, (own_date, line.strip("#=-[] \n"))):
            with suppress(ValueError):
                return self._times(text)
        return self._stamps.read(line).wall_ms

    def next_ms(self, written_ms: int | None, form: str) -> int:
        """`form` is `screen`, `query`, or `lost` where only an error was printed in a report's place."""
        last_ms = self._last_ms
        self._last_ms = self._guess_ms(form) if written_ms is None else written_ms
        self._last_undated = form if written_ms is None else ""
        if written_ms is not None and last_ms is not None and written_ms > last_ms:
            self._gap_ms = written_ms - last_ms
        return self._last_ms

    def _guess_ms(self, form: str) -> int:
        if self._interval_ms:
            return 0 if self._last_ms is None else self._last_ms + self._interval_ms
        if self._last_ms is None:
            return self._first_ms()
        if form != self._last_undated:
            return self._last_ms + _STEP_MS
        if form == "lost":
            return self._last_ms + self._gap_ms
        raise UserError("it holds several reports with no times; pass --interval SECONDS to space them")

    def _first_ms(self) -> int:
        """In a pasted report, the kernel's lines may stand below, though they were logged before."""
        if logged_ms := max(self._stamps.read(line).wall_ms or 0 for _, line in self._file.head):
            source, time_ms = "the latest dated line", logged_ms + _STEP_MS
        elif named_ms := time_in_name(self._file.path.name, self._times):
            source, time_ms = "the file's name", named_ms
        else:
            source, time_ms = "when the file was saved", self._file.modified_ms
        self._say(f"nvidia-smi's output has no date, so it is timed by {source}")
        return time_ms
