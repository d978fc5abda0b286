"""Reads nvidia-smi's screens and `-q` reports out of a file, one or many, and passes over the rest."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from math import nan
from typing import NamedTuple
from xml.etree.ElementTree import Element

from msgspec.structs import replace

from collectors.recordings.nvidia_smi import screen
from collectors.recordings.nvidia_smi.query import GPU_LINE, TITLE, QueryGpu
from collectors.recordings.nvidia_smi.recognition import MAX_LINE_CHARS, split_label
from collectors.recordings.nvidia_smi.report_clock import ReportClock
from collectors.recordings.nvidia_smi.xml_report import GpuElements
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.row_writer import RowWriter
from collectors.recordings.tables.rows import NOT_RECORDED, RowStore
from collectors.recordings.tables.timestamps import CTIME
from collectors.recordings.tables.unreadable_gpus import (
    MISMATCH,
    NO_DEVICES,
    NO_HANDLE,
    driver_fault,
    gpu_without_handle,
)
from collectors.recordings.text_file import TextFile
from collectors.recordings.unknown import SMI_FAILURE
from schemas.clock import to_datetime
from schemas.errors import UserError
from schemas.events import GpuInfo
from schemas.text import clean_name, counted, listed

MAX_HOSTS = 10_000

_DRIVER = re.compile(r"(?:Driver|KMD) Version *: (\d[\d.]*)")
_FIRST_OF_A_HOST = re.compile(
    "|".join([CTIME.pattern, screen.BANNER.pattern, TITLE, r"device handle|\w{8}:\w\w:\w\w\.\w\s"])
)
# A script that asks for each `-d` section in turn takes about this long over them.
_SAME_SAMPLE_MS = 5000


class _Queried(NamedTuple):
    element: Element
    time_ms: int
    line: int


class _ScreenRow(NamedTuple):
    gpu: int
    gpu_index: int | None
    values: list[float]
    fault: int | None


class _Failure(NamedTuple):
    """An error in place of a whole report. One with no date that comes before any report has no time."""

    fault: int
    time_ms: int | None
    line: int


class SmiTextRead(NamedTuple):
    has_other_lines: bool
    # The numbers of nvidia-smi's error lines that became rows, and must not be read as a log's too.
    error_lines: set[int]


def read_smi_text(
    file: TextFile, store: RowStore, options: ReadOptions, host: str, say: Callable[[str], None]
) -> SmiTextRead:
    """`host` is for lines that name none."""
    hosts = {"": _Host(host, file, store, options, say)}
    has_other_lines, failures = False, Counter[str]()
    for number, line in file.lines():
        label, text = split_label(line) if ": " in line else ("", line)
        if label not in hosts:
            if len(hosts) > MAX_HOSTS:
                raise UserError(f"its lines name more than the limit of {MAX_HOSTS:,} hosts")
            if _FIRST_OF_A_HOST.search(text, 0, MAX_LINE_CHARS):
                hosts[label] = _Host(label, file, store, options, say)
            else:
                label, text = "", line
        if len(text) > MAX_LINE_CHARS or not hosts[label].take(number, text):
            has_other_lines = True
            if failure := SMI_FAILURE.search(line):
                failures[failure[0]] += 1
                hosts[label].take_failure(number, text)
    if sum(each.close() for each in hosts.values()):
        for words, count in failures.items():
            say(f"nvidia-smi failed {counted(count, 'time')}: {clean_name(words)}")
    return SmiTextRead(has_other_lines, {line for each in hosts.values() for line in each.error_lines})


class _Host:
    """One host's lines, which another's may interrupt."""

    def __init__(
        self, name: str, file: TextFile, store: RowStore, options: ReadOptions, say: Callable[[str], None]
    ) -> None:
        self.error_lines: list[int] = []
        self._name = name
        self._file = file
        self._store = store
        self._options = options
        self._say = say
        self._clock = ReportClock(file, options, say)
        self._readings = screen.screen_readings()
        self._writer = RowWriter(store, None)
        self._writer.start(len(self._readings.by_position), self._readings.settle)
        self._driver = ""
        # The report under way: its time, and its GPUs so far.
        self._time_ms = -1
        self._listed: set[str] = set()
        # A screen's rows wait for its table of processes.
        self._rows: list[_ScreenRow] = []
        self._processes: dict[int | None, list[screen.Process]] = defaultdict(list)
        self._report_times_ms: list[int] = []
        self._failures: list[_Failure] = []
        # The GPU under way, and the line that it began on.
        self._heading: screen.Heading | None = None
        self._second_line = ""
        self._query: QueryGpu | None = None
        self._line = 0
        self._numbers: dict[tuple[GpuInfo, str], int] = {}
        self._queried: dict[str, _Queried] = {}
        # Newer drivers name a lost GPU above a report, and older ones in place of it.
        self._lost: dict[str, GpuInfo] = {}
        self._lost_ms: int | None = None
        self._failed_cells: dict[int | None, dict[str, None]] = {}

    @cached_property
    def _elements(self) -> GpuElements:
        return GpuElements(self._file, self._store, self._options, self._name)

    def take(self, number: int, line: str) -> bool:
        """False for a line that is not nvidia-smi's."""
        # By its end, since a log's prefix may have bars too. A notebook adds a few characters.
        if "|" in (end := line.rstrip()[-6:]) or "-+" in end:
            self._take_screen_line(number, line)
        elif "device handle" in line and (lost := gpu_without_handle(line)):
            self._take_lost(number, lost)
        elif "GPU " in line and (gpu := GPU_LINE.search(line)):
            self._begin_gpu(number, gpu["bus"], "query")
            self._query = QueryGpu(gpu["bus"], gpu.start())
        elif "SMI" in line and (TITLE in line or screen.BANNER.search(line)):
            self._take_banner(line)
        elif not (self._query and self._take_query_line(self._query, line)):
            if driver := _DRIVER.search(line):
                self._driver = driver[1]
            return bool(self._clock.notice(line) or driver or "CUDA " in line or "Attached GPUs" in line)
        return True

    def take_failure(self, number: int, line: str) -> None:
        # nvidia-smi also finds no devices when the only GPU is the one that it has just called lost.
        if (fault := driver_fault(line)) is None or (fault == NO_DEVICES and self._lost):
            return
        self._end_gpu()
        self._listed.clear()
        time_ms = self._clock.take_written_ms()
        if self._report_times_ms:
            time_ms = self._clock.next_ms(time_ms, "lost")
        self._failures.append(_Failure(fault, time_ms, number))

    def _take_banner(self, line: str) -> None:
        self._end_gpu()
        self._listed.clear()
        self._clock.notice(line)
        self._driver = driver[1] if (driver := _DRIVER.search(line)) else self._driver

    def _take_screen_line(self, number: int, line: str) -> None:
        heading = screen.read_heading(line[line.find("|") :]) if ":" in line else None
        if heading:
            self._begin_gpu(number, heading.info.id, "screen")
            self._heading = heading
        elif self._heading and not self._second_line:
            self._second_line = line
        elif self._heading:
            self._end_gpu(line)
        elif "SMI" in line and screen.BANNER.search(line):
            self._take_banner(line)
        elif self._rows and (process := screen.read_process(line)):
            self._processes[process.gpu_index].append(process)
        elif ("%" in line or "ERR!" in line) and screen.SECOND_LINE.search(line):
            self._file.skip(number, "a GPU's row has no first line with its index and bus id")

    def _take_query_line(self, query: QueryGpu, line: str) -> bool:
        taken = query.take(line)
        if query.has_ended:
            self._end_gpu()
        return taken

    def _take_lost(self, number: int, info: GpuInfo) -> None:
        if not info.id:
            self._file.skip(number, "nvidia-smi has lost a GPU that it doesn't name")
            return
        if info.id in self._lost:
            self._add_lost_alone()
        if not self._lost:
            self._lost_ms = self._clock.take_written_ms()
        self._lost[info.id] = info

    def _begin_gpu(self, number: int, place: str, form: str) -> None:
        self._end_gpu()
        self._line = number
        # An excerpt has no banners, so a GPU that comes again begins the next report.
        if not self._listed or place in self._listed:
            self._listed.clear()
            self._add_screen()
            written_ms, before_ms = self._clock.take_written_ms() or self._lost_ms, self._time_ms
            self._time_ms = self._clock.next_ms(written_ms, form)
            self._report_times_ms.append(self._time_ms)
            if self._time_ms == before_ms and form == "screen":
                self._say(
                    "screens that have the same time are taken as one host's; "
                    "to tell hosts apart, record with `srun -l` or pdsh, or to a file each"
                )
        self._listed.add(place)
        if self._lost:
            if form == "query":
                self._elements.lost_indexes.update(lost.index for lost in self._lost.values())
            self._add_lost(self._time_ms)

    def _end_gpu(self, next_line: str = "") -> None:
        if self._heading:
            try:
                self._add_row(self._heading, screen.read_row(self._heading, self._second_line, next_line))
            except ValueError as problem:
                self._file.skip(self._line, str(problem))
            self._heading, self._second_line = None, ""
        elif self._query:
            self._add_query(self._query.element)
            self._query = None

    def _add_row(self, heading: screen.Heading, row: screen.Row) -> None:
        values = [own[row.cells[at]] for at, own in self._readings.by_position]
        if (gpu := self._numbers.get(key := (heading.info, heading.name))) is None:
            model = screen.model_of(heading.name, row.memory_total, self._options.gpu_model)
            info = replace(heading.info, model=model, driver=clean_name(self._driver) or None)
            gpu = self._numbers[key] = self._store.gpu_number(self._name, info)
        self._rows.append(_ScreenRow(gpu, heading.info.index, values, row.fault))
        if row.failed:
            self._failed_cells.setdefault(heading.info.index, {}).update(dict.fromkeys(row.failed))

    def _add_screen(self) -> None:
        for gpu, index, values, fault in self._rows:
            readings = screen.without_desktop(values, self._processes[index])
            self._writer.add(self._time_ms, gpu, NOT_RECORDED, readings, fault)
        self._rows.clear()
        self._processes.clear()

    def _add_query(self, element: Element) -> None:
        """It waits for the GPU's next report, which may have only other sections of the same sample."""
        if held := self._queried.get(place := element.attrib["id"]):
            is_new = {each.tag for each in held.element}.isdisjoint(each.tag for each in element)
            if is_new and 0 <= self._time_ms - held.time_ms <= _SAME_SAMPLE_MS:
                held.element.extend(element)
                return
            self._add_queried()
        self._queried[place] = _Queried(element, self._time_ms, self._line)

    def _add_queried(self) -> None:
        for element, time_ms, line in self._queried.values():
            said = {"timestamp": to_datetime(time_ms).isoformat(), "driver_version": self._driver}
            self._elements.add(element, said, line)
        self._queried.clear()

    def _add_lost_alone(self) -> None:
        self._add_lost(self._clock.next_ms(self._lost_ms, "lost"))

    def _add_lost(self, time_ms: int) -> None:
        blank = [nan] * len(self._readings.by_position)
        for info in self._lost.values():
            self._writer.add(
                time_ms, self._store.gpu_number(self._name, info), NOT_RECORDED, blank, NO_HANDLE
            )
        self._lost, self._lost_ms = {}, None

    def _add_failures(self, gpus: set[int]) -> None:
        for fault, time_ms, line in self._failures if self._report_times_ms else ():
            # Beside a single pasted report, nothing says that a mismatch came first and is over.
            if fault != MISMATCH or len(self._report_times_ms) > 1:
                at_ms = max(self._report_times_ms[0] - 1000, 0) if time_ms is None else time_ms
                for gpu in sorted(gpus):
                    self._writer.add_fault(at_ms, gpu, fault)
                self.error_lines.append(line)

    def close(self) -> int:
        """Returns how many rows there were."""
        self._end_gpu()
        self._add_screen()
        writers = [self._writer]
        if self._queried:
            self._add_queried()
            writers.append(self._elements.writer)
        if self._lost:
            self._add_lost_alone()
        self._add_failures({gpu for writer in writers for gpu in writer.gpus})
        for writer in writers:
            writer.close()
        for index, titles in self._failed_cells.items():
            where = f" of {self._name}" if self._name else ""
            self._say(f"nvidia-smi shows ERR! for GPU {index}{where}, under {listed(list(titles), 9)}")
        return sum(writer.rows for writer in writers)
