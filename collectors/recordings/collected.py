"""Reads what `warpvane collect --output` wrote."""

import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np

from collectors.publishing.json_lines import LINE_START
from collectors.recordings.text_file import TextFile
from schemas.clock import MAX_TIME_MS
from schemas.cluster import Problem
from schemas.events import GpuInfo, Inventory, Message, RecordingEnded, Samples, Status, Timed, Xid


class _Line(msgspec.Struct):
    time_ms: int
    message: Message


_decode_line = msgspec.json.Decoder(_Line).decode


def is_collected(file: TextFile) -> bool:
    return any(
        line.lstrip("{ ").startswith(LINE_START[1:-1]) and '"collector_run"' in line for _, line in file.head
    )


class Collected:
    """Lines wait in a temporary file, since several nodes' files may have been joined end to end."""

    def __init__(self) -> None:
        self.samples = 0
        self.metrics: set[str] = set()
        self.infos: dict[tuple[str, str], GpuInfo] = {}
        self.last: dict[tuple[str, str], dict[str, float | None]] = {}
        self.xids: list[Xid] = []
        self.problems: dict[tuple[str, str, str], Problem] = {}
        self.nodes: set[str] = set()
        self._times_ms, self._offsets = array("q"), array("q")
        self._last_seqs: Counter[tuple[str, str]] = Counter()
        self._spill = tempfile.TemporaryFile()  # noqa: SIM115 - open until the events have been read back

    @property
    def span_ms(self) -> list[int]:
        return [min(self._times_ms), max(self._times_ms)] if self._times_ms else []

    def read(self, file: TextFile) -> None:
        count_before = len(self._times_ms)
        for number, text in file.lines():
            try:
                line = _decode_line(text)
                if not 0 <= line.time_ms <= MAX_TIME_MS:
                    raise ValueError("its time is out of range")
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                file.skip(number, str(error))
                continue
            if self._is_new(line.message):
                self._note(line.message)
                self._times_ms.append(line.time_ms)
                self._offsets.append(self._spill.tell())
                self._spill.write(text.strip().encode() + b"\n")
        if file.skipped_lines and len(self._times_ms) == count_before:
            raise file.error(f"no line is a collector's message; {file.first_skip}")

    def _is_new(self, message: Message) -> bool:
        """A collector that was killed between writing and noting so writes those lines again."""
        key = message.collector_run, getattr(message.event, "node", "")
        if message.seq < self._last_seqs[key] or isinstance(message.event, RecordingEnded):
            return False
        self._last_seqs[key] = message.seq + 1
        return True

    def _note(self, message: Message) -> None:
        match event := message.event:
            case Inventory():
                self.infos |= {(event.node, info.id): info for info in event.gpus}
            case Samples():
                self.samples += len(event.gpus)
                self.metrics.update(event.metrics)
                self.nodes.add(event.node)
                for row, gpu in enumerate(event.gpus):
                    values = event.values[row * len(event.metrics) : (row + 1) * len(event.metrics)]
                    self.last[event.node, gpu] = dict(zip(event.metrics, values, strict=True))
                    self.infos.setdefault((event.node, gpu), GpuInfo(gpu))
            case Xid():
                self.xids.append(event)
            case Status():
                self.problems |= {(event.node, each.kind, each.gpu): each for each in event.problems}

    @property
    def saw_kernel_log(self) -> bool:
        blind = {node for node, kind, _ in self.problems if kind == "kernel_log_unreadable"}
        return bool(self.xids or self.nodes - blind)

    def events(self) -> Iterator[Timed]:
        with self._spill:
            for position in np.argsort(self._times_ms, kind="stable").tolist():
                self._spill.seek(self._offsets[position])
                line = _decode_line(self._spill.readline())
                yield Timed(line.time_ms, line.message.event, line.message.age_ms)
