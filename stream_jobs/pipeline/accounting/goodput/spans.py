"""GPU time that is set aside for each GPU until its cause is known, and the losses that it may become."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from schemas.goodput import Measure, RunTime
from schemas.ledger import SLICE_MS
from stream_jobs.pipeline.accounting.totals import Split, cut

# A span is three cells for each GPU: its GPU time, and the period over which that is spread.
GPU_MS, FROM_MS, TO_MS = range(3)
SPAN_CELLS = 3


class Spans(NamedTuple):
    """Some GPUs, each with a row of those cells."""

    slots: Ints
    cells: Floats


def spans_of(slots: Ints, gpu_ms: Floats, from_ms: Floats, to_ms: Floats) -> Spans:
    return Spans(slots, np.stack([gpu_ms[slots], from_ms[slots], to_ms[slots]], axis=1))


def extend(spans: Floats, gpu_ms: Floats, from_ms: Floats, to_ms: Floats) -> None:
    if not np.count_nonzero(grows := gpu_ms > 0):
        return
    np.copyto(spans[:, FROM_MS], from_ms, where=grows & (spans[:, GPU_MS] == 0))
    np.copyto(spans[:, TO_MS], to_ms, where=grows)
    spans[:, GPU_MS] += gpu_ms


def drop(spans: Floats, where: Bools) -> None:
    np.copyto(spans[:, GPU_MS], 0, where=where)


def take(spans: Floats, slots: Ints, since_ms: Floats | float = 0) -> Spans:
    """Removes and returns what lies after `since_ms`.

    >>> spans = np.array([[50.0, 1000, 1100]])
    >>> take(spans, np.array([0]), 1080).cells.tolist(), spans.tolist()
    ([[10.0, 1080.0, 1100.0]], [[40.0, 1000.0, 1080.0]])
    """
    gpu_ms, from_ms, to_ms = spans[slots].T
    cut_ms = np.minimum(np.maximum(since_ms, from_ms), to_ms)
    taken_ms = gpu_ms * (to_ms - cut_ms) / np.maximum(to_ms - from_ms, 1)
    spans[slots, GPU_MS], spans[slots, TO_MS] = np.where(cut_ms > from_ms, gpu_ms - taken_ms, 0), cut_ms
    return Spans(slots, np.stack([taken_ms, cut_ms, to_ms], axis=1))


class Loss(NamedTuple):
    """The time of some GPUs that are divided alike, spread evenly over a period."""

    split: Split
    measure: Measure
    gpu_ms: int
    from_ms: int
    to_ms: int

    def times(self) -> Iterator[RunTime]:
        """As the ledger books it: by five minutes, and by each allocation's share."""
        length_ms, before_ms = self.to_ms - self.from_ms, 0
        for start_ms, _, end_ms in cut(self.from_ms, self.to_ms, SLICE_MS):
            until_ms = self.gpu_ms * (end_ms - self.from_ms) // length_ms
            for (account, fraction), run in zip(self.split.parts, self.split.runs, strict=True):
                if gpu_ms := round((until_ms - before_ms) * fraction):
                    yield RunTime(start_ms, 5, account, run, self.measure, gpu_ms)
            before_ms = until_ms
