"""The stretches of a recording in which a node, or some of its GPUs, gave no readings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from msgspec import Struct

from schemas.clock import to_datetime
from schemas.events import GpuInfo, Inventory, Record, SampleBlock, Sampled
from schemas.incidents import GpuRef, name_gpus
from stream_jobs.pipeline.fleet.last_samples import is_unbroken


class Gap(Struct, frozen=True):
    """From the last reading before it to the first after it, or else to its node's last."""

    node: str
    # Empty where the whole node was silent.
    gpus: tuple[GpuRef, ...]
    since: datetime
    until: datetime

    @property
    def seconds(self) -> float:
        return (self.until - self.since).total_seconds()

    @property
    def place(self) -> str:
        return name_gpus(self.gpus) or self.node


@dataclass
class _Node:
    infos: dict[str, GpuInfo] = field(default_factory=dict)
    last: Sampled | None = None
    last_ms: int = 0
    # When each GPU that the last sample left out was last read.
    absent_ms: dict[str, int] = field(default_factory=dict)


class GapFinder:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = defaultdict(_Node)
        self._found: list[Gap] = []

    def watching(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            event = record.message.event
            if isinstance(event, Sampled):
                time_ms = record.time_ms - record.message.age_ms
                first_ms = time_ms - event.ages_ms[0] if type(event) is SampleBlock else time_ms
                self._note(self._nodes[event.node], event, first_ms, time_ms)
            elif isinstance(event, Inventory):
                self._nodes[event.node].infos = {each.id: each for each in event.gpus}
            yield record

    def _note(self, node: _Node, event: Sampled, time_ms: int, last_ms: int) -> None:
        """A block is within one window, so it has no gap between `time_ms` and `last_ms`."""
        if before := node.last:
            if last_ms <= node.last_ms:
                return
            if not is_unbroken(time_ms - node.last_ms, event.interval_ms):
                self._found.append(Gap(event.node, (), to_datetime(node.last_ms), to_datetime(time_ms)))
            if event.gpus != before.gpus:
                self._found += _gaps_of(node, event, event.gpus, time_ms)
                node.absent_ms |= dict.fromkeys(before.gpus, node.last_ms)
                node.absent_ms = {id: ms for id, ms in node.absent_ms.items() if id not in event.gpus}
        node.last, node.last_ms = event, last_ms

    def gaps(self) -> list[Gap]:
        """In order of time."""
        unended = (
            gap
            for node in self._nodes.values()
            if node.last
            for gap in _gaps_of(node, node.last, node.absent_ms, node.last_ms)
        )
        return sorted([*self._found, *unended], key=lambda gap: (gap.since, gap.node))


def _gaps_of(node: _Node, event: Sampled, ids: Iterable[str], until_ms: int) -> list[Gap]:
    """The gaps of the GPUs that were absent until `until_ms`. A card that is no longer listed was pulled."""
    alike: dict[int, list[GpuRef]] = defaultdict(list)
    for id in ids:
        since_ms, info = node.absent_ms.get(id, until_ms), node.infos.get(id)
        if info and not is_unbroken(until_ms - since_ms, event.interval_ms):
            alike[since_ms].append(GpuRef(event.node, info.index, info.uuid, info.pci))
    return [Gap(event.node, tuple(own), to_datetime(ms), to_datetime(until_ms)) for ms, own in alike.items()]
