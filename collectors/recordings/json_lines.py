"""Reads what `warpvane collect --output` wrote, and keeps such events until they can be played in order."""

import re
from collections import Counter

import msgspec

from collectors.recordings.sample_columns import SampleColumns
from collectors.recordings.text_file import TextFile
from collectors.recordings.timeline import Timeline
from schemas.clock import MAX_TIME_MS
from schemas.cluster import ClusterState, Problem
from schemas.events import (
    Event,
    GpuInfo,
    Inventory,
    Message,
    Record,
    RecordingEnded,
    Samples,
    Status,
    Timed,
    Xid,
    as_version_1,
)

_BLOCK_BITS = 1024
_RUN_KEY = re.compile(r'\s*(?:[\[{].*)?"collector_run"\s*:')
_REMARKS = ("#", "//", "```")


class _Line(msgspec.Struct):
    time_ms: int
    message: Message


# Tools that a file has passed through may have turned 5 into 5.0 or "5".
_decode_line = msgspec.json.Decoder(_Line, strict=False).decode


def is_collected(file: TextFile) -> bool:
    return any(_RUN_KEY.match(line) for _, line in file.head)


class Collected:
    """Lines wait in a temporary file, since several nodes' files may have been joined end to end."""

    def __init__(self) -> None:
        self.samples = 0
        self.longest_interval_ms = 0
        self.metrics: set[str] = set()
        self.infos: dict[tuple[str, str], GpuInfo] = {}
        self._last: dict[tuple[str, str], Samples] = {}
        self._xids: list[tuple[int, Xid]] = []
        self._nodes_without_log: set[str] = set()
        self.problems: dict[tuple[str, str, str], Problem] = {}
        self.nodes: set[str] = set()
        self._collector_nodes: set[str] = set()
        self.saw_cluster_state = False
        self.span_ms: list[int] = []
        # A bit for each sequence number, in blocks.
        self._seen: Counter[tuple[str, str, int]] = Counter()
        self._noted_ms: dict[tuple[str, str, type], int] = {}
        self.timeline = Timeline()

    @property
    def xids(self) -> list[Xid]:
        """A collector that has lost its spool reads the kernel's old lines again."""
        kept, last_seqs = [], dict[tuple[str, str | None], int]()
        for _, xid in sorted(self._xids, key=lambda timed: timed[0]):
            if xid.boot_id and xid.log_seq is not None:
                if xid.log_seq <= last_seqs.get((xid.node, xid.boot_id), -1):
                    continue
                last_seqs[xid.node, xid.boot_id] = xid.log_seq
            kept.append(xid)
        return kept

    def read(self, file: TextFile) -> None:
        if re.match(r"\s*(\[\s*({|$)|{\s*$)", file.head[0][1]):
            raise file.error("a collector's messages must be one to a line; use `jq -c .[]` or `jq -c .`")
        has_message = False
        for number, raw in file.lines():
            text = raw.strip()
            if text.startswith(_REMARKS):
                continue
            try:
                line = _decode_line(text)
                if not 0 <= line.time_ms <= MAX_TIME_MS:
                    raise ValueError("its time is out of range")
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                file.skip(number, str(error))
                continue
            has_message = True
            for time_ms, message in as_version_1(Record(line.time_ms, line.message)):
                if self._is_new(message):
                    self.add(Timed(time_ms, message.event, message.age_ms), message.seq)
                    if isinstance(message.event, Samples):
                        self._collector_nodes.add(message.event.node)
        if not has_message:
            raise file.error(f"no line is a collector's message; {file.first_skip}")

    def add(self, item: Timed | SampleColumns, seq: int = 0) -> None:
        if isinstance(item, Timed):
            self._note(item.event, item.time_ms)
        else:
            # A single reading of the same GPUs comes before and after.
            self.samples += len(item.times_ms) * len(item.gpus)
        self.timeline.add(item, seq)

    def last(self, node: str, gpu: str) -> dict[str, float | None]:
        if not (event := self._last.get((node, gpu))):
            return {}
        first = event.gpus.index(gpu) * len(event.metrics)
        return dict(zip(event.metrics, event.values[first:], strict=False))

    def _is_new(self, message: Message) -> bool:
        """A collector that was killed writes some lines again, and rotated files may come in any order."""
        block, bit = divmod(message.seq, _BLOCK_BITS)
        key = message.collector_run, getattr(message.event, "node", ""), block
        if self._seen[key] >> bit & 1 or isinstance(message.event, RecordingEnded):
            return False
        self._seen[key] |= 1 << bit
        return True

    def _is_latest(self, event: Inventory | Samples, gpu: str, time_ms: int) -> bool:
        key = event.node, gpu, type(event)
        self._noted_ms[key] = max(time_ms, self._noted_ms.get(key, time_ms))
        return self._noted_ms[key] == time_ms

    def _note(self, event: Event, time_ms: int) -> None:
        first_ms, last_ms = self.span_ms or (time_ms, time_ms)
        self.span_ms = [min(first_ms, time_ms), max(last_ms, time_ms)]
        match event:
            case Inventory():
                latest = (info for info in event.gpus if self._is_latest(event, info.id, time_ms))
                self.infos |= {(event.node, info.id): info for info in latest}
            case Samples():
                self.samples += len(event.gpus)
                self.longest_interval_ms = max(self.longest_interval_ms, event.interval_ms)
                self.metrics.update(event.metrics)
                self.nodes.add(event.node)
                for gpu in event.gpus:
                    if (event.node, gpu) not in self.infos:
                        self.infos[event.node, gpu] = GpuInfo(gpu)
                    if self._is_latest(event, gpu, time_ms):
                        self._last[event.node, gpu] = event
            case Xid():
                self._xids.append((time_ms, event))
            case Status():
                self.problems |= {(event.node, each.kind, each.gpu): each for each in event.problems}
                if "no_kernel_log" in event.limits:
                    self._nodes_without_log.add(event.node)
            case ClusterState():
                self.saw_cluster_state = True

    @property
    def saw_kernel_log(self) -> bool:
        blind = {node for node, kind, _ in self.problems if kind == "kernel_log_unreadable"}
        return bool(self._xids or self._collector_nodes - blind - self._nodes_without_log)
