"""Parses the times in a table's cells."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise
from statistics import median_low, mode
from typing import Self

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.units import UNITS, Unit
from schemas.clock import DAY_MS, HOUR_MS, MAX_TIME_MS, MINUTE_MS, to_ms
from schemas.errors import UserError

# As above nvidia-smi's screen and in its reports, in English whatever the locale.
CTIME = re.compile(
    r"[A-Z][a-z]{2} ((?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d\d? \d\d:\d\d:\d\d \d{4})"
)
_YEAR_FIRST = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?")
_TO_THE_MILLISECOND = re.compile(r" *\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:(?P<seconds>\d\d(?:\.\d{1,3})?) *")
_EPOCH = re.compile(r"\d{9,19}(?:[.,]\d+)?")
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([-/. ])(\d\d?)\2(?:\d{4}|(?<! )\d\d)(?!\d)")
# People and JavaScript mean `GMT+3` as east of Greenwich. dateutil reads it as west, like POSIX.
_NAME_BEFORE_OFFSET = re.compile(r"(?<![A-Za-z-])[A-Z]{3,5} ?(?=[+-]\d[\d:]*(?: |$))")
_CLOCK = re.compile(r"\d:\d\d|\dT\d{4}")
_DOTTED_CLOCK = re.compile(r"(?<=\d{4}) (\d\d?)\.(\d\d)\.(\d\d)$")
_DATE = re.compile(r"20\d{6}|\d{1,4}([-/.])\d\d?\1\d{1,4}|(?=.*[A-Za-z]{3})(?=.*\d{4})[\w ,./-]{8,40}")
_TIME_OF_DAY = re.compile(r"(\d\d?):([0-5]\d):([0-5]\d(?:[.,]\d+)?) ?([AP]M)?", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,19}(?:[.,]\d+)?")
_COMPACT = re.compile(r"(20\d\d[01]\d[0-3]\d)[ _T-]?([0-2]\d[0-5]\d[0-5]\d)")
_IN_NAME = re.compile(
    r"(?<!\d)(?:(20\d\d)-?(\d\d)-?(\d\d)[ _T-]?(\d\d)[:._-]?(\d\d)(?:[:._-]?(\d\d))?"
    r"(Z|[+]\d\d:?\d\d|(?<=:\d\d)-\d\d:?\d\d)?|1\d{9}|1\d{12})(?!\d)"
)
_CENTURY_MS = 946_684_800_000
# A spreadsheet counts days from 1900, which would pass for a few seconds of elapsed time.
_SPREADSHEET_DAYS = re.compile(r"4\d{4}(?:[.,]\d{1,15})?")
# Rows are closer than this in days (72 min), and further apart than this in seconds.
_SPREADSHEET_STEP = 0.05
_SPREADSHEET_DAY_ZERO = datetime(1899, 12, 30)  # noqa: DTZ001
# Two defaults that differ in every field show whether a cell gave its whole date.
_DEFAULTS = (datetime(2001, 1, 1), datetime(2002, 3, 3))  # noqa: DTZ001


class AmbiguousDateError(UserError):
    """No one line is at fault, so the file is refused rather than the line skipped."""


class TimeParser:
    """Reads one file's times in order. Raises ValueError for a cell that is not a time."""

    def __init__(self, timezone: tzinfo, day_first: bool | None = None) -> None:
        self._timezone = timezone
        self._minute = ""
        self._minute_ms = 0
        self._day_first = self._given_day_first = day_first

    @classmethod
    def of(cls, options: ReadOptions) -> Self:
        return cls(options.timezone, options.day_first)

    def parse_all(self, cells: Sequence[str]) -> NDArray[np.int64]:
        """If any cell isn't a time, the parser is left as though none had been read."""
        before = dict(vars(self))
        try:
            firsts, later_ms = _by_minute(cells)
            firsts_ms = np.array([self(cells[at]) for at in firsts.tolist()], np.int64)
        except ValueError:
            vars(self).update(before)
            raise
        return np.repeat(firsts_ms, np.diff(firsts, append=len(cells))) + later_ms

    def __call__(self, cell: str) -> int:
        cell = cell.strip()
        if _YEAR_FIRST.fullmatch(cell):
            # nvidia-smi's own form, for which one conversion serves a whole minute of rows.
            if cell[:16] != self._minute:
                self._minute_ms = self._to_ms(datetime.fromisoformat(cell[:16].replace("/", "-")))
                self._minute = cell[:16]
            if (seconds := float(cell[17:])) >= 61:
                raise ValueError(f"{cell!r} is not a time")
            return self._minute_ms + round(seconds * 1000)
        if compact := _COMPACT.fullmatch(cell):
            cell = f"{compact[1]}T{compact[2]}"
        elif _EPOCH.fullmatch(cell):
            return _epoch_ms(cell)
        self._minute, self._minute_ms = "", self._to_ms(self._parse(cell))
        return self._minute_ms

    def _parse(self, cell: str) -> datetime:
        if ctime := CTIME.fullmatch(cell):
            return datetime.strptime(ctime[1], "%b %d %H:%M:%S %Y")  # noqa: DTZ007
        if _SPREADSHEET_DAYS.fullmatch(cell):
            return _SPREADSHEET_DAY_ZERO + timedelta(milliseconds=round(_number(cell) * DAY_MS))
        cell = _DOTTED_CLOCK.sub(r" \1:\2:\3", cell)
        if len(cell) > 64 or not _CLOCK.search(cell):
            raise ValueError(f"{cell!r} is not a date with a time")
        try:
            return datetime.fromisoformat(cell)
        except ValueError:
            pass
        try:
            day_first, text = self._is_day_first(cell), _NAME_BEFORE_OFFSET.sub("", cell)
            first, second = (
                parser.parse(text, default=default, dayfirst=day_first, tzinfos=self._zone)
                for default in _DEFAULTS
            )
        except (ValueError, OverflowError):
            raise ValueError(f"{cell!r} is not a time") from None
        if first != second:
            raise ValueError(f"{cell!r} has no full date")
        return first

    def _is_day_first(self, cell: str) -> bool:
        if not (match := _DAY_AND_MONTH.search(cell)):
            return False
        first, second = int(match[1]), int(match[3])
        if self._given_day_first is not None:
            if (second if self._given_day_first else first) > 12:
                raise AmbiguousDateError(f"{cell!r} is not in the order that --date-order gives")
        elif match[2] == "." or first > 12 or second > 12:
            self._day_first = second <= 12
        elif self._day_first is None and first != second:
            raise AmbiguousDateError(
                f"{cell!r} could be day-first or month-first; pass --date-order dmy or mdy"
            )
        return bool(self._day_first)

    def _zone(self, name: str | None, offset_s: int | None) -> int | None:
        """`CST` is three different zones, and dateutil would quietly take it for none."""
        if not name or offset_s is not None:
            return offset_s
        for month in (1, 7):
            moment = datetime(2025, month, 1, tzinfo=self._timezone)
            if moment.tzname() == name and (offset := moment.utcoffset()) is not None:
                return int(offset.total_seconds())
        raise AmbiguousDateError(
            f"the zone {name!r} is ambiguous; pass --timezone with the place that it means"
        )

    def _to_ms(self, moment: datetime) -> int:
        if moment.tzinfo is None:
            time_ms = to_ms(moment.replace(tzinfo=self._timezone))
            # When the clocks go back, an hour comes twice. Time running backwards marks the second pass.
            if MINUTE_MS * 10 < self._minute_ms - time_ms <= HOUR_MS:
                time_ms = to_ms(moment.replace(tzinfo=self._timezone, fold=1))
        else:
            time_ms = to_ms(moment)
        if not 0 <= time_ms <= MAX_TIME_MS:
            raise ValueError(f"the year {moment.year} is out of range")
        return time_ms


