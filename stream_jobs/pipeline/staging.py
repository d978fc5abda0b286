"""Samples wait here until their window closes, and are then reduced to one reading per GPU."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.columns import Floats, Ints, any_in_row
from detectors.window import Readings
from schemas.events import METRIC_FLOORS, METRIC_LIMITS, METRICS

# From here on a GPU is expected to run at its working clock.
_BUSY_PCT = 50
_GATHERED_AT_ONCE = 2048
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


_stamp = struct.Struct("2q").pack


class Rows(NamedTuple):
    """Samples by slot and then by time. `values` has a row for each of `metrics`."""

    time_ms: Ints
    covered_ms: Ints
    slots: Ints
    metrics: tuple[str, ...]
    values: Floats


class _Pile:
    """Samples that have the same metrics. Adding to bytes costs far less than any call of numpy."""

    def __init__(self) -> None:
        self.stamps, self.slots, self.values = bytearray(), bytearray(), bytearray()

    def arrays(self) -> tuple[Ints, Ints, Floats]:
        """A row for each sample: its time and the time that it covers, its slot, and its values."""
        slots = np.frombuffer(self.slots, np.int64)
        stamps = np.frombuffer(self.stamps, np.int64).reshape(-1, 2)
        return stamps, slots, np.frombuffer(self.values).reshape(len(slots), -1)

    def put(self, *arrays: NDArray[Any]) -> None:
        self.stamps, self.slots, self.values = (bytearray(each.tobytes()) for each in arrays)


class Staging:
    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        self._windows: dict[int, dict[tuple[str, ...], _Pile]] = defaultdict(lambda: defaultdict(_Pile))

    def add(
        self, metrics: tuple[str, ...], time_ms: int, covered_ms: int, slots: bytes, values: bytes
    ) -> None:
        """One message, with `slots` as int64 and each one's metrics in turn as float64."""
        if slots:
            pile = self._windows[time_ms // self._window_ms][metrics]
            pile.stamps += _stamp(time_ms, covered_ms) * (len(slots) // 8)
            pile.slots += slots
            pile.values += values

    def drop(self, slots: list[int]) -> None:
        """These GPUs are gone, and their slots may go to others."""
        for number, piles in list(self._windows.items()):
            for metrics, pile in list(piles.items()):
                keep = np.isin(pile.arrays()[1], slots, invert=True)
                if not keep.any():
                    del piles[metrics]
                elif not keep.all():
                    pile.put(*(each[keep] for each in pile.arrays()))
            if not piles:
                del self._windows[number]

    def ends_ms(self) -> list[int]:
        return [(number + 1) * self._window_ms for number in sorted(self._windows)]

    def take(self, end_ms: int) -> Rows:
        piles = self._windows.pop(end_ms // self._window_ms - 1)
        return _gather(piles.items(), _known(tuple(piles)))

    def export(self) -> dict[str, NDArray[Any]]:
        piles = [entry for window in self._windows.values() for entry in window.items()]
        time_ms, covered_ms, slots, _, values = _gather(piles, METRICS)
        return {"time_ms": time_ms, "covered_ms": covered_ms, "slots": slots, "values": values.T}

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> bool:
        if saved.keys() != {"time_ms", "covered_ms", "slots", "values"}:
            return False
        stamps, windows = (
            np.stack([saved["time_ms"], saved["covered_ms"]], axis=1),
            saved["time_ms"] // self._window_ms,
        )
        for number in np.unique(windows).tolist():
            own = windows == number
            self._windows[number][METRICS].put(stamps[own], saved["slots"][own], saved["values"][own])
        return True


@lru_cache(maxsize=256)
def _known(sent: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    return tuple(name for name in METRICS if any(name in metrics for metrics in sent))


@lru_cache(maxsize=256)
def _columns(metrics: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[Ints, Ints]:
    """Where the wanted metrics are in a message, and where they go."""
    found = [name for name in wanted if name in metrics]
    source, target = (np.array([each.index(name) for name in found], np.intp) for each in (metrics, wanted))
    return source, target


@lru_cache(maxsize=256)
def _traits(metrics: tuple[str, ...]) -> tuple[Floats, Floats, Floats]:
    """Each one's least and greatest plausible value, and its bit."""
    floors = np.array([METRIC_FLOORS.get(name, 0) for name in metrics], float)
    limits = np.array([METRIC_LIMITS[name] for name in metrics], float)
    return floors[:, None], limits[:, None], np.array([2.0 ** METRICS.index(name) for name in metrics])


def _gather(piles: Iterable[tuple[tuple[str, ...], _Pile]], wanted: tuple[str, ...]) -> Rows:
    parts = [(metrics, *pile.arrays()) for metrics, pile in piles]
    stamps = np.concatenate([np.empty((0, 2), np.int64), *(part[1] for part in parts)])
    slots = np.concatenate([np.empty(0, np.int64), *(part[2] for part in parts)])
    order = np.lexsort((stamps[:, 0], slots))
    places, first = np.empty_like(order), 0
    places[order] = np.arange(len(order))
    values = np.full((len(wanted), len(order)), np.nan)
    for metrics, _, _, sent in parts:
        source, target = _columns(metrics, wanted)
        # A few at a time, so that the transposing stays in the processor's cache.
        for start in range(0, len(sent), _GATHERED_AT_ONCE):
            some = sent[start : start + _GATHERED_AT_ONCE]
            values[target[:, None], places[first : first + len(some)]] = some.T[source]
            first += len(some)
    floors, limits, _ = _traits(wanted)
    np.putmask(values, (values < floors) | (values > limits), np.nan)
    return Rows(stamps[order, 0], stamps[order, 1], slots[order], wanted, values)


def reduce(rows: Rows, since_ms: Ints) -> Readings:
    """Rows from before a GPU's present holder took it describe another job, and are left out."""
    time_ms, covered_ms, slots, metrics, values = rows
    if not (keep := time_ms >= since_ms[slots]).all():
        time_ms, covered_ms, slots, values = time_ms[keep], covered_ms[keep], slots[keep], values[:, keep]
    starts = np.flatnonzero(np.diff(slots, prepend=-1))
    had = np.logical_or.reduceat(~np.isnan(values), starts, axis=1)
    present = frozenset(compress(metrics, any_in_row(had)))
    metric = dict.fromkeys(METRICS, np.full(len(slots), np.nan)) | dict(zip(metrics, values, strict=True))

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
        "metric_bits": _traits(metrics)[2] @ had,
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
