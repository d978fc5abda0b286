"""Reads a set of files to the end, so that any fault in them shows before anything is evaluated or sent."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from math import isnan
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from collectors.recordings.exporter.scrapes import Scrapes
from collectors.recordings.formats import KERNEL_LOG, Source, Stores
from collectors.recordings.hosts import Hosts
from collectors.recordings.identity import HostIndex
from collectors.recordings.inputs import Input, open_inputs
from collectors.recordings.kernel_logs.events import log_events, with_gauge_xids
from collectors.recordings.kernel_logs.reader import KernelLog, KernelLogReader
from collectors.recordings.kernel_logs.timestamps import StampReader
from collectors.recordings.nvidia_smi.recognition import SmiText
from collectors.recordings.options import ReadOptions
from collectors.recordings.sample_columns import Blocking
from collectors.recordings.tables.events import node_events
from collectors.recordings.tables.gpu_rows import METRICS
from collectors.recordings.tables.node_rows import arrange_rows, nodes_of_gpus
from collectors.recordings.text_file import FileError, NoMetricError
from collectors.recordings.unknown import why_unknown
from schemas.clock import DAY_MS
from schemas.errors import UserError
from schemas.events import SPARSE_INTERVAL_MS, GpuInfo, Record, Timed, Xid, as_recording
from schemas.text import counted, digest, duration, listed

_WARNINGS_OF_A_KIND = 20

# Adds series from elsewhere than a file, and may warn.
History = Callable[[Scrapes, Callable[[str], None]], None]


class RecordedGpu(NamedTuple):
    node: str
    info: GpuInfo
    last: dict[str, float | None]


class Recording:
    def __init__(
        self,
        paths: Sequence[Path],
        options: ReadOptions,
        warn: Callable[[str], None] = lambda message: None,
        on_read: Callable[[int], None] = lambda size: None,
        history: History | None = None,
    ) -> None:
        """`paths` may be folders, or `-` for standard input."""
        self._options = options
        stores = Stores(options)
        self._store, self._collected = store, collected = stores.rows, stores.events
        self._table_rows: dict[Path, range] = {}
        self._notes: dict[str, dict[str, None]] = {}
        self._passed_over: list[str] = []
        inputs = list(open_inputs(paths, options, on_read, self._passed_over.append))
        self._files = [each.file for each in inputs]
        if history or any(
            each.format is not KERNEL_LOG and not isinstance(each.layout, SmiText) for each in inputs
        ):
            inputs = list(self._without_snapshots(inputs))
        readings = [each for each in inputs if each.format is not KERNEL_LOG]
        if history and readings:
            raise readings[0].file.error("only kernel logs can go with --prometheus, and this has readings")
        hosts = Hosts(readings, options.node, warn)
        self._index = index = HostIndex(options.node)
        saved, scrapes = stores.series, Scrapes(collected.add, index, options.gpu_model)
        self._read(inputs, hosts, stores)
        if history:
            history(scrapes, warn)
        self._rows = rows = store.finish(self._table_rows, warn)
        table_ms = [end_ms for own in rows.by_gpu.values() for end_ms in (own.first_ms, own.last_ms)]
        self._sampled_ms = [*table_ms, *collected.span_ms, *saved.span_ms]
        logs = list(self._read_logs(inputs, stores.possible_logs))
        if not (self._sampled_ms or logs):
            raise UserError(f"no file can be read; {next(iter(self._passed_over), 'there is none')}")
        self._name_after_own_logs(logs, hosts)
        hosts.settle({gpu.host for gpu in store.gpus} | collected.nodes | saved.nodes, logs)
        saved.play(scrapes, hosts.only_node)
        scrapes.close()
        collected.timeline.flush()

        self.samples = store.samples + collected.samples
        self.metrics = set(rows.metrics) | collected.metrics
        self.has_logs = (
            any(log.is_the_kernels for _, log in logs) or collected.saw_kernel_log or scrapes.has_xid_gauge
        )
        self.has_service_logs = any(log.is_fabric_managers for _, log in logs)
        self.has_cluster_state = collected.saw_cluster_state
        self.skipped_lines = sum(file.skipped_lines for file in self._files)
        # Where there is one table and nothing else, nothing can follow its end.
        may_end_early = len(inputs) > 1 or bool(logs)
        names = nodes_of_gpus(store, rows, hosts.only_node, index)
        self._nodes = dict(arrange_rows(store, rows, names, may_end_early, warn))
        self.gpus = [*self._gpus()]
        end_ms = max(self._sampled_ms, default=None)

        node_of_log = cache(index.node_of_log)

        def node_of(log: KernelLog, host: str) -> str:
            return node_of_log(hosts.of_log(log, host), log.file.path)

        logged = log_events([log for _, log in logs], node_of, options.boot_time_ms, end_ms, warn)
        self._log_events = with_gauge_xids(logged, scrapes.xids)
        self.xids = [
            *collected.xids,
            *(timed.event for timed in self._log_events if isinstance(timed.event, Xid)),
        ]
        for warning in self._warnings():
            warn(warning)

    def _gpus(self) -> Iterator[RecordedGpu]:
        for (node, gpu), info in self._collected.infos.items():
            yield RecordedGpu(node, info, self._collected.last(node, gpu))
        for node, own in self._nodes.items():
            for number, span in own.spans.items():
                last = zip(self._rows.metrics, self._rows.array[span[-1]][METRICS].tolist(), strict=True)
                info = self._store.gpus[number].info
                yield RecordedGpu(node, info, {name: None if isnan(value) else value for name, value in last})

    @property
    def span_ms(self) -> tuple[int, int]:
        times_ms = [event.time_ms for event in (*self._log_events[:1], *self._log_events[-1:])]
        times_ms += self._sampled_ms
        return min(times_ms, default=0), max(times_ms, default=0)

    @property
    def collector_run(self) -> str:
        """The same for the same files and options, so that an interrupted replay can be taken up again."""
        return "recording-" + digest([file.digest for file in self._files], repr(self._options), *self._nodes)

    def records(self, window_s: int | None = None, lateness_s: int = 0) -> Iterator[Record]:
        """With `window_s`, a node's readings of one window come as a block where they can."""
        log_lines_ms = np.sort(np.array([each.time_ms for each in self._log_events], np.int64))
        blocking = Blocking(window_s * 1000, lateness_s * 1000, log_lines_ms) if window_s else None
        sources: list[Iterable[Timed]] = [
            node_events(self._store, self._rows, node, own, blocking) for node, own in self._nodes.items()
        ]
        if self._collected.span_ms:
            sources.append(self._collected.timeline.events(blocking))
        if self._log_events:
            sources.append(self._log_events)
        merged = sources[0] if len(sources) == 1 else heapq.merge(*sources, key=itemgetter(0))
        return as_recording(merged, self.collector_run)

    def _without_snapshots(self, inputs: list[Input]) -> Iterator[Input]:
        """Leaves out one-off nvidia-smi reports, which would make a node of their own and take the Xids."""
        for each in inputs:
            if isinstance(text := each.layout, SmiText) and not text.is_loop:
                advice = "name it alone to judge nvidia-smi's output in it"
                if text.in_kernel_log:
                    each.format, each.layout = KERNEL_LOG, True
                    self._note(each.file.name, f"read only as a kernel log; {advice}")
                elif each.in_folder:
                    self._passed_over.append(f"{each.file.name}: there are fuller recordings; {advice}")
                    continue
            yield each

    def _read(self, inputs: list[Input], hosts: Hosts, stores: Stores) -> None:
        for each in inputs:
            file, first = each.file, self._store.count
            source = Source(file, self._options, hosts.of_readings(file.path), partial(self._note, file.name))
            try:
                with file.named_in_errors():
                    each.format.read(source, each.layout, stores)
            except NoMetricError as error:
                self._pass_over(each, error)
            file.release()
            if self._store.count > first:
                self._table_rows[file.path] = range(first, self._store.count)

    def _pass_over(self, each: Input, cause: FileError) -> None:
        """A file in a folder is skipped with a warning. A file that was named is refused."""
        if not each.in_folder:
            raise cause
        self._passed_over.append(str(cause))

    def _note(self, file_name: str, sentence: str) -> None:
        self._notes.setdefault(sentence, {})[file_name] = None

    def _read_logs(
        self, inputs: list[Input], possible_logs: dict[Path, set[int]]
    ) -> Iterator[tuple[Input, KernelLog]]:
        # Beside samples, a line with no year belongs to the year that is nearest to them.
        end_ms = max(self._sampled_ms, default=0)
        for each in inputs:
            if each.file.path not in possible_logs:
                continue
            not_after_ms = end_ms + 180 * DAY_MS if end_ms > 3650 * DAY_MS else each.file.modified_ms
            reader = KernelLogReader(each.file, StampReader(self._options.timezone, not_after_ms))
            log = reader.read(possible_logs[each.file.path])
            if log.recognised:
                yield each, log
            elif each.file.path not in self._table_rows:
                self._pass_over(each, each.file.error(why_unknown(each.file, self._options)))
            each.file.release()

    def _name_after_own_logs(self, logs: list[tuple[Input, KernelLog]], hosts: Hosts) -> None:
        """A bug report's kernel lines say which host its `nvidia-smi -q` is of."""
        for each, log in logs:
            named = hosts.of_readings(each.file.path)
            if named and len(log.hosts) == 1 and not self._options.node:
                self._store.rename_host(named, min(log.hosts))

    def _warnings(self) -> Iterator[str]:
        for sentence, names in self._notes.items():
            yield f"{listed(list(names), 1)}: {sentence}"
        problems = self._collected.problems.items()
        for some in (
            [
                f"{node}: {each.kind}: {each.detail}"
                for (node, _, _), each in problems
                if each.kind != "stopped"
            ],
            list(self._index.notes()),
            [f"passed over {cause}" for cause in self._passed_over],
            [
                f"{file.name}: skipped {counted(file.skipped_lines, 'line')}; {file.first_skip}"
                for file in self._files
                if file.skipped_lines
            ],
        ):
            yield from some[:_WARNINGS_OF_A_KIND]
            if some[_WARNINGS_OF_A_KIND:]:
                yield f"and {len(some) - _WARNINGS_OF_A_KIND:,} more like that"
        if self.samples and self.samples <= len(self.gpus):
            yield "each GPU has one sample, and most trouble shows only over minutes; record for longer"
        tables_ms = (own.interval_ms for own in self._nodes.values())
        if (apart_ms := max([self._collected.longest_interval_ms, *tables_ms])) > SPARSE_INTERVAL_MS:
            yield (
                f"samples are up to {duration(apart_ms / 1000)} apart, so a job's trouble must last longer "
                "to be told from chance; record or export every 30 s to miss less"
            )