def _by_minute(cells: Sequence[str]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """The cells that must be parsed, and for each cell its milliseconds after the last of those.

    In nvidia-smi's own form, that is the first cell of each minute. In any other form it is every cell.
    """
    every = np.arange(len(cells)), np.zeros(len(cells), np.int64)
    text, match = "\n".join(cells) + "\n", _TO_THE_MILLISECOND.fullmatch(cells[0])
    if not (match and text.isascii() and len(text) == len(cells) * (len(cells[0]) + 1)):
        return every
    letters = np.frombuffer(text.encode(), np.uint8).reshape(len(cells), -1)
    seconds_at = match.start("seconds")
    places = [at for at in range(*match.span("seconds")) if at != seconds_at + 2]
    digits = letters[:, places] - ord("0")
    if (digits > 9).any() or (digits[:, 0] > 5).any():
        return every
    seconds_ms = digits @ 10 ** np.arange(4, 4 - len(places), -1)
    rest = letters.copy()
    rest[:, places] = 1
    minutes = rest.view(f"S{rest.shape[1]}").ravel()
    firsts = np.flatnonzero(np.append(True, minutes[1:] != minutes[:-1]))
    if not all(
        (own := _TO_THE_MILLISECOND.fullmatch(cells[at])) and own.regs == match.regs for at in firsts.tolist()
    ):
        return every
    return firsts, seconds_ms - np.repeat(seconds_ms[firsts], np.diff(firsts, append=len(cells)))


def time_in_name(name: str, parse: TimeParser) -> int | None:
    """
    >>> from datetime import UTC
    >>> [time_in_name(name, TimeParser(UTC)) for name in ("a-20260302T0900.prom", "1772442000.txt", "7.txt")]
    [1772442000000, 1772442000000, None]
    """
    if not (match := _IN_NAME.search(name)):
        return None
    written = "{}-{}-{}T{}:{}:{}".format(*match.groups("00")) + (match[7] or "")
    try:
        return parse(written if match[1] else match[0])
    except ValueError:
        return None


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))


