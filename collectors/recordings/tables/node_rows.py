"""Sorts the rows of all tables by node and time, and fills in what only all of a node's rows can tell."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.identity import GpuPlacement, HostIndex, is_placeholder
from collectors.recordings.tables.events import recording_stops, sampling_interval_ms
from collectors.recordings.tables.joining import Joiner
from collectors.recordings.tables.rows import NOT_RECORDED, Rows, RowStore, too_many_gpus
from collectors.recordings.tables.runs import infer_runs
from schemas.events import MAX_GPUS_PER_NODE
from schemas.text import counted


class NodeRows(NamedTuple):
    order: NDArray[np.intp]
    interval_ms: int
    stops: list[tuple[int, int]]
    # By GPU.
    last_rows: dict[int, int]


def nodes_of_gpus(
    store: RowStore, rows: Rows, files: dict[Path, range], unnamed_node: str, index: HostIndex
) -> list[str]:
    """`files` has each file's rows, in order."""
    names = [gpu.host or unnamed_node for gpu in store.gpus]
    paths, starts = list(files), [span.start for span in files.values()]
    order = np.argsort(rows.gpu, kind="stable")
    placements = {}
    for gpu, own in enumerate(np.split(order, np.cumsum(np.bincount(rows.gpu))[:-1])):
        if len(own):
            name, info = names[gpu], store.gpus[gpu].info
            anonymous = is_placeholder(name)
            # Each container on a host counts its GPUs from 0, so the bus id is the surer where there is one.
            slot = info.pci if info.index is None or (info.pci and not anonymous) else info.index
            uuid = info.uuid if info.uuid and info.uuid.startswith("GPU-") else None
            path = paths[bisect_right(starts, int(own[0])) - 1]
            placements[gpu] = GpuPlacement(name, path, uuid, slot, np.sort(rows.time_ms[own]), anonymous)
    placed = dict(zip(placements, index.place(list(placements.values())), strict=True))
    return [placed.get(gpu, name) for gpu, name in enumerate(names)]


def arrange_rows(
    store: RowStore, rows: Rows, names: list[str], files: list[range], warn: Callable[[str], None]
) -> Iterator[tuple[str, NodeRows]]:
    """`names` has each GPU's node, and `files` the rows of each file that may end before the recording."""
    # A file that names no host may turn out to be of the same GPUs as one that does.
    firsts: dict[tuple[str, str], int] = {}
    same = [firsts.setdefault((name, store.gpus[gpu].info.id), gpu) for gpu, name in enumerate(names)]
    if len(firsts) < len(same):
        rows.gpu[:] = np.array(same)[rows.gpu]
    nodes, node_of_gpu = np.unique(names, return_inverse=True)
    order = np.lexsort((rows.time_ms, node_of_gpu[rows.gpu]))
    stops = np.cumsum(np.bincount(node_of_gpu[rows.gpu], minlength=len(nodes)))
    ends = [(span, int(rows.time_ms[span.start : span.stop].max())) for span in files]
    starts = np.array([span.start for span in files])
    joiner = Joiner(rows, files)
    for node, own in zip(nodes.tolist(), np.split(order, stops[:-1]), strict=False):
        gpus = rows.gpu[own]
        numbers = sorted(np.unique(gpus).tolist(), key=lambda gpu: store.gpus[gpu].info.index or 0)
        if len(numbers) > MAX_GPUS_PER_NODE:
            raise too_many_gpus()
        joined = {gpu: joiner.join(own[gpus == gpu]) for gpu in numbers}
        by_gpu = {gpu: _without_copies(rows, its) for gpu, its in joined.items()}
        if not by_gpu:
            continue
        distinct, kept = (sum(map(len, each.values())) for each in (joined, by_gpu))
        if distinct < len(own):
            warn(f"{node}: files with different metrics of the same GPUs were joined by time")
        if kept < distinct:
            warn(f"{node}: {counted(distinct - kept, 'repeated row')} counted once")
        if kept < len(own):
            own = own[np.isin(own, np.concatenate(list(by_gpu.values())))]
        unowned = {
            gpu: left for gpu, its in by_gpu.items() if len(left := its[rows.allocation[its] == NOT_RECORDED])
        }
        infer_runs(store, rows, node, unowned)
        interval_ms = sampling_interval_ms(rows, by_gpu)
        own_ends = (
            [ends[at - 1] for at in np.unique(np.searchsorted(starts, own, side="right"))] if files else []
        )
        last_rows = {gpu: int(its[-1]) for gpu, its in by_gpu.items()}
        yield (
            node,
            NodeRows(own, interval_ms, recording_stops(rows, by_gpu, own_ends, interval_ms), last_rows),
        )


def _without_copies(rows: Rows, own: NDArray[np.intp]) -> NDArray[np.intp]:
    """Exports that overlap hold some of a GPU's rows twice."""
    later = np.flatnonzero(np.diff(rows.time_ms[own]) == 0) + 1
    same = np.isclose(rows.values[own[later]], rows.values[own[later - 1]], equal_nan=True).all(axis=1)
    return np.delete(own, later[same])
