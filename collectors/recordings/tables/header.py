"""Finds a table's header, and says how its rows are laid out."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from collectors.recordings.tables.amd_tools import is_amd_table
from collectors.recordings.tables.cells import (
    DELIMITERS,
    SPACES,
    SPACES_AND_UNITS,
    is_missing,
    is_quantity,
    split,
)
from collectors.recordings.tables.columns import Sample, name_columns
from collectors.recordings.tables.reshaping import metric_and_value, side_by_side
from collectors.recordings.text_file import TextFile
from collectors.recordings.unknown import HOW_TO_RECORD
from schemas.metrics import SOURCE_FIELDS
from schemas.text import listed

MAX_COLUMNS = 512
# One sample of a large node.
_FEW_ROWS = 16
# pdsh and `srun -l` put the host before each of dmon's lines, and `ts` or awk the time, even before titles.
PREFIXED_TITLES = re.compile(
    r" *(?:(?P<host>[\w.-]+): +)?"
    r"(?:(?P<date>\d{4}[-/]\d\d[-/]\d\d) +)?(?:(?P<clock>\d\d:\d\d:[\d.]+) +)?"
    r"(?:(?P<stamp>\d{10}[\d.]*|\d{4}-\d\d-\d\dT\S+) +)?(?<= )(?=#|ID\b)"
)


class Header(NamedTuple):
    """`line` is 0 for a file that has none. `written` is the titles before `--columns` changed them."""

    line: int
    delimiter: str
    titles: list[str]
    written: list[str]

    def sample(self, lines: Sequence[tuple[int, str]]) -> Sample:
        """The rows among these lines that follow the header and are wide enough."""
        rows = []
        for number, line in lines:
            with suppress(ValueError):
                cells = split(line, self.delimiter)
                if number > self.line and line[0] != "#" and len(cells) >= len(self.titles):
                    rows.append(cells)
        return [cells for cells in rows if _titles(cells) != self.written]

    @property
    def names_host(self) -> bool:
        return "host" in name_columns(self.titles)


def _titles(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("#").strip() for cell in cells]


def _with_prefix_named(line: str) -> str:
    if not (match := PREFIXED_TITLES.match(line)):
        return line
    names = {"host": "hostname", "date": "date", "clock": "time", "stamp": "timestamp"}
    return " ".join(
        [*(title for group, title in names.items() if match[group]), line[match.end() :].lstrip("#")]
    )


def _known(titles: list[str]) -> int:
    """How many columns are understood, or 0 if none of them is a metric."""
    if metric_and_value(titles):
        return len(name_columns(titles)) + 2
    wide = side_by_side(titles)
    columns = name_columns(wide.titles if wide else titles)
    return len(columns) if columns.keys() & SOURCE_FIELDS else 0


def read_header(number: int, line: str, columns: Sequence[str]) -> Header | None:
    """The header that this line is, if it names at least one metric."""
    delimiter = max(DELIMITERS, key=line.count)
    if delimiter not in line and len(line.split()) > 1 and not name_columns([line.strip()]):
        delimiter = SPACES_AND_UNITS if is_amd_table(line.split()[:MAX_COLUMNS]) else SPACES
    try:
        written = _titles(split(_with_prefix_named(line).lstrip("# "), delimiter))
    except ValueError:
        return None
    renames = {
        old.strip(): new.strip() for old, mark, new in (name.partition("=") for name in columns) if mark
    }
    titles = [renames.get(title, title) for title in written]
    known = _known(titles[: MAX_COLUMNS + 1])
    # Any sentence is words with spaces between them, and any row may have a word in it.
    if not known or (delimiter in (SPACES, SPACES_AND_UNITS) and known < max(len(titles) / 4, 2)):
        return None
    if sum(is_quantity(title) or title[:1].isdigit() for title in written) > len(written) / 2:
        return None
    return Header(
        number, delimiter, list(columns) if len(columns) == len(titles) and not renames else titles, written
    )


def find_header(file: TextFile, columns: Sequence[str]) -> Header | None:
    found = [header for number, line in file.head if (header := read_header(number, line, columns))]
    # A title above the table can read as a header too, but no rows fit it.
    for header in found:
        if len(header.titles) > 1 and has_rows(header, file):
            return _checked(header, file, columns)
    for header in found:
        if header.delimiter != SPACES and (_known(header.titles) > 1 or header.line == file.head[0][0]):
            return _checked(header, file, columns)
    return None if any("=" in name for name in columns) else _headless(file, list(columns))


def find_long_table(file: TextFile) -> Header | None:
    for position, (number, line) in enumerate(file.head):
        header = None if "|" in line else read_header(number, line, ())
        if header and has_rows(header, file) and not _is_of_processes(header):
            rows = sum(len(cells) <= len(header.titles) + 1 for cells in header.sample(file.head))
            if rows > max((len(file.head) - position) / 2, _FEW_ROWS):
                return header
    return None


def has_rows(header: Header, file: TextFile) -> bool:
    rows = header.sample(file.head)[:5]
    return any(
        len(cells) <= len(header.titles) + 1 and _has_readings(cells, header.delimiter) for cells in rows
    )


def _has_readings(cells: Sequence[str], delimiter: str) -> bool:
    readings = sum(is_quantity(cell.strip()) or is_missing(cell) for cell in cells)
    return readings >= (len(cells) / 2 if delimiter == SPACES else 1)


def _is_of_processes(header: Header) -> bool:
    written = [title.lower() for title in header.written]
    return "pid" in written and bool(re.search(r"\b(command|used_(gpu_)?memory)\b", " ".join(written)))


def _checked(header: Header, file: TextFile, columns: Sequence[str]) -> Header:
    if _is_of_processes(header):
        raise file.error(f"its rows are processes, not GPUs; {HOW_TO_RECORD}")
    if absent := [
        old
        for old, mark, _ in (name.partition("=") for name in columns)
        if mark and old.strip() not in header.written
    ]:
        raise file.error(f"--columns renames {listed(absent)}, which its header doesn't have")
    return header


def _headless(file: TextFile, columns: list[str]) -> Header | None:
    first_number, first_line = file.head[0]
    for delimiter in DELIMITERS + SPACES if columns else "":
        header = Header(0, delimiter, columns, [])
        rows = [cells for cells in header.sample(file.head) if _has_readings(cells, delimiter)]
        if len(rows) > sum(line[0] != "#" for _, line in file.head) / 2:
            titled = (
                not re.search(r"(^|[,;\t|])[\s\"]*\d", first_line)
                and first_line.count(delimiter) >= len(columns) - 1
            )
            return (
                header._replace(line=first_number)
                if titled and split(first_line, delimiter) not in rows
                else header
            )
    return None