def _epoch_ms(cell: str) -> int:
    """Seconds, milliseconds, microseconds or nanoseconds, told apart by size."""
    time_ms = _number(cell) * 1000
    while time_ms > MAX_TIME_MS:
        time_ms /= 1000
    if time_ms < _CENTURY_MS:
        raise ValueError(f"{cell!r} is not a Unix time of this century")
    return round(time_ms)


def time_field(cells: Sequence[str], title: str, unit: Unit | None) -> str | None:
    """Which of `fields.TIMES` most of these cells are."""
    if not unit and _are_spreadsheet_days(cells):
        return "time"
    return mode(_time_field(cell[:64], title.lower() == "date", unit) for cell in cells)


def _are_spreadsheet_days(cells: Sequence[str]) -> bool:
    days = [cell for cell in cells if _SPREADSHEET_DAYS.fullmatch(cell)]
    steps = [later - earlier for earlier, later in pairwise(sorted(set(map(_number, days))))]
    finer_than_ms = any(len(cell) > len("46083.375") for cell in days)
    return len(days) > len(cells) / 2 and finer_than_ms and median_low(steps or [0]) < _SPREADSHEET_STEP


def _time_field(cell: str, called_date: bool, unit: Unit | None) -> str | None:
    if (_DATE.fullmatch(cell) and not unit) or (called_date and len(cell) == 5 and cell.isdecimal()):
        return "date"
    if _TIME_OF_DAY.fullmatch(cell):
        return "time_of_day"
    if not _NUMBER.fullmatch(cell):
        return (
            "time" if _CLOCK.search(cell) or _DOTTED_CLOCK.search(cell) or _COMPACT.fullmatch(cell) else None
        )
    if _number(cell) * (unit or UNITS["s"]).scale >= _CENTURY_MS:
        return "time"
    return "elapsed_ms"


def row_clock(
    columns: dict[str, tuple[int, str]], parse: TimeParser
) -> Callable[[Sequence[str]], int | None]:
    """Reads each row's time, given the position and unit of each field."""
    at = {field: position for field, (position, _) in columns.items()}
    if "time" in at:
        return lambda row: parse(row[at["time"]])
    if "date" in at:
        return lambda row: parse(f"{_with_dashes(row[at['date']].strip())} {row[at['time_of_day']].strip()}")
    if "time_of_day" in at:
        count = _DayCounter()
        return lambda row: count(row[at["time_of_day"]].strip())
    if "elapsed_ms" in at:
        unit = UNITS.get(columns["elapsed_ms"][1].lower(), UNITS["s"])
        return lambda row: _elapsed_ms(row[at["elapsed_ms"]].strip(), unit)
    return lambda row: None


def _with_dashes(day: str) -> str:
    if len(day) == 5 and day.isdecimal():
        return str(_SPREADSHEET_DAY_ZERO.date() + timedelta(days=int(day)))
    return f"{day[:4]}-{day[4:6]}-{day[6:]}" if day.isdecimal() else day


def _elapsed_ms(cell: str, unit: Unit) -> int:
    if not _NUMBER.fullmatch(cell) or (time_ms := _number(cell) * unit.scale) > MAX_TIME_MS:
        raise ValueError(f"{cell[:40]!r} is not an elapsed time")
    return round(time_ms)


class _DayCounter:
    """Times of day with no date count from the first midnight, and each is taken to be near the last."""

    def __init__(self) -> None:
        self._last_ms = 0

    def __call__(self, cell: str) -> int:
        if not (match := _TIME_OF_DAY.fullmatch(cell)):
            raise ValueError(f"{cell[:40]!r} is not a time of day")
        hour = int(match[1]) % 12 + 12 * (match[4].upper() == "PM") if match[4] else int(match[1])
        time_ms = hour * HOUR_MS + int(match[2]) * MINUTE_MS + round(_number(match[3]) * 1000)
        self._last_ms = time_ms + max(round((self._last_ms - time_ms) / DAY_MS), 0) * DAY_MS
        return self._last_ms
