"""Reads a set of files to the end, so that any fault in them shows before anything is judged or sent."""

import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from math import isnan
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.cells import DELIMITERS
from collectors.recordings.collected import Collected, is_collected
from collectors.recordings.header import find_header
from collectors.recordings.kernel_log import KernelLog, KernelLogReader
from collectors.recordings.log_events import log_events
from collectors.recordings.log_stamps import StampReader
from collectors.recordings.options import ReadOptions
from collectors.recordings.rows import NOT_RECORDED, RowStore
from collectors.recordings.runs import infer_runs
from collectors.recordings.table import TableReader
from collectors.recordings.table_events import node_events, recording_stops, sampling_interval_ms
from collectors.recordings.text_file import TextFile
from schemas.clock import DAY_MS
from schemas.errors import UserError
from schemas.events import GpuInfo, Record, Timed, Xid, as_recording
from schemas.text import clean_name, counted, digest

MAX_FILES = 500
_UNNAMED_NODE = "local"


class RecordedGpu(NamedTuple):
    node: str
    info: GpuInfo
    last: dict[str, float | None]


class _NodeRows(NamedTuple):
    order: NDArray[np.intp]
    interval_ms: int
    stops: list[tuple[int, int]]


class Recording:
    def __init__(
        self,
        paths: Sequence[Path],
        options: ReadOptions,
        warn: Callable[[str], None] = lambda message: None,
        on_read: Callable[[int], None] = lambda size: None,
    ) -> None:
        if len(paths) > MAX_FILES:
            raise UserError(f"{len(paths):,} files is more than the limit of {MAX_FILES}")
        self._options = options
        self._warn = warn
        self._store = RowStore()
        # A file that is named twice would count its Xids twice.
        self._files = [TextFile(path, on_read) for path in {path.resolve(): path for path in paths}.values()]
        self._collected = collected = Collected()
        for file in filter(is_collected, self._files):
            collected.read(file)
        for (node, _, _), problem in collected.problems.items():
            if problem.kind != "stopped":
                warn(f"{node}: {problem.kind}: {problem.detail}")
        self._table_rows: list[range] = []
        others = self._read_tables()
        self._rows = self._store.finish(warn)
        self.samples = self._store.samples + collected.samples
        self.metrics = set(self._rows.names[:-1]) | collected.metrics
        self._sampled_ms = collected.span_ms
        if self._store.count:
            self._sampled_ms += [int(self._rows.time_ms.min()), int(self._rows.time_ms.max())]
        end_ms = max(self._sampled_ms, default=None)
        logs = [self._read_log(file, end_ms) for file in others]
        self.has_logs = bool(logs) or collected.saw_kernel_log
        self.has_cluster_state = collected.saw_cluster_state

        self._name_nodes(logs)
        self.gpus = [
            RecordedGpu(node, info, collected.last.get((node, id), {}))
            for (node, id), info in collected.infos.items()
        ]
        self._nodes = dict(self._arrange_rows())
        self._log_events = log_events(logs, self._node_of, options.boot_time_ms, end_ms, warn)
        self.xids = [
            *collected.xids,
            *(timed.event for timed in self._log_events if isinstance(timed.event, Xid)),
        ]
        self.skipped_lines = sum(file.skipped_lines for file in self._files)
        for file in self._files:
            if file.skipped_lines:
                warn(f"{file.path}: skipped {counted(file.skipped_lines, 'line')}; {file.first_skip}")

    @property
    def span_ms(self) -> tuple[int, int]:
        times_ms = [event.time_ms for event in (*self._log_events[:1], *self._log_events[-1:])]
        times_ms += self._sampled_ms
        return min(times_ms, default=0), max(times_ms, default=0)

    @property
    def collector_run(self) -> str:
        """The same for the same files and options, so that an interrupted replay can be taken up again."""
        return "recording-" + digest([file.digest for file in self._files], repr(self._options), *self._nodes)

    def records(self) -> Iterator[Record]:
        tables = [node_events(self._store, self._rows, node, *rows) for node, rows in self._nodes.items()]
        merged: Iterator[Timed] = heapq.merge(
            *tables, self._collected.events(), self._log_events, key=lambda event: event.time_ms
        )
        return as_recording(merged, self.collector_run)

    def _read_tables(self) -> list[TextFile]:
        """Returns the files that are not tables."""
        found = [
            (file, find_header(file, self._options.columns)) for file in self._files if not is_collected(file)
        ]
        hostless = [file for file, header in found if header and not header.names_host]
        separate = len(hostless) > 1 and not self._options.node
        if separate:
            self._warn(
                "each table with no hostname column is taken as its own node; pass --node if they are one"
            )
        for file, header in found:
            if header:
                host = self._options.node or (self._file_name(file) if separate else "")
                first = self._store.count
                TableReader(file, self._store, self._options, self._warn).read(header, host)
                self._table_rows.append(range(first, self._store.count))
        return [file for file, header in found if not header]

    def _file_name(self, file: TextFile) -> str:
        shared = sum(other.path.stem == file.path.stem for other in self._files) > 1
        return clean_name(str(file.path) if shared else file.path.stem)

    def _read_log(self, file: TextFile, samples_end_ms: int | None) -> KernelLog:
        # Beside samples, a line with no year belongs to the year that is nearest to them.
        dated_samples = samples_end_ms is not None and samples_end_ms > 3650 * DAY_MS
        not_after_ms = (samples_end_ms or 0) + 180 * DAY_MS if dated_samples else file.modified_ms
        log = KernelLogReader(file, StampReader(self._options.timezone, not_after_ms)).read()
        if not log.recognised:
            raise file.error(_why_unknown(file, self._options))
        return log

    def _name_nodes(self, logs: list[KernelLog]) -> None:
        """Files that name no host belong to the one host that the others name, if there is just one."""
        table_hosts = {gpu.host for gpu in self._store.gpus} | self._collected.nodes
        self._by_short_name = {
            host.partition(".")[0]: host for host in sorted(table_hosts) if not host[:1].isdigit()
        }
        self._table_hosts = table_hosts
        log_hosts = {self._table_name(host) for log in logs for host in log.hosts}
        named = log_hosts if "" in table_hosts or not table_hosts else table_hosts
        self._only_node = self._options.node or (min(named) if len(named) == 1 else None)
        self._logs_are_nodes = len(table_hosts) > 1 or (not table_hosts and len(logs) > 1)

    def _table_name(self, host: str) -> str:
        return host if host in self._table_hosts else self._by_short_name.get(host.partition(".")[0], host)

    def _node_of(self, log: KernelLog, host: str) -> str:
        if host := host or (min(log.hosts) if len(log.hosts) == 1 else ""):
            return self._table_name(host)
        return self._only_node or (self._file_name(log.file) if self._logs_are_nodes else _UNNAMED_NODE)

    def _without_copies(self, own: NDArray[np.intp]) -> NDArray[np.intp]:
        """Exports that overlap hold some of a GPU's rows twice."""
        rows = self._rows
        later = np.flatnonzero(np.diff(rows.time_ms[own]) == 0) + 1
        same = np.isclose(rows.values[own[later]], rows.values[own[later - 1]], equal_nan=True).all(axis=1)
        return np.delete(own, later[same])

    def _arrange_rows(self) -> Iterator[tuple[str, _NodeRows]]:
        rows, store = self._rows, self._store
        names = [gpu.host or self._only_node or _UNNAMED_NODE for gpu in store.gpus]
        nodes, node_of_gpu = np.unique(names, return_inverse=True)
        order = np.lexsort((rows.time_ms, node_of_gpu[rows.gpu]))
        stops = np.cumsum(np.bincount(node_of_gpu[rows.gpu], minlength=len(nodes)))
        # Where there is one table and nothing else, nothing can follow its end.
        spans = self._table_rows if len(self._files) > 1 else []
        files = [(span, int(rows.time_ms[span.start : span.stop].max())) for span in spans if span]
        for node, own in zip(nodes.tolist(), np.split(order, stops[:-1]), strict=False):
            gpus = rows.gpu[own]
            numbers = sorted(np.unique(gpus).tolist(), key=lambda gpu: store.gpus[gpu].info.index or 0)
            by_gpu = {gpu: self._without_copies(own[gpus == gpu]) for gpu in numbers}
            if copies := len(own) - sum(map(len, by_gpu.values())):
                self._warn(f"{node}: {counted(copies, 'repeated row')} counted once")
                own = own[np.isin(own, np.concatenate(list(by_gpu.values())))]
            unowned = {
                gpu: left for gpu, its in by_gpu.items() if len(left := its[rows.holder[its] == NOT_RECORDED])
            }
            infer_runs(store, rows, node, unowned)
            for gpu, its in by_gpu.items():
                last = zip(rows.names[:-1], rows.values[its[-1]].tolist(), strict=False)
                self.gpus.append(
                    RecordedGpu(node, store.gpus[gpu].info, {n: None if isnan(v) else v for n, v in last})
                )
            interval_ms = sampling_interval_ms(rows, by_gpu)
            yield node, _NodeRows(own, interval_ms, recording_stops(rows, by_gpu, files, interval_ms))


def _why_unknown(file: TextFile, options: ReadOptions) -> str:
    lines = [line for _, line in file.head]
    if (
        sum(bool(re.search(r"\d\d:\d\d:\d\d\S* .*[A-Za-z]{4} [a-z]{2}", line)) for line in lines)
        > len(lines) / 2
    ):
        return "this log has no line from the kernel, so it can't show Xids"
    tabular = any(
        sum(mark in line and bool(re.search(r"\d", line)) for line in lines) >= len(lines) / 2
        for mark in DELIMITERS
    )
    if options.columns and tabular:
        return f"its rows have fewer cells than the {len(options.columns)} that --columns names"
    if tabular and not re.search(r"^\s*[\[<]|{", lines[0]):
        return "no header names a GPU metric; pass the names, as in --columns timestamp,utilization.gpu"
    return "this is neither a table of GPU readings, a kernel log nor a collector's output"
