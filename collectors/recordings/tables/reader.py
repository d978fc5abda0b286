"""Reads a table into the row store, says how it was understood, and counts the lines that don't fit."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice, repeat
from typing import cast, get_args

import numpy as np

from collectors.kernel.driver_messages import pci_address
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.amd_tools import PARTITION_TITLE, is_amd_table
from collectors.recordings.tables.cells import DELIMITERS, SPACES, is_missing, split
from collectors.recordings.tables.columns import GPU_INDEX, Column, Sample, name_columns
from collectors.recordings.tables.explanation import explain
from collectors.recordings.tables.fields import IDENTITY, OWNER, TIMES
from collectors.recordings.tables.header import MAX_COLUMNS, PREFIXED_TITLES, Header, read_header
from collectors.recordings.tables.readings import Readings
from collectors.recordings.tables.reshaping import Gatherer, metric_and_value, side_by_side
from collectors.recordings.tables.row_writer import RowWriter
from collectors.recordings.tables.rows import FREE, NOT_RECORDED, RowStore
from collectors.recordings.tables.timestamps import TimeParser, row_clock
from collectors.recordings.tables.units import UNITS
from collectors.recordings.tables.unreadable_gpus import (
    FAULTS,
    NO_DEVICES,
    driver_fault,
    fault_in,
    gpu_without_handle,
    may_report_fault,
)
from collectors.recordings.text_file import NO_ROWS, NoMetricError, Passage, TextFile
from collectors.recordings.unknown import HOW_TO_RECORD
from schemas.cluster import WorkloadClass
from schemas.errors import UserError
from schemas.events import Binding, GpuInfo
from schemas.gpu_models import amd_model
from schemas.metrics import SOURCE_FIELDS
from schemas.text import clean_name, listed, qualified

_WITH_UNIT = re.compile(r"[\d.]+ ?(?:%|W|MiB|MHz)")
_INSTANCE_ROW = re.compile(r"\bGPU-C?I \d")
# Where a passage has a line that needs a closer look, its other lines are tried so many at a time.
_LINES_AT_ONCE = 128


class TableReader:
    def __init__(
        self, file: TextFile, store: RowStore, options: ReadOptions, warn: Callable[[str], None]
    ) -> None:
        self._file = file
        self._store = store
        self._options = options
        self._warn = warn
        self._instance_rows = self._partition_rows = self._lacks_times = False
        self._writer = RowWriter(store, options.interval_s)
        self._gatherer: Gatherer | None = None
        self._readings: Readings | None = None

    def read(self, header: Header, host: str) -> None:
        """`host` is for rows that name none."""
        file, self._previous = self._file, ""
        self._host, self._last_header_line = host, header.line
        try:
            self._use(header, header.sample(file.head))
            for passage in file.passages():
                self._read_passage(passage, header.line)
                if self._writer.rows > file.skipped_lines:
                    self._check_times()
            self._finish_header()
            self._writer.close()
        except ValueError as error:
            raise file.error(str(error)) from error
        if self._instance_rows and not self._writer.rows:
            raise file.error("it has only MIG instances; record their GPUs too, as in `dcgmi dmon -i 0,1`")
        if not self._writer.rows:
            cause = f"no line fits the columns; {file.first_skip}" if file.first_skip else NO_ROWS
            raise file.error(f"{cause}; {HOW_TO_RECORD}")
        file.check_rows(self._writer.rows)
        self._check_times()
        if self._instance_rows:
            self._warn("rows of MIG instances are passed over, and their GPUs are judged whole")
        if self._partition_rows:
            self._warn("each GPU is judged whole, by its first partition's row")

    def _read_passage(self, passage: Passage, header_line: int) -> None:
        if passage.number > header_line and self._read_plain(passage.text):
            return
        lines = (each for each in passage.lines() if each[0] > header_line)
        while some := list(islice(lines, _LINES_AT_ONCE)):
            if not self._read_plain("".join([line for _, line in some])):
                for number, line in some:
                    self._read_line(number, line, self._previous)
                    self._previous = line

    def _check_times(self) -> None:
        """Runs after the rows are read, so that `--interval` is only suggested where it can help."""
        if self._lacks_times:
            raise self._file.error("there is no timestamp column; pass --interval SECONDS to space the rows")

    def _row_width(self, header: Header, sample: Sample) -> int:
        """Some loggers add a column that their header doesn't name."""
        named = len(header.titles)
        width, count = max(Counter(map(len, sample)).items(), key=lambda entry: entry[1], default=(0, 0))
        if width <= named or count < 0.9 * len(sample):
            return named
        if any(cells[-1].strip() for cells in sample):
            if width > named + 1 or header.delimiter == SPACES:
                raise ValueError(f"its rows have {width} cells, but only {named} columns are named")
            self._warn("rows have one more cell than the header; the last is ignored")
        return width

    def _use(self, header: Header, sample: Sample) -> None:
        self._header, self._width = header, self._row_width(header, sample)
        if self._width > MAX_COLUMNS:
            raise ValueError(f"{self._width:,} columns is more than the limit of {MAX_COLUMNS}")
        titles = header.titles
        self._is_amds = is_amd_table(titles)
        lowered = [title.lower() for title in titles]
        self._partition_at = lowered.index(PARTITION_TITLE) if PARTITION_TITLE in lowered else None
        self._single = metric_and_value(titles)
        self._wide = None if self._single else side_by_side(titles)
        if self._wide:
            titles, sample = self._wide.titles, [row for cells in sample for row in self._wide.rows(cells)]
        if self._single:
            self._unit_at = next((at for at, title in enumerate(titles) if title.lower() == "unit"), None)
            titles = [
                "" if at in (*self._single, self._unit_at) else title for at, title in enumerate(titles)
            ]
        columns = name_columns(titles, sample)
        if self._single or self._wide:
            # Any other reading is a total or the host's.
            columns = {
                field: column
                for field, column in columns.items()
                if field not in SOURCE_FIELDS or column.title not in header.titles
            }
        elapsed = columns.get("elapsed_ms")
        if elapsed and not elapsed.meaning.unit and self._options.interval_s:
            del columns["elapsed_ms"]
        self._lacks_times |= not columns.keys() & TIMES and self._options.interval_s is None
        self._titles, self._columns = titles, columns
        self._times = TimeParser.of(self._options)
        self._time_of = row_clock(
            {field: (c.position, c.meaning.unit) for field, c in columns.items()}, self._times
        )
        self._label_at = {
            field: column.position for field, column in columns.items() if field in (*IDENTITY, *OWNER)
        }
        # For each set of labels that was met, its place in `_owners`, which has its GPU and its allocation.
        self._owner_numbers: dict[tuple[str, ...], int] = {}
        self._owners = array("q")
        if self._single:
            self._gatherer = Gatherer()
        else:
            self._start_readings(columns)

    def _start_readings(self, columns: dict[str, Column]) -> Readings:
        if not (numeric := [column for field, column in columns.items() if field in SOURCE_FIELDS]):
            names = "pass nvidia-smi's names, as in --columns utilization.gpu"
            advice = names if self._options.columns else HOW_TO_RECORD
            raise NoMetricError(f"{self._file.name}: no column is a GPU metric; {advice}")
        self._readings = Readings(numeric, self._header.delimiter)
        self._writer.start(len(numeric), self._readings.settle)
        return self._readings

    def _read_plain(self, text: str) -> bool:
        """By column, which is far faster. False, with no row taken, if any line needs a closer look."""
        delimiter, width = self._header.delimiter, self._width + 1
        if (
            self._wide
            or self._single
            or self._partition_at is not None
            or not self._readings
            or delimiter == SPACES
            or "time" not in self._columns
        ):
            return False
        if '"' in text or text[-1] != "\n" or may_report_fault(text):
            return False
        # Each line's end becomes a cell, which is in its place only if all lines have as many cells.
        cells, count = text.replace("\n", f"{delimiter}\n{delimiter}").split(delimiter), text.count("\n")
        if len(cells) != count * width + 1 or cells[width - 1 :: width].count("\n") != count:
            return False
        cells.pop()
        labels = [cells[at::width] for at in self._label_at.values()]
        try:
            # New labels are left to `_add`, since a row that is then skipped must not number a GPU.
            owners = map(self._owner_numbers.__getitem__, zip(*labels, strict=True) if labels else repeat(()))
            owner_numbers = np.fromiter(owners, np.intp, count)
            values = [
                np.fromiter(map(own.__getitem__, cells[at::width]), np.float64, count)
                for at, own in self._readings.by_position
            ]
            times_ms = self._times.parse_all(cells[self._columns["time"].position :: width])
        except (KeyError, ValueError):
            return False
        gpus_and_allocations = np.frombuffer(self._owners, np.int64).reshape(-1, 2)[owner_numbers]
        self._writer.add_all(np.column_stack([times_ms, gpus_and_allocations]), values)
        self._previous = text[text.rfind("\n", 0, -1) + 1 :]
        return True

    def _read_line(self, number: int, line: str, previous: str) -> None:
        try:
            cells = split(line, self._header.delimiter)
            if len(cells) != self._width and (
                len(cells) < len(self._header.titles) or "".join(cells[self._width :]).strip()
            ):
                raise ValueError(f"{len(cells)} cells where {self._width} were expected")
            if line[-1] != "\n" and self._is_cut_short(cells, previous):
                raise ValueError("the last line is cut short")
            if self._partition_at is not None and cells[self._partition_at].strip("0 ").isdecimal():
                self._partition_rows = True
                return
            suspect = may_report_fault(line)
            for row in self._wide.rows(cells) if self._wide else (cells,):
                time_ms = self._time_of(row)
                labels = tuple([row[at].rstrip("\n") for at in self._label_at.values()])
                if self._gatherer and self._single:
                    labels = tuple(map(str.strip, labels))
                    self._gatherer.add(number, time_ms, labels, self._metric_title(row), row[self._single[1]])
                else:
                    self._add(time_ms, labels, row, suspect)
        except ValueError as problem:
            self._read_odd_line(number, line, previous, str(problem))

    def _metric_title(self, row: Sequence[str]) -> str:
        assert self._single
        assert self._gatherer
        name, unit = row[self._single[0]].strip(), "" if self._unit_at is None else row[self._unit_at].strip()
        if name == self._header.titles[self._single[0]]:
            raise ValueError("the header is repeated")
        if len(self._gatherer.metrics) > MAX_COLUMNS:
            raise UserError(f"more than the limit of {MAX_COLUMNS} metrics")
        return f"{name} [{unit}]" if unit.lower() in UNITS else name

    def _add(self, time_ms: int | None, labels: tuple[str, ...], row: Sequence[str], suspect: bool) -> None:
        assert self._readings
        by_position = self._readings.by_position
        values = [cells[row[at]] for at, cells in by_position]
        if (number := self._owner_numbers.get(labels)) is None:
            self._owners.extend(self._label(labels))
            number = self._owner_numbers[labels] = len(self._owner_numbers)
        gpu, allocation = self._owners[2 * number : 2 * number + 2]
        fault = fault_in([row[at] for at, _ in by_position]) if suspect else None
        self._writer.add(time_ms, gpu, allocation, values, fault)

    def _is_cut_short(self, cells: list[str], previous: str) -> bool:
        """A cut in the last cell leaves a smaller number, and shows only in its missing unit."""
        cell, above = cells[-1].strip(), previous.rpartition(self._header.delimiter)[2].strip()
        return bool(_WITH_UNIT.fullmatch(above)) and not cell.strip("0123456789.")

    def _read_odd_line(self, number: int, line: str, previous: str, problem: str) -> None:
        if lost := gpu_without_handle(line):
            if self._gatherer or not self._writer.add_lost(lost):
                self._file.skip(number, f"nvidia-smi has lost GPU {lost.id}, which the rows don't identify")
        elif (fault := driver_fault(line)) is not None:
            is_echo = fault == NO_DEVICES and gpu_without_handle(previous)
            if not is_echo and not self._writer.add_failed_round(fault, line):
                self._file.skip(number, FAULTS[fault].detail)
        elif line.startswith("NVML library version"):
            return
        elif _INSTANCE_ROW.search(line):
            self._instance_rows = True
        elif header := read_header(number, line, self._options.columns):
            self._last_header_line = number
            if header.written != self._header.written and header.titles != self._header.titles:
                self._finish_header()
                self._use(header, ())
        elif (
            line.strip(DELIMITERS + ' "`\n') and not line.startswith("#") and not self._is_units(number, line)
        ):
            self._file.skip(number, problem)

    def _is_units(self, number: int, line: str) -> bool:
        follows_header = number == self._last_header_line + 1 and not re.search(r"\d", line)
        return follows_header or PREFIXED_TITLES.match(line) is not None

    def _finish_header(self) -> None:
        """The rows under one header have all been seen."""
        titles, columns = self._titles, self._columns
        used = {column.position for column in columns.values()}
        ignored = [title for at, title in enumerate(titles) if at not in used and title]
        if (gatherer := self._gatherer) and gatherer.rows:
            names = list(gatherer.metrics)
            sample = [
                [examples[at % len(examples)] for examples in gatherer.metrics.values()] for at in range(5)
            ]
            metrics = {f: c for f, c in name_columns(names, sample).items() if f in SOURCE_FIELDS}
            self._start_readings(metrics)
            for line, time_ms, labels, cells in gatherer.rows:
                try:
                    self._add(time_ms, labels, [cells.get(name, "") for name in names], True)
                except ValueError as problem:
                    self._file.skip(line, str(problem))
            columns = columns | metrics
            ignored += [name for name in names if all(name != column.title for column in metrics.values())]
        self._gatherer = None
        guessed = self._readings.guessed_units if self._readings else {}
        for sentence in explain(columns, guessed, ignored):
            self._warn(sentence)

    def _label(self, labels: tuple[str, ...]) -> tuple[int, int]:
        named = zip(self._label_at, labels, strict=True)
        label = {field: clean_name(cell.strip()) for field, cell in named if not is_missing(cell)}
        unnumbered = not self._label_at.keys() & {"index", "uuid", "pci"}
        index = label.get("index", "0" if unnumbered else None)
        if not (match := GPU_INDEX.fullmatch(index or "")) and index is not None:
            raise ValueError(f"{index[:40]!r} is not a GPU index")
        number = int(match[1]) if match else None
        uuid, pci = label.get("uuid"), pci_address(label.get("pci", ""))
        if number is None and not uuid and not pci:
            raise ValueError("the row names no GPU")
        model = label.get("model") or self._options.gpu_model
        info = GpuInfo(
            uuid or pci or str(number), number, uuid, amd_model(model) if self._is_amds else model, pci
        )
        gpu = self._store.gpu_number(label.get("host", self._host).removesuffix(":"), info)
        if unnumbered and self._columns.keys() & TIMES:
            self._store.unnumbered.add(gpu)
        return gpu, self._allocation(label)

    def _allocation(self, label: dict[str, str]) -> int:
        if "workload" not in self._label_at:
            return NOT_RECORDED
        if "workload" not in label:
            return FREE
        workload, namespace = label["workload"], label.get("namespace", "")
        workload_class = label.get("class", "unknown").lower()
        if workload_class not in get_args(WorkloadClass):
            raise UserError(
                f"the class {workload_class!r} is not one of {listed(get_args(WorkloadClass), 5)}"
            )
        run = qualified(namespace, workload)
        binding = Binding(
            run, (), workload, namespace, label.get("team", ""), cast(WorkloadClass, workload_class)
        )
        return self._store.allocation_number(binding)
