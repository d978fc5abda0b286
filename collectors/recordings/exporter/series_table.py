"""Reads tables that keep an exporter's labels: as columns beside each value, or in each column's title."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from collectors.gpus.amd_card import AMD_MARK
from collectors.gpus.amd_series import OWN_LABELS, amd_metric_of, is_amds
from collectors.gpus.dcgm_page import SERIES_NAME, metric_of, read_labels
from collectors.recordings.exporter.saved_series import MAX_SERIES, Saved, SavedSeries
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.cells import DELIMITERS, Cells, is_missing, split
from collectors.recordings.tables.columns import Sample, name_columns
from collectors.recordings.tables.explanation import not_used
from collectors.recordings.tables.fields import TIMES, Meaning, look_up
from collectors.recordings.tables.header import Header
from collectors.recordings.tables.reshaping import metric_and_value
from collectors.recordings.tables.timestamps import TimeParser, row_clock
from collectors.recordings.text_file import NoMetricError, TextFile
from schemas.metrics import METRICS
from schemas.text import clean_name
from schemas.vendors import AMD, NVIDIA

_TITLE = re.compile(rf"({SERIES_NAME})? ?\{{(.*)\}}")
# With one of these labels a GPU may have several allocations, or `pod` is not the pod that uses it. A plain
# table can't express that.
_ALLOCATION_LABELS = {"pod_name", "exported_pod", "hpc_job", "GPU_I_ID", "vgpu"}
# Where hosts share a `Hostname`, the target tells which GPUs belong together.
_HOST_LABELS = {"Hostname", "instance"}
_SPELLINGS = {name.lower(): name for name in ("UUID", "Hostname", "modelName", "GPU_I_ID", "GPU_I_PROFILE")}
_OUR_OWN_COLUMNS = {"workload", "team", "class"}


class SeriesHeader(NamedTuple):
    line: int
    delimiter: str
    titles: list[str]


def find_series_header(file: TextFile, options: ReadOptions) -> SeriesHeader | None:
    if options.columns or not any("DCGM_" in line or "gpu_id" in line for _, line in file.head):
        return None
    for number, line in file.head:
        delimiter = max(DELIMITERS, key=re.sub(r"\{[^{}]*\}", "", line).count)
        with suppress(ValueError):
            cells = [cell.strip() for cell in split(line, delimiter)]
            plain = [cell for cell in cells if not _TITLE.fullmatch(cell)]
            # A row of another table may name a series too, but it has a time or a value beside it.
            if any(map(_names_a_series, cells)) and not re.search(r"\d", "".join(plain[:1])):
                return SeriesHeader(number, delimiter, cells)
            names = [_spelled(cell) for cell in cells]
            needs_labels = _ALLOCATION_LABELS & set(names) or set(names) >= _HOST_LABELS
            of_amd = "gpu_id" in names and _has_amds_series(file) and not set(names).isdisjoint(OWN_LABELS)
            if metric_and_value(names) and (of_amd or ({"gpu", "UUID"} & set(names) and needs_labels)):
                return None if _OUR_OWN_COLUMNS & set(names) else SeriesHeader(number, delimiter, names)
    return None


def _names_a_series(title: str) -> bool:
    name, labels = _series_in(title)
    return bool(metric_of(name)) and (name.startswith("DCGM_") or is_amds(labels))


def _has_amds_series(file: TextFile) -> bool:
    return any(amd_metric_of(word) for _, line in file.head for word in re.findall(SERIES_NAME, line))


def _spelled(label: str) -> str:
    name = label.lower().replace(" ", "_")
    return name.upper() if name.startswith("dcgm_") else _SPELLINGS.get(name, name)


def _series_in(title: str) -> tuple[str, dict[str, str]]:
    match = _TITLE.fullmatch(title)
    labels = {_spelled(name): value for name, value in read_labels(match[2]).items()} if match else {}
    return (match and match[1]) or labels.get("__name__", ""), labels


def _meaning(name: str) -> Meaning:
    """A series with no unit to convert is read as an Xid's code is: as a plain number."""
    if known := amd_metric_of(name):
        is_gauge = known[0] in METRICS and METRICS[known[0]].type == "gauge"
        return Meaning(known[0] if is_gauge else "xid")
    return look_up(name) or Meaning("xid")


