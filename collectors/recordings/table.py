"""Reads an `nvidia-smi --query-gpu` table into the row store, and counts the lines that don't fit."""

import re
from collections import Counter
from collections.abc import Callable
from typing import cast, get_args

import numpy as np
from numpy.typing import NDArray

from collectors.driver_messages import pci_address
from collectors.recordings.header import (
    DELIMITERS,
    MAX_COLUMNS,
    REASON_FIELDS,
    Cells,
    Header,
    is_missing,
    name_columns,
    read_header,
    split,
)
from collectors.recordings.options import ReadOptions
from collectors.recordings.rows import FREE, NOT_RECORDED, Rows, RowStore
from collectors.recordings.text_file import FileError, TextFile
from collectors.recordings.timestamps import TimeParser
from schemas.cluster import WorkloadClass
from schemas.errors import UserError
from schemas.events import METRICS, Binding, GpuInfo
from schemas.text import clean_name, listed, qualified

_BLOCK_ROWS = 20_000
_IDENTITY = ("host", "index", "uuid", "pci", "model")
_OWNER = ("workload", "namespace", "team", "class")
_WITH_UNIT = re.compile(r"[\d.]+ ?(?:%|W|MiB|MHz)")
# A few torn lines are an accident. When most are bad, the file is being misread.
_TOLERATED_SKIPS = 20


def find_header(file: TextFile, options: ReadOptions) -> tuple[int, Header] | None:
    """The header and the line that it is on, which is 0 for a file that has none."""
    first_number, first_line = file.head[0]
    for number, line in file.head:
        header = read_header(line)
        if header and (len(header.positions) > 1 or number == first_number):
            renamed = len(options.columns) == header.width
            return number, name_columns(list(options.columns), header.delimiter) if renamed else header
    for delimiter in DELIMITERS if options.columns else "":
        fitting = sum(line.count(delimiter) >= len(options.columns) - 1 for _, line in file.head)
        if fitting > len(file.head) / 2:
            titled = not re.search(r"(^|[,;\t|])[\s\"]*\d", first_line)
            return first_number if titled else 0, name_columns(list(options.columns), delimiter)
    return None


