"""Aggregates a window's samples into one reading of each kind for each GPU."""

from collections.abc import Iterator
from dataclasses import fields
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from detectors.arrays.columns import Floats, Ints
from detectors.window import PRESENCE_BITS, PRESENCE_WORDS, Readings
from schemas.cross_check import cross_check
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.metrics import METRICS
from schemas.vendors import ClockReason
from stream_jobs.pipeline.windows.buffer import Rows

# From here on a GPU is expected to run at its working clock.
_BUSY_PCT = 50
# This many samples stay in the processor's cache through every pass over them.
_SAMPLES_AT_ONCE = 1536
_READINGS = [field.name for field in fields(Readings) if field.type == Floats]
# A power brake and hardware thermal slowdown are hardware slowdowns too.
_REASON_MASKS = {
    "thermal_share": ClockReason.SW_THERMAL_SLOWDOWN | ClockReason.HW_THERMAL_SLOWDOWN,
    "brake_share": ClockReason.HW_POWER_BRAKE_SLOWDOWN,
    "hardware_slowdown_share": ClockReason.HW_SLOWDOWN
    | ClockReason.HW_THERMAL_SLOWDOWN
    | ClockReason.HW_POWER_BRAKE_SLOWDOWN,
    "power_cap_share": ClockReason.SW_POWER_CAP,
    "set_clock_share": ClockReason.APPLICATIONS_CLOCKS_SETTING,
    "idle_reason_share": ClockReason.GPU_IDLE,
}
_MASKS = np.array(list(_REASON_MASKS.values()))[:, None, None]
_LOWEST = {
    "lowest_utilization_pct": "utilization_pct",
    "memory_floor_mib": "memory_used_mib",
    "lowest_power_w": "power_w",
    "lowest_clock_mhz": "sm_clock_mhz",
}
_HIGHEST = {
    "highest_utilization_pct": "utilization_pct",
    "memory_peak_mib": "memory_used_mib",
    "highest_power_w": "power_w",
    "highest_clock_mhz": "sm_clock_mhz",
    **{name: name for name, each in METRICS.items() if name in _READINGS and each.type != "gauge"},
}
_MEANS = {name: name for name, each in METRICS.items() if name in _READINGS and each.type == "gauge"}
_BUSY_MEANS = {
    "busy_clock_mhz": "sm_clock_mhz",
    "busy_power_w": "power_w",
    "busy_temperature_c": "temperature_c",
}


class _Plan:
    """How to aggregate one set of metrics, worked out once for each set."""

    def __init__(self, metrics: tuple[str, ...]) -> None:
        self._metrics = metrics
        # A row for each word of `Readings.presence`, and one that counts the signs of life.
        self._weights = np.zeros((PRESENCE_WORDS + 1, len(metrics)))
        for column, name in enumerate(metrics):
            word, bit = PRESENCE_BITS[name]
            self._weights[[word, -1], column] = bit, METRICS[name].is_sign_of_life
        # The readings, in the order in which `read` gives them after those rows.
        self.names: list[str] = []
        self._lowest, self._highest, self._means = map(self._want, (_LOWEST, _HIGHEST, _MEANS))
        self._knows_busy = "utilization_pct" in metrics
        self._knows_reasons = self._knows_busy and "clock_reasons" in metrics
        self._busy_means = self._want(_BUSY_MEANS if self._knows_busy else {})
        self.names += ["busy_share", "working_share", "unmeasured_work_share"] * self._knows_busy + list(
            _REASON_MASKS
        ) * self._knows_reasons

    def _want(self, sources: dict[str, str]) -> Ints:
        """Adds the readings whose source metric is present, and returns the sources' indexes."""
        found = {name: source for name, source in sources.items() if source in self._metrics}
        self.names += found
        return np.array([self._metrics.index(source) for source in found.values()], np.intp)

    def read(self, cells: Floats, model_limit_w: Floats) -> Floats:
        """From cells by metric, sample and GPU to rows of presence, and a row for each of `names`."""
        works_unmeasured = cross_check(self._metrics, cells, model_limit_w)
        presence = self._weights @ ~np.logical_and.reduce(np.isnan(cells), axis=1)
        averaged = [cells[self._means]]
        if self._knows_busy:
            utilization_pct = cells[self._metrics.index("utilization_pct")]
            is_busy = utilization_pct >= _BUSY_PCT
            busy = np.where(is_busy, 1.0, np.nan)
            # Adding zero times a reading keeps a missing one missing.
            averaged += [cells[self._busy_means] * busy, (is_busy + 0 * utilization_pct)[None]]
            is_working = (utilization_pct > IDLE_UTILIZATION_PCT) + 0 * utilization_pct
            averaged.append(np.array([np.where(works_unmeasured, 1, is_working), works_unmeasured]))
            if self._knows_reasons:
                reasons = cells[self._metrics.index("clock_reasons")]
                averaged.append((np.fmax(reasons, 0).astype(np.int64) & _MASKS != 0) * (busy + 0 * reasons))
        lowest, highest = (
            np.fmin.reduce(cells[self._lowest], axis=1),
            np.fmax.reduce(cells[self._highest], axis=1),
        )
        return np.concatenate([presence, lowest, highest, _means(np.concatenate(averaged))])