class SeriesTableReader:
    def __init__(self, file: TextFile, header: SeriesHeader, saved: SavedSeries, host: str) -> None:
        self._file = file
        self._header = header
        self._saved = saved
        self._host = host
        self._cells: dict[str, Cells] = {}
        self._ignored: dict[str, None] = {}
        self._known: dict[tuple[str, ...], tuple[Saved, Cells] | None] = {}

    def read(self, options: ReadOptions, say: Callable[[str], None]) -> None:
        file, (first, delimiter, titles) = self._file, self._header
        plain = ["" if _TITLE.fullmatch(title) else title for title in titles]
        clocks = {
            field: column for field, column in name_columns(plain, self._sample()).items() if field in TIMES
        }
        if not clocks:
            raise file.error("there is no timestamp column")
        self._time_at = {column.position for column in clocks.values()}
        time_of = row_clock(
            {f: (c.position, c.meaning.unit) for f, c in clocks.items()}, TimeParser.of(options)
        )
        rows, single = 0, metric_and_value(titles)
        wide = [] if single else [(at, self._find(*_series_in(title))) for at, title in enumerate(titles)]
        heading = ""
        for number, line in file.lines():
            heading = line if number == first else heading
            # A line with no digit is a rule, a fence or a row of units.
            if number <= first or line == heading or line[0] == "#" or not re.search(r"\d", line):
                continue
            try:
                if (
                    len(cells := split(line, delimiter)) < len(titles)
                    or "".join(cells[len(titles) :]).strip()
                ):
                    raise ValueError(f"{len(cells)} cells where {len(titles)} were expected")
                readings = list(self._single(cells, *single) if single else self._wide(cells, wide))
                time_ms = time_of(cells) or 0
            except ValueError as problem:
                file.skip(number, str(problem))
                continue
            for saved, value in readings:
                # AMD's values are left in the exporter's unit.
                factor = 1 if AMD_MARK in saved.series.labels else saved.series.factor
                self._saved.add(saved, time_ms, value / factor)
            rows += bool(readings)
        if self._ignored and not self._cells:
            raise NoMetricError(f"{file.name}: none of its series is a GPU metric that Warpvane reads")
        file.check_rows(rows)
        roles = {column.position: "the time" for column in clocks.values()}
        exporter, metric = (
            (AMD.exporter, "a metric")
            if any(map(amd_metric_of, self._cells))
            else (NVIDIA.exporter, "a DCGM metric")
        )
        roles |= dict(zip(single or (), (metric, "its value"), strict=False))
        named = "".join(f"{clean_name(titles[at])} as {role}; " for at, role in roles.items())
        say(f"read {named}the other columns as {exporter}'s {'labels' if single else 'series'}")
        if ignored := [name for name in self._ignored if name and name not in self._cells]:
            say(not_used("metrics", ignored))

    def _sample(self) -> Sample:
        return Header(self._header.line, self._header.delimiter, self._header.titles, []).sample(
            self._file.head
        )

    def _find(self, name: str, labels: dict[str, str]) -> tuple[Saved, Cells] | None:
        if not (saved := self._saved.find(name, labels, self._host, self._file.path)):
            self._ignored[name] = None
            return None
        if name not in self._cells:
            self._cells[name] = Cells(_meaning(name), self._header.delimiter)
        return saved, self._cells[name]

    def _single(self, cells: list[str], name_at: int, value_at: int) -> Iterator[tuple[Saved, float]]:
        key = tuple(
            ["" if at == value_at or at in self._time_at else c.strip() for at, c in enumerate(cells)]
        )
        if key not in self._known:
            if len(self._known) >= MAX_SERIES:
                self._known.clear()
            labels = {
                # A data frame makes 3.0 of a label that some series lack.
                title: re.sub(r"^(\d+)[.,]0$", r"\1", cell)
                for title, cell in zip(self._header.titles, key, strict=False)
                if title and not is_missing(cell)
            }
            self._known[key] = self._find(key[name_at].upper(), labels)
        if found := self._known[key]:
            yield found[0], found[1][cells[value_at]]

    def _wide(
        self, cells: list[str], columns: Sequence[tuple[int, tuple[Saved, Cells] | None]]
    ) -> Iterator[tuple[Saved, float]]:
        for at, found in columns:
            # An empty cell is a series that wasn't there, and so a pod that had no GPU.
            if found and cells[at].strip() not in ("", "undefined", "null"):
                yield found[0], found[1][cells[at]]
