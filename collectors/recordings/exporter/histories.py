"""Turns series, each with its own times, into what the exporter's page showed at each time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.gpus.dcgm_card import Card, Series
from collectors.gpus.dcgm_page import blank_from
from collectors.gpus.reading import Device
from schemas.clock import HOUR_MS

# dcgm-exporter's default.
USUAL_INTERVAL_MS = 30_000
_TIMES_AT_ONCE = 1024
# A script that stamps each reading itself spreads one scrape over a moment.
_SAME_SCRAPE = 0.1


class History(NamedTuple):
    """Times rise. Values are as DCGM gave them, and may be blank or NaN."""

    series: Series
    times_ms: NDArray[np.int64]
    values: NDArray[np.float64]


def pages(histories: Sequence[History], every_ms: int) -> Iterator[tuple[int, list[Device]]]:
    """Of one node, in order of time."""
    all_ms = np.unique(np.concatenate([each.times_ms for each in histories]))
    starts_ms = all_ms[np.diff(all_ms, prepend=-HOUR_MS) > _SAME_SCRAPE * every_ms]
    edges_ms = np.append(starts_ms, all_ms[-1] + 1)
    by_gpu: dict[str, list[History]] = defaultdict(list)
    for history in histories:
        by_gpu[history.series.gpu].append(history)
    for first in range(0, len(starts_ms), _TIMES_AT_ONCE):
        some_ms = edges_ms[first : first + _TIMES_AT_ONCE + 1]
        columns = [_devices(own, some_ms) for own in by_gpu.values()]
        for time_ms, *devices in zip(some_ms[:-1].tolist(), *columns, strict=True):
            yield time_ms, sorted(filter(None, devices), key=lambda device: device.info.index or 0)


def _devices(histories: list[History], edges_ms: NDArray[np.int64]) -> list[Device | None]:
    """One GPU between each edge and the next."""
    steps = len(edges_ms) - 1
    current = [h for h in histories if h.times_ms[0] < edges_ms[-1] and h.times_ms[-1] >= edges_ms[0]]
    values = np.full((steps, len(current)), np.nan)
    present = np.zeros(values.shape, np.bool_)
    for column, (series, times_ms, raw) in enumerate(current):
        span = slice(*np.searchsorted(times_ms, edges_ms[[0, -1]]))
        rows = np.searchsorted(edges_ms, times_ms[span], side="right") - 1
        present[rows, column] = True
        real = np.abs(raw[span]) < blank_from(series.metric)
        values[rows[real], column] = (raw[span][real] * series.factor).round(2)
    changes = np.flatnonzero((present[1:] != present[:-1]).any(axis=1)) + 1
    devices: list[Device | None] = []
    for start, stop in pairwise([0, *changes.tolist(), steps]):
        if len(shown := np.flatnonzero(present[start])):
            card, block = Card([current[at].series for at in shown]), values[start:stop, shown]
            readings = np.where(np.isnan(block), np.array(None), block) if np.isnan(block).any() else block
            devices += map(card.device, readings.tolist())
        else:
            devices += [None] * (stop - start)
    return devices
