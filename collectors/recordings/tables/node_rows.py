"""Sorts the rows of all tables by node and time, and fills in what only all of a node's rows can tell."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.identity import GpuPlacement, HostIndex, is_placeholder
from collectors.recordings.tables.events import MISSED_SAMPLES, NodeRows, median_gap_ms
from collectors.recordings.tables.gpu_rows import METRICS, NUMBER, TIME, GpuRows, Rows, count_until, in_order
from collectors.recordings.tables.joining import files_to_join, joined
from collectors.recordings.tables.rows import RowStore, too_many_gpus
from collectors.recordings.tables.runs import infer_runs
from schemas.events import MAX_GPUS_PER_NODE
from schemas.text import counted


def nodes_of_gpus(store: RowStore, rows: Rows, unnamed_node: str, index: HostIndex) -> list[str]:
    names = [gpu.host or unnamed_node for gpu in store.gpus]
    placements = {}
    for gpu, own in rows.by_gpu.items():
        name, info = names[gpu], store.gpus[gpu].info
        anonymous = is_placeholder(name)
        # Each container on a host counts its GPUs from 0, so the bus id is the surer where there is one.
        slot = info.pci if info.index is None or (info.pci and not anonymous) else info.index
        uuid = info.uuid if info.uuid and info.uuid.startswith("GPU-") else None
        path, times_ms = rows.files[min(own.files)].path, cache(partial(rows.times_ms, own))
        placements[gpu] = GpuPlacement(name, path, uuid, slot, own.first_ms, own.last_ms, times_ms, anonymous)
    placed = dict(zip(placements, index.place(list(placements.values())), strict=True))
    return [placed.get(gpu, name) for gpu, name in enumerate(names)]


def arrange_rows(
    store: RowStore, rows: Rows, names: list[str], may_end_early: bool, warn: Callable[[str], None]
) -> Iterator[tuple[str, NodeRows]]:
    """`names` has each GPU's node. `may_end_early` says whether a file may end before the recording."""
    # A file that names no host may turn out to be of the same GPUs as one that does.
    firsts: dict[tuple[str, str], int] = {}
    parts: dict[str, dict[int, list[GpuRows]]] = defaultdict(lambda: defaultdict(list))
    for gpu, name in enumerate(names):
        first = firsts.setdefault((name, store.gpus[gpu].info.id), gpu)
        if gpu in rows.by_gpu:
            parts[name][first].append(rows.by_gpu[gpu])
    for node, own in sorted(parts.items()):
        if len(own) > MAX_GPUS_PER_NODE:
            raise too_many_gpus()
        dropped: Counter[str] = Counter()
        numbers = sorted(own, key=lambda gpu: (store.gpus[gpu].info.index or 0, gpu))
        by_gpu = {gpu: _united(rows, own[gpu], dropped) for gpu in numbers}
        if dropped["joined"]:
            warn(f"{node}: files with different metrics of the same GPUs were joined by time")
        if dropped["repeated"]:
            warn(f"{node}: {counted(dropped['repeated'], 'repeated row')} counted once")
        spans = {gpu: its.span for gpu, its in by_gpu.items()}
        infer_runs(store, rows, node, spans)
        interval_ms = median_gap_ms(sum((its.gaps_ms for its in by_gpu.values()), Counter())) or 1000
        stops = sorted(_stops(rows, by_gpu, interval_ms)) if may_end_early else []
        yield node, NodeRows(spans, interval_ms, stops)


def _united(rows: Rows, parts: list[GpuRows], dropped: Counter[str]) -> GpuRows:
    """One GPU's rows, each once. They come into memory only if some must be moved or left out."""
    groups = files_to_join(rows, {file for part in parts for file in part.files})
    if len(parts) == 1 and not groups and not parts[0].gaps_ms[0]:
        return parts[0]
    every = in_order(np.concatenate([rows.array.read(part.span) for part in parts]))
    distinct = joined(rows, every, groups) if groups else every
    kept = _without_copies(distinct)
    dropped.update(joined=len(every) - len(distinct), repeated=len(distinct) - len(kept))
    return rows.survey(rows.array.append(kept))


def _without_copies(own: NDArray[np.float64]) -> NDArray[np.float64]:
    """Exports that overlap hold some of a GPU's rows twice."""
    later, values = np.flatnonzero(np.diff(own[:, TIME]) == 0) + 1, own[:, METRICS.start :]
    same = np.isclose(values[later], values[later - 1], equal_nan=True).all(axis=1)
    return np.delete(own, later[same], axis=0)


def _stops(rows: Rows, by_gpu: dict[int, GpuRows], interval_ms: int) -> Iterator[tuple[int, int]]:
    """When each GPU's rows stop only because their file does."""
    slack_ms = MISSED_SAMPLES * interval_ms
    for gpu, own in by_gpu.items():
        for file in (rows.files[at] for at in own.files):
            after = count_until(rows.array, own.span, file.end_ms)
            goes_on = after < len(own.span) and rows.array[own.span[after]][TIME] <= file.end_ms + slack_ms
            last = rows.array[own.span[after - 1]]
            if int(last[NUMBER]) in file.rows and last[TIME] >= file.end_ms - slack_ms and not goes_on:
                yield int(last[TIME]), gpu
