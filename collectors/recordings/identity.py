"""Tells recorded hosts apart by their GPUs, since two may share a name and one may change its name."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.gpus.dcgm_labels import EXPORTER_POD, LOOPBACK
from collectors.recordings.tables.events import typical_gap_ms
from collectors.recordings.tables.joining import nearest
from schemas.clock import MINUTE_MS
from schemas.text import clean_name, listed

# One that was masked before it was shared tells nothing of its node.
REAL_UUID = re.compile(r"GPU-(?!0{6})[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_IP_ADDRESS = re.compile(r"\d+(?:\.\d+){3}|\[[0-9a-f:]+\]")
_CONTAINER_ID = re.compile(r"[0-9a-f]{12}")
# A cloud gives the same GPUs to another machine later, so a new name must follow the old one this closely.
_RENAME_MS = 10 * MINUTE_MS
# Samples of one moment are at most half an interval apart, and a successor's first a whole interval.
_SAME_MOMENT = 0.75
_LONE_SAMPLE_GAP_MS = 30_000
_ROWS_SPREAD_MS = 1000


class GpuPlacement(NamedTuple):
    """One GPU under one host name. `origin` is the target that was scraped, or else the file."""

    name: str
    origin: str | Path
    uuid: str | None
    # Its index or its bus id. A host has one GPU there at a time.
    slot: int | str | None
    first_ms: int
    last_ms: int
    # All its times, which only GPUs that may be rivals need.
    times_ms: Callable[[], NDArray[np.int64]]
    # The host gave no name of its own, so all new GPUs mean another host, and not a new board.
    is_anonymous: bool


def is_placeholder(name: str) -> bool:
    """Whether many hosts may have this name, at once or in turn."""
    return bool(LOOPBACK.fullmatch(name) or _IP_ADDRESS.fullmatch(name))


def _folded(name: str) -> str:
    """As in DNS, letter case and a final dot make no other host."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _is_made_up(name: str) -> bool:
    return is_placeholder(name) or bool(EXPORTER_POD.search(name) or _CONTAINER_ID.fullmatch(name))


def _simultaneous(one: GpuPlacement, other: GpuPlacement) -> NDArray[np.bool_]:
    """For each sample of whichever has fewer, whether the other has a sample at the same time."""
    few_ms, many_ms = sorted((one.times_ms(), other.times_ms()), key=len)
    gap_ms = typical_gap_ms(np.diff(many_ms[:1000])) or _LONE_SAMPLE_GAP_MS
    return nearest(few_ms, many_ms)[1] < _SAME_MOMENT * gap_ms


def _overlap(one: GpuPlacement, other: GpuPlacement) -> bool:
    """Prometheus may show a series's last sample in the step of its successor's first."""
    beside = _simultaneous(one, other)
    return bool(beside.sum() > 1 or beside.all())


@dataclass(eq=False)
class _Host:
    node: str = ""
    names: dict[str, None] = field(default_factory=dict)
    origins: dict[str | Path, None] = field(default_factory=dict)
    uuids_by_slot: dict[int | str, set[str]] = field(default_factory=dict)
    last_ms: int = 0
    # By UUID, of the stretch of time that is being placed.
    current: dict[str, list[GpuPlacement]] = field(default_factory=dict)

    def add(self, placement: GpuPlacement) -> None:
        self.names[placement.name] = self.origins[placement.origin] = None
        self.last_ms = max(self.last_ms, placement.last_ms)
        if placement.uuid:
            self.current.setdefault(placement.uuid, []).append(placement)
            if placement.slot is not None:
                self.uuids_by_slot.setdefault(placement.slot, set()).add(placement.uuid)

    def others_in_slot(self, placement: GpuPlacement) -> set[str]:
        if placement.slot is None or not placement.uuid:
            return set()
        return self.uuids_by_slot.get(placement.slot, set()) - {placement.uuid}

    def conflicts(self, placement: GpuPlacement) -> bool:
        rivals = (each for uuid in self.others_in_slot(placement) for each in self.current.get(uuid, ()))
        return any(each.slot == placement.slot and _overlap(each, placement) for each in rivals)

    def reports_beside(self, placement: GpuPlacement) -> bool:
        return any(_overlap(each, placement) for own in self.current.values() for each in own)


