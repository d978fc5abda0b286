"""Samples wait here until their window closes, and are then reduced to one reading per GPU."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from detectors.columns import Floats, Ints
from detectors.window import Readings
from schemas.events import METRIC_FLOORS, METRIC_LIMITS, METRICS

# From here on a GPU is expected to run at its working clock.
_BUSY_PCT = 50
_LIMITS = np.array(list(METRIC_LIMITS.values()))
_FLOORS = np.array([METRIC_FLOORS.get(name, 0) for name in METRICS])
_BITS = 2.0 ** np.arange(len(METRICS))
_READINGS = [field.name for field in fields(Readings) if field.name != "metrics"]
# NVML's clock event reasons. A power brake and hardware thermal slowdown are hardware slowdowns too.
_REASON_MASKS = {
    "thermal_share": 0x20 | 0x40,
    "brake_share": 0x80,
    "hardware_slowdown_share": 0x08 | 0x40 | 0x80,
    "power_cap_share": 0x04,
    "set_clock_share": 0x02,
}
_LOWEST = {
    "lowest_utilization_pct": "utilization_pct",
    "memory_floor_mib": "memory_used_mib",
    "lowest_power_w": "power_w",
    "lowest_clock_mhz": "sm_clock_mhz",
}
_STATES = (
    *("pcie_width", "max_pcie_width", "pcie_generation", "pcie_replays", "nvlinks_up", "nvlink_crc_errors"),
    *("nvlink_data_crc_errors", "nvlink_replays", "nvlink_recoveries", "ecc_corrected", "ecc_uncorrected"),
    *("remap_pending", "remap_failed"),
)
_HIGHEST = {
    "memory_peak_mib": "memory_used_mib",
    "highest_power_w": "power_w",
    "highest_clock_mhz": "sm_clock_mhz",
    **{name: name for name in _STATES},
}
_MEANS = [name for name in METRICS if name in _READINGS and name not in _STATES]
_BUSY_MEANS = {
    "busy_clock_mhz": "sm_clock_mhz",
    "busy_power_w": "power_w",
    "busy_temperature_c": "temperature_c",
}


class Block(NamedTuple):
    """One message: a row of `values` for each of `slots`."""

    time_ms: int
    covered_ms: int
    slots: Ints
    values: Floats


class Rows(NamedTuple):
    """Samples in the order of `METRICS`, by slot and then by time."""

    time_ms: Ints
    covered_ms: Ints
    slots: Ints
    values: Floats


class Staging:
    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        self._windows: dict[int, dict[tuple[str, ...], list[Block]]] = defaultdict(lambda: defaultdict(list))

    def add(self, metrics: tuple[str, ...], block: Block) -> None:
        if len(block.slots):
            self._windows[block.time_ms // self._window_ms][metrics].append(block)

    def drop(self, slots: list[int]) -> None:
        """These GPUs are gone, and their slots may go to others."""
        gone, windows = set(slots), list(self._windows.values())
        self._windows.clear()
        for metrics, blocks in (entry for window in windows for entry in window.items()):
            for block in blocks:
                if not gone.isdisjoint(block.slots.tolist()):
                    keep = ~np.isin(block.slots, slots)
                    block = block._replace(slots=block.slots[keep], values=block.values[keep])
                self.add(metrics, block)

    def ends_ms(self) -> list[int]:
        return [(number + 1) * self._window_ms for number in sorted(self._windows)]

    def take(self, end_ms: int) -> Rows:
        return _gather(self._windows.pop(end_ms // self._window_ms - 1).items())

    def export(self) -> Rows:
        return _gather(entry for window in self._windows.values() for entry in window.items())

    def restore(self, rows: Rows) -> None:
        order = np.lexsort((rows.covered_ms, rows.time_ms))
        starts = np.flatnonzero(np.diff(rows.time_ms[order]) | np.diff(rows.covered_ms[order])) + 1
        for same in np.split(order, starts) if len(order) else ():
            time_ms, covered_ms = int(rows.time_ms[same[0]]), int(rows.covered_ms[same[0]])
            self.add(METRICS, Block(time_ms, covered_ms, rows.slots[same], rows.values[same]))


@lru_cache(maxsize=256)
def _columns(metrics: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """Where the metrics that we know are in a message, and where they go."""
    known = [name for name in METRICS if name in metrics]
    return [metrics.index(name) for name in known], [METRICS.index(name) for name in known]


def _gather(layouts: Iterable[tuple[tuple[str, ...], list[Block]]]) -> Rows:
    parts = [np.empty((0, len(METRICS)))]
    blocks: list[Block] = []
    for metrics, alike in layouts:
        sent = np.concatenate([block.values for block in alike])
        source, target = _columns(metrics)
        parts.append(np.full((len(sent), len(METRICS)), np.nan))
        parts[-1][:, target] = sent[:, source]
        blocks += alike
    values = np.concatenate(parts)
    values[(values < _FLOORS) | (values > _LIMITS)] = np.nan
    stamps = np.array([block[:2] for block in blocks], np.int64).reshape(-1, 2)
    time_ms, covered_ms = np.repeat(stamps, [len(block.slots) for block in blocks], axis=0).T
    slots = np.concatenate([np.empty(0, np.intp), *(block.slots for block in blocks)])
    order = np.lexsort((time_ms, slots))
    return Rows(time_ms[order], covered_ms[order], slots[order], values[order])


def reduce(rows: Rows, since_ms: Ints) -> Readings:
    """Rows from before a GPU's present holder took it describe another job, and are left out."""
    keep = rows.time_ms >= since_ms[rows.slots]
    time_ms, covered_ms, slots, values = (
        rows.time_ms[keep],
        rows.covered_ms[keep],
        rows.slots[keep],
        rows.values[keep],
    )
    starts = np.flatnonzero(np.diff(slots, prepend=-1))
    had = np.logical_or.reduceat(~np.isnan(values), starts)
    present = frozenset(compress(METRICS, np.count_nonzero(had, axis=0)))
    metric = dict(zip(METRICS, values.T, strict=True))

    busy = np.where(metric["utilization_pct"] >= _BUSY_PCT, 1.0, np.nan)
    averaged = {name: metric[name] for name in _MEANS if name in present}
    averaged |= {name: metric[source] * busy for name, source in _BUSY_MEANS.items()}
    # Adding zero times a reading keeps a missing one missing.
    averaged["busy_share"] = (busy == 1) + 0 * metric["utilization_pct"]
    if "clock_reasons" in present:
        known, reasons = (
            busy + 0 * metric["clock_reasons"],
            np.fmax(metric["clock_reasons"], 0).astype(np.int64),
        )
        averaged |= {name: (reasons & mask != 0) * known for name, mask in _REASON_MASKS.items()}
    stacked = np.array(list(averaged.values()))
    missing = np.isnan(stacked)
    stacked[missing] = 0
    counts = np.add.reduceat(~missing, starts, axis=1, dtype=np.float64)
    means = np.add.reduceat(stacked, starts, axis=1) / np.where(counts > 0, counts, np.nan)

    reduced = dict(zip(averaged, means, strict=True)) | {
        "first_ms": time_ms[starts],
        "metric_bits": had @ _BITS,
    }
    for extreme, sources in ((np.fmin, _LOWEST), (np.fmax, _HIGHEST)):
        reduced |= {
            name: extreme.reduceat(metric[own], starts) for name, own in sources.items() if own in present
        }
    table = np.full((len(reduced) + 1, len(since_ms)), np.nan)
    table[1:, slots[starts]] = list(reduced.values())
    table.flags.writeable = False
    readings = dict.fromkeys(_READINGS, table[0]) | dict(zip(reduced, table[1:], strict=True))
    readings["covered_s"] = np.bincount(slots, covered_ms, len(since_ms)) / 1000
    return Readings(present, **readings)
