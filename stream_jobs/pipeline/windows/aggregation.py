"""Aggregates a window's samples into one reading of each kind for each GPU."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from msgspec.structs import fields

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
_SAMPLES_AT_ONCE = 3072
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

# A window's samples in blocks. Each has some GPUs, and their cells by metric, sample and GPU.
SampleCells = list[tuple[Ints | slice, Floats]]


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
        presence = self._weights @ np.logical_or.reduce(cells == cells, axis=1)
        averaged = [cells.take(self._means, axis=0)]
        if self._knows_busy:
            utilization_pct = cells[self._metrics.index("utilization_pct")]
            # Adding zero times a reading keeps a missing one missing.
            is_busy, if_read = utilization_pct >= _BUSY_PCT, 0 * utilization_pct
            busy = np.where(is_busy, 1.0, np.nan)
            is_working = np.where(works_unmeasured, 1, (utilization_pct > IDLE_UTILIZATION_PCT) + if_read)
            averaged.append(cells.take(self._busy_means, axis=0) * busy)
            averaged.append(np.array([is_busy + if_read, is_working, works_unmeasured]))
            if self._knows_reasons:
                reasons = cells[self._metrics.index("clock_reasons")]
                averaged.append((np.fmax(reasons, 0).astype(np.int64) & _MASKS != 0) * (busy + 0 * reasons))
        lowest = np.fmin.reduce(cells.take(self._lowest, axis=0), axis=1)
        highest = np.fmax.reduce(cells.take(self._highest, axis=0), axis=1)
        return np.concatenate([presence, lowest, highest, _means(np.concatenate(averaged))])


def _means(cells: Floats) -> Floats:
    """Over the second axis, which is the samples'. It changes `cells`."""
    missing = np.isnan(cells)
    counts: Floats | int = cells.shape[1]
    if np.count_nonzero(missing):
        np.putmask(cells, missing, 0)
        known = counts - np.add.reduce(missing, axis=1, dtype=np.int32)
        counts = np.where(known, known, np.nan)
    means: Floats = (cells[:, 0] + np.add.reduce(cells[:, 1:], axis=1)) / counts
    return means


_plan = lru_cache(maxsize=256)(_Plan)


def _blocks(slots: Ints, capacity: int) -> Iterator[tuple[Ints | slice, Ints]]:
    """Yields GPUs that have the same number of samples, with those samples' indexes in the sorted `slots`."""
    counts = np.bincount(slots, minlength=capacity)
    firsts = counts.cumsum() - counts
    for count in np.bincount(counts)[1:].nonzero()[0].tolist():
        alike, steps = (counts == count + 1).nonzero()[0], np.arange(count + 1)[:, None]
        size = max(_SAMPLES_AT_ONCE // len(steps), 1)
        for start in range(0, len(alike), size):
            gpus = alike[start : start + size]
            first, last = gpus.item(0), gpus.item(-1)
            index = slice(first, last + 1) if last - first < len(gpus) else gpus
            yield index, firsts[index] + steps


@lru_cache(maxsize=256)
def _metrics_in(words: tuple[int, ...]) -> frozenset[str]:
    return frozenset(name for name, (word, bit) in PRESENCE_BITS.items() if words[word] & bit)


def aggregate(rows: Rows, since_ms: Ints, model_limit_w: Floats) -> tuple[Readings, SampleCells]:
    """Rows from before a GPU was last reallocated describe another job, and are left out.

    Also returns the cells from which `Readings.metric` works out what it hasn't yet been asked for.
    """
    plan, capacity = _plan(rows.metrics), len(since_ms)
    order = np.lexsort((rows.time_ms, rows.slots))
    order = order[(rows.time_ms >= since_ms[rows.slots])[order]]
    slots = rows.slots[order]
    # The first row stays missing, and stands for every reading that has no source.
    table = np.full((PRESENCE_WORDS + 4 + len(plan.names), capacity), np.nan)
    blocks: SampleCells = []
    for gpus, places in _blocks(slots, capacity):
        own = order[places]
        table[1, gpus], table[2, gpus] = rows.time_ms[own[0]], rows.time_ms[own[-1]]
        cells = np.ascontiguousarray(rows.values.take(own, axis=0).transpose(2, 0, 1))
        table[3:, gpus] = plan.read(cells, model_limit_w[gpus])
        blocks.append((gpus, cells))
    table.flags.writeable = False
    presence, (signs_of_life, *named) = table[3 : 3 + PRESENCE_WORDS], table[3 + PRESENCE_WORDS :]
    seen = np.bitwise_or.reduce(np.fmax(presence, 0).astype(np.int64), axis=1).tolist()
    readings: dict[str, Any] = dict.fromkeys(_READINGS, table[0])
    readings.update(
        zip(plan.names, named, strict=True),
        metrics=_metrics_in(tuple(seen)),
        presence=presence,
        was_read=signs_of_life > 0,
        metric=partial(_one_metric, rows.metrics, blocks, capacity, {}),
        first_ms=table[1],
        last_ms=table[2],
        covered_s=np.bincount(slots, rows.covered_ms[order], capacity) / 1000,
    )
    if "utilization_pct" not in readings["metrics"] and np.any(readings["unmeasured_work_share"] > 0):
        # The other readings stand in for a dead counter, so the detectors that need it have work to do.
        readings["metrics"] |= {"utilization_pct"}
    return Readings(**readings), blocks


def _one_metric(
    metrics: tuple[str, ...], blocks: SampleCells, capacity: int, known: dict[str, Floats], name: str
) -> Floats:
    if name in known:
        return known[name]
    values, metric_type = np.full(capacity, np.nan), METRICS[name].type
    for gpus, cells in blocks if name in metrics else ():
        samples = cells[metrics.index(name)]
        if metric_type == "gauge":
            values[gpus] = _means(samples[None].copy())[0]
        elif metric_type == "mask":
            bits = np.bitwise_or.reduce(np.fmax(samples, 0).astype(np.int64))
            values[gpus] = np.where(np.isnan(samples).all(axis=0), np.nan, bits)
        else:
            values[gpus] = np.fmax.reduce(samples)
    values.flags.writeable = False
    known[name] = values
    return values