class HostIndex:
    """A host keeps the name that it is first given, so a history can be placed a stretch at a time."""

    def __init__(self, forced_node: str | None = None) -> None:
        """Whatever bears the name `forced_node` is one host, since the user has said so."""
        self._forced_node = forced_node
        self._hosts: list[_Host] = []
        self._by_uuid: dict[str, _Host] = {}
        self._by_name: dict[str, dict[_Host, None]] = defaultdict(dict)
        self._nodes: set[str] = set()
        self._guessed: dict[str, None] = {}
        self._spellings = {_folded(forced_node): forced_node} if forced_node else {}

    def place(self, placements: Sequence[GpuPlacement]) -> list[str]:
        """The node of each placement."""
        counts = Counter(each.name for each in placements).most_common()
        spelled = {name: self._spellings.setdefault(_folded(name), name) for name, _ in counts}
        placements = [each._replace(name=spelled[each.name]) for each in placements]
        hosts: dict[int, _Host] = {}
        known = len(self._hosts)
        for group in self._groups(placements):
            own = [placements[at] for at in group]
            if not (host := self._with_these_gpus(own) or self._with_this_name(own)):
                self._hosts.append(host := _Host())
            for each in own:
                host.add(each)
                self._by_name[each.name][host] = None
                if each.uuid:
                    self._by_uuid[_uuid_key(each)] = host
            hosts |= dict.fromkeys(group, host)
        for host in self._hosts[known:]:
            host.node = next(name for name in self._names_for(host) if name not in self._nodes)
            self._nodes.add(host.node)
        for host in self._hosts:
            host.current.clear()
        return [hosts[at].node for at in range(len(placements))]

    def node_of_log(self, name: str, log: Path) -> str:
        """Of several hosts with that name, the one whose readings lie beside the log."""
        hosts = list(self._by_name.get(self._spellings.get(_folded(name), name), ()))
        stem = log.name.partition(".")[0]
        for pattern in (None, "", stem):
            near = [host for host in hosts if pattern is None or _has_file(host, log.parent, pattern)]
            if len(near) == 1:
                return near[0].node
        return name

    def notes(self) -> Iterator[str]:
        for name, hosts in self._by_name.items():
            if len(hosts) > 1:
                nodes = listed([host.node for host in hosts])
                yield f"{len(hosts)} hosts with different GPUs are called {name}; they are shown as {nodes}"
        for name in self._guessed:
            yield f"nothing says which GPUs of {name} share a host, so they are grouped in the order read"
        for host in self._hosts:
            if others := [name for name in host.names if name != host.node and len(host.names) > 1]:
                yield f"{host.node} has the same GPUs under the name {listed(others)}, so it is one node"

    def _groups(self, placements: Sequence[GpuPlacement]) -> list[list[int]]:
        """Indexes of placements that are surely of one host: known hosts first, and then by time."""
        sources: dict[tuple[str, str | Path, _Host | None], list[int]] = defaultdict(list)
        for at, each in enumerate(placements):
            host = self._by_uuid.get(_uuid_key(each))
            sources[each.name, each.origin, host if host and each.name in host.names else None].append(at)
        groups = [
            (host is None, min(placements[at].first_ms for at in group), group)
            for (_, _, host), source in sources.items()
            for turn in (_turns(placements, source) if placements[source[0]].is_anonymous else [source])
            for group in self._without_conflicts(placements, turn)
        ]
        return [group for *_, group in sorted(groups)]

    def _without_conflicts(self, placements: Sequence[GpuPlacement], source: list[int]) -> list[list[int]]:
        name = placements[source[0]].name
        if name == self._forced_node:
            return [source]
        groups: dict[_Host, list[int]] = {}
        for at in source:
            # Files list one host's GPUs before the next host's.
            host = next((each for each in reversed(groups) if not each.conflicts(placements[at])), _Host())
            host.add(placements[at])
            groups.setdefault(host, []).append(at)
        if len(groups) > 1 and any(len(group) > 1 for group in groups.values()):
            self._guessed[name] = None
        return list(groups.values())

    def _with_these_gpus(self, group: list[GpuPlacement]) -> _Host | None:
        name, keys = group[0].name, {_uuid_key(each) for each in group if each.uuid}
        for host, shared in Counter(filter(None, map(self._by_uuid.get, keys))).most_common():
            # One card that was moved to another host doesn't make the two one.
            is_same = name in host.names or (2 * shared > len(keys) and _may_be_renamed(host, group, shared))
            if is_same and not any(map(host.conflicts, group)):
                return host
        return None

    def _with_this_name(self, group: list[GpuPlacement]) -> _Host | None:
        """For GPUs that are new: more of a host's, or replacements for some."""
        name, origin = group[0].name, group[0].origin
        latest_first = list(reversed(self._by_name[name]))
        for host in sorted(latest_first, key=lambda each: origin not in each.origins):
            if name == self._forced_node or not any(map(host.others_in_slot, group)):
                return host
            stayed = origin in host.origins and not group[0].is_anonymous
            joins = stayed or (len(group) < len(host.uuids_by_slot) and host.reports_beside(group[0]))
            if joins and not any(map(host.conflicts, group)):
                return host
        return None

    def _names_for(self, host: _Host) -> Iterator[str]:
        """Possible names, from the best to one that no other host can have."""
        name = min(host.names, key=_is_made_up)
        namesakes = self._by_name[name]
        if len(namesakes) == 1:
            yield name
        origin = next(iter(host.origins))
        if isinstance(origin, str) and sum(origin in each.origins for each in namesakes) == 1:
            yield clean_name(origin if origin.startswith(f"{name}:") else f"{name}@{origin}")
        if uuid := next(iter(host.current), None):
            yield clean_name(f"{name}@{uuid[:12]}")
        yield clean_name(f"{name}@{len(self._nodes)}")