class TableReader:
    def __init__(
        self, file: TextFile, store: RowStore, options: ReadOptions, warn: Callable[[str], None]
    ) -> None:
        self._file = file
        self._store = store
        self._options = options
        self._warn = warn
        self._parse_time = TimeParser(options.timezone)
        self._rows_by_gpu: Counter[int] = Counter()
        self._keys: list[tuple[int, int, int]] = []
        self._values: list[list[float]] = []

    def read(self, header_line: int, header: Header, host: str) -> None:
        """`host` is for rows that name none."""
        file, rows_before = self._file, self._store.count
        self._host = host
        self._use(header, self._row_width(header_line, header))
        previous = ""
        try:
            for number, line in file.lines():
                if number > header_line:
                    self._read_line(number, line, previous)
                    previous = line
            self._flush()
        except FileError:
            raise
        except UserError as error:
            raise file.error(str(error)) from error
        rows = self._store.count - rows_before
        if not rows or file.skipped_lines > max(rows, _TOLERATED_SKIPS):
            cause = f"most lines don't fit the columns; {file.first_skip}"
            raise file.error(cause if file.skipped_lines else "there is a header but no rows")

    def _row_width(self, header_line: int, header: Header) -> int:
        """Some loggers add a column that their header doesn't name."""
        lines = [line for number, line in self._file.head if number > header_line and '"' not in line]
        widths = Counter(line.count(header.delimiter) + 1 for line in lines)
        width, count = max(widths.items(), key=lambda entry: entry[1], default=(0, 0))
        if width <= header.width or count < 0.9 * len(lines):
            return header.width
        if any(line.split(header.delimiter)[-1].strip() for line in lines):
            if width > header.width + 1:
                raise self._file.error(
                    f"its rows have {width} cells, but only {header.width} columns are named"
                )
            self._warn(f"{self._file.path}: rows have one more cell than the header; the last is ignored")
        return width

    def _use(self, header: Header, width: int) -> None:
        if width > MAX_COLUMNS:
            raise self._file.error(f"{width:,} columns is more than the limit of {MAX_COLUMNS}")
        if not header.numeric:
            raise self._file.error(
                "--columns names no metric; use nvidia-smi's names, such as utilization.gpu"
            )
        if "time" not in header.positions and self._options.interval_s is None:
            raise self._file.error("there is no timestamp column; pass --interval SECONDS to space the rows")
        if header.ignored:
            self._warn(
                f"{self._file.path}: columns not used: {listed([clean_name(n) for n in header.ignored], 8)}"
            )
        try:
            self._numeric = [(header.positions[field], Cells(field, header)) for field in header.numeric]
        except ValueError as error:
            raise self._file.error(str(error)) from error
        self._header, self._width = header, width
        self._time_at = header.positions.get("time")
        self._label_at = [at for field, at in header.positions.items() if field in (*_IDENTITY, *_OWNER)]
        self._labels: dict[tuple[str, ...], tuple[int, int]] = {}
        self._unnumbered = not header.positions.keys() & {"index", "uuid", "pci"}

    def _read_line(self, number: int, line: str, previous: str) -> None:
        try:
            cells = split(line, self._header.delimiter)
            if len(cells) != self._width and (
                len(cells) < self._header.width or "".join(cells[self._width :]).strip()
            ):
                raise ValueError(f"{len(cells)} cells where {self._width} were expected")
            values = [column[cells[at]] for at, column in self._numeric]
            if line[-1] != "\n" and self._is_cut_short(cells, previous):
                raise ValueError("the last line is cut short")
            time_ms = None if self._time_at is None else self._parse_time(cells[self._time_at])
            key = tuple([cells[at].rstrip() for at in self._label_at])
            gpu, holder = self._labels.get(key) or self._labels.setdefault(key, self._label(cells))
        except ValueError as problem:
            self._read_odd_line(number, line, str(problem))
            return
        if time_ms is None:
            time_ms = round(self._rows_by_gpu[gpu] * (self._options.interval_s or 0) * 1000)
            self._rows_by_gpu[gpu] += 1
        self._keys.append((time_ms, gpu, holder))
        self._values.append(values)
        if len(self._keys) >= _BLOCK_ROWS:
            self._flush()

    def _is_cut_short(self, cells: list[str], previous: str) -> bool:
        """A cut in the last cell leaves a smaller number, and shows only in its missing unit."""
        if self._width - 1 not in dict(self._numeric):
            return False
        cell, above = cells[-1].strip(), previous.rpartition(self._header.delimiter)[2].strip()
        return bool(_WITH_UNIT.fullmatch(above)) and not cell.strip("0123456789.")

    def _read_odd_line(self, number: int, line: str, problem: str) -> None:
        if header := read_header(line):
            if header != self._header:
                self._flush()
                self._use(header, header.width)
        elif line.strip(DELIMITERS + ' "\n') and not line.startswith("#"):
            self._file.skip(number, problem)

    def _label(self, cells: list[str]) -> tuple[int, int]:
        positions = self._header.positions
        named = {
            field: cells[at].strip() for field, at in positions.items() if field in (*_IDENTITY, *_OWNER)
        }
        label = {field: clean_name(cell) for field, cell in named.items() if not is_missing(cell)}
        index = label.get("index", "0" if self._unnumbered else None)
        if index is not None and not re.fullmatch(r"[0-9]{1,4}([.,]0*)?", index):
            raise ValueError(f"{index[:40]!r} is not a GPU index")
        number = None if index is None else int(re.split("[.,]", index)[0])
        uuid, pci = label.get("uuid"), pci_address(label.get("pci", ""))
        if number is None and not uuid and not pci:
            raise ValueError("the row names no GPU")
        info = GpuInfo(
            uuid or pci or str(number), number, uuid, label.get("model") or self._options.gpu_model, pci
        )
        gpu = self._store.gpu_number(label.get("host", self._host), info)
        if self._unnumbered and self._time_at is not None:
            self._store.unnumbered.add(gpu)
        return gpu, self._holder(label)

    def _holder(self, label: dict[str, str]) -> int:
        if "workload" not in self._header.positions:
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
        return self._store.holder_number(binding)

    def _flush(self) -> None:
        if not self._keys:
            return
        time_ms, gpu, holder = np.array(self._keys, np.int64).T
        values = _as_metrics(dict(zip(self._header.numeric, np.array(self._values).T, strict=True)))
        self._keys, self._values = [], []
        self._store.add(Rows(time_ms.copy(), gpu.astype(np.int32), holder.astype(np.int32), values))


def _as_metrics(columns: dict[str, NDArray[np.float64]]) -> NDArray[np.float64]:
    """Lay the columns out as `METRICS`, working out those that the file gives only in parts."""
    if "memory_free_mib" in columns:
        free_mib = columns["memory_free_mib"]
        if "memory_used_mib" in columns:
            columns.setdefault("memory_total_mib", columns["memory_used_mib"] + free_mib)
        elif "memory_total_mib" in columns:
            columns["memory_used_mib"] = columns["memory_total_mib"] - free_mib
    if bits := [columns[field] * bit for field, bit in REASON_FIELDS.items() if field in columns]:
        columns.setdefault(
            "clock_reasons", np.where(np.isnan(bits).all(axis=0), np.nan, np.nansum(bits, axis=0))
        )
    missing = np.full(len(next(iter(columns.values()))), np.nan)
    return np.stack([columns.get(name, missing) for name in METRICS], axis=1)