def _means(cells: Floats) -> Floats:
    """Over the second axis, which is the samples'."""
    known = cells == cells
    counts = np.add.reduce(known, axis=1, dtype=np.int32)
    cells = np.where(known, cells, 0)
    means: Floats = (cells[:, 0] + np.add.reduce(cells[:, 1:], axis=1)) / np.where(counts, counts, np.nan)
    return means


_plan = lru_cache(maxsize=256)(_Plan)


def _blocks(slots: Ints, capacity: int) -> Iterator[tuple[Ints, Ints]]:
    """Yields GPUs that have the same number of samples, with those samples' indexes in the sorted `slots`."""
    counts = np.bincount(slots, minlength=capacity)
    firsts = counts.cumsum() - counts
    for count in np.bincount(counts)[1:].nonzero()[0].tolist():
        alike, steps = (counts == count + 1).nonzero()[0], np.arange(count + 1)[:, None]
        size = max(_SAMPLES_AT_ONCE // len(steps), 1)
        for start in range(0, len(alike), size):
            yield alike[start : start + size], firsts[alike[start : start + size]] + steps


def aggregate(rows: Rows, since_ms: Ints, model_limit_w: Floats) -> Readings:
    """Rows from before a GPU was last reallocated describe another job, and are left out."""
    plan, capacity = _plan(rows.metrics), len(since_ms)
    order = np.lexsort((rows.time_ms, rows.slots))
    order = order[(rows.time_ms >= since_ms[rows.slots])[order]]
    slots = rows.slots[order]
    # The first row stays missing, and stands for every reading that has no source.
    table = np.full((PRESENCE_WORDS + 4 + len(plan.names), capacity), np.nan)
    blocks = []
    for gpus, places in _blocks(slots, capacity):
        own = order[places]
        table[1:3, gpus] = rows.time_ms[own[[0, -1]]]
        cells = np.ascontiguousarray(rows.values[own].transpose(2, 0, 1))
        table[3:, gpus] = plan.read(cells, model_limit_w[gpus])
        blocks.append((gpus, cells))
    table.flags.writeable = False
    presence, (signs_of_life, *named) = np.split(table[3:], [PRESENCE_WORDS])
    seen = np.bitwise_or.reduce(np.fmax(presence, 0).astype(np.int64), axis=1).tolist()
    readings: dict[str, Any] = dict.fromkeys(_READINGS, table[0]) | dict(zip(plan.names, named, strict=True))
    readings |= {
        "metrics": frozenset(name for name, (word, bit) in PRESENCE_BITS.items() if seen[word] & bit),
        "presence": presence,
        "was_read": signs_of_life > 0,
        "metric": cache(partial(_one_metric, rows.metrics, blocks, capacity)),
        "first_ms": table[1],
        "last_ms": table[2],
        "covered_s": np.bincount(slots, rows.covered_ms[order], capacity) / 1000,
    }
    return Readings(**readings)


def _one_metric(
    metrics: tuple[str, ...], blocks: list[tuple[Ints, Floats]], capacity: int, name: str
) -> Floats:
    """Each block is some GPUs and their cells, by metric, sample and GPU."""
    values, metric_type = np.full(capacity, np.nan), METRICS[name].type
    for gpus, cells in blocks if name in metrics else ():
        samples = cells[metrics.index(name)]
        if metric_type == "gauge":
            values[gpus] = _means(samples[None])[0]
        elif metric_type == "mask":
            bits = np.bitwise_or.reduce(np.fmax(samples, 0).astype(np.int64))
            values[gpus] = np.where(np.isnan(samples).all(axis=0), np.nan, bits)
        else:
            values[gpus] = np.fmax.reduce(samples)
    values.flags.writeable = False
    return values