def _uuid_key(placement: GpuPlacement) -> str:
    uuid = placement.uuid or ""
    return uuid if REAL_UUID.fullmatch(uuid) else f"{placement.name} {uuid}"


def _may_be_renamed(host: _Host, group: list[GpuPlacement], shared_gpus: int) -> bool:
    """Not if both names report one GPU side by side, as a copy of a file does. A handover is briefer."""
    pairs = ((each, own) for each in group for own in host.current.get(each.uuid or "", ()))
    # Prometheus is followed a step at a time, and one step may have both an exporter's pod and its successor.
    fewest = 1 if isinstance(group[0].origin, Path) else 2
    if any(beside.mean() > 0.5 and beside.sum() >= fewest for beside in starmap(_simultaneous, pairs)):
        return False
    if _is_made_up(group[0].name) or all(map(_is_made_up, host.names)):
        return True
    gap_ms = min(each.first_ms for each in group) - host.last_ms
    return gap_ms <= _RENAME_MS and 2 * shared_gpus > len(host.uuids_by_slot)


def _turns(placements: Sequence[GpuPlacement], source: list[int]) -> list[list[int]]:
    """Splits the placements wherever every GPU ends before the next GPUs begin."""
    turns: list[list[int]] = []
    end_ms = 0
    for at in sorted(source, key=lambda at: placements[at].first_ms):
        if not turns or placements[at].first_ms > end_ms + _ROWS_SPREAD_MS:
            turns.append([])
        turns[-1].append(at)
        end_ms = max(end_ms, placements[at].last_ms)
    return [sorted(turn) for turn in turns]


def _has_file(host: _Host, folder: Path, stem: str) -> bool:
    files = (each for each in host.origins if isinstance(each, Path) and each.parent == folder)
    return any(stem in ("", each.name.partition(".")[0]) for each in files)
