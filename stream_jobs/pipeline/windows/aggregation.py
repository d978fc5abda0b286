"""Reduces a window's samples to one reading of each kind for each GPU."""

from collections.abc import Iterator
from dataclasses import fields
from functools import lru_cache
from itertools import compress

import numpy as np

from detectors.arrays.columns import Floats, Ints
from detectors.window import Readings
from schemas.cross_check import cross_check
from schemas.events import METRICS
from stream_jobs.pipeline.windows.buffer import Rows

# From here on a GPU is expected to run at its working clock.
_BUSY_PCT = 50
# This many samples stay in the processor's cache through every pass over them.
_SAMPLES_AT_ONCE = 1536
_READINGS = [field.name for field in fields(Readings) if field.name != "metrics"]
# NVML's clock event reasons. A power brake and hardware thermal slowdown are hardware slowdowns too.
_REASON_MASKS = {
    "thermal_share": 0x20 | 0x40,
    "brake_share": 0x80,
    "hardware_slowdown_share": 0x08 | 0x40 | 0x80,
    "power_cap_share": 0x04,
    "set_clock_share": 0x02,
    "idle_reason_share": 0x01,
}
_MASKS = np.array(list(_REASON_MASKS.values()))[:, None, None]
_LOWEST = {
    "lowest_utilization_pct": "utilization_pct",
    "memory_floor_mib": "memory_used_mib",
    "lowest_power_w": "power_w",
    "lowest_clock_mhz": "sm_clock_mhz",
}
_STATES = (
    *("pcie_width", "max_pcie_width", "pcie_generation", "pcie_replays", "nvlinks_up", "nvlink_crc_errors"),
    *("nvlink_data_crc_errors", "nvlink_replays", "nvlink_recoveries", "ecc_corrected", "ecc_uncorrected"),
    *("ecc_aggregate_uncorrected", "remap_pending", "remap_failed", "retirement_pending", "repair_pending"),
    *("sram_threshold_exceeded", "memory_unrepairable", "recovery_action", "mig_enabled"),
    *("fabric_state", "fabric_health_summary", "fabric_health_mask"),
)
_HIGHEST = {
    "highest_utilization_pct": "utilization_pct",
    "memory_peak_mib": "memory_used_mib",
    "highest_power_w": "power_w",
    "highest_clock_mhz": "sm_clock_mhz",
    **{name: name for name in _STATES},
}
_MEANS = {name: name for name in METRICS if name in _READINGS and name not in _STATES}
_BUSY_MEANS = {
    "busy_clock_mhz": "sm_clock_mhz",
    "busy_power_w": "power_w",
    "busy_temperature_c": "temperature_c",
}


class _Plan:
    """What can be read from these metrics."""

    def __init__(self, metrics: tuple[str, ...]) -> None:
        self._metrics = metrics
        self.bits = np.array([1 << METRICS.index(name) for name in metrics], np.int64)
        # The readings, in the order in which `read` gives them.
        self.names = ["metric_bits"]
        self._lowest, self._highest, self._means = map(self._want, (_LOWEST, _HIGHEST, _MEANS))
        self._knows_busy = "utilization_pct" in metrics
        self._knows_reasons = self._knows_busy and "clock_reasons" in metrics
        self._busy_means = self._want(_BUSY_MEANS if self._knows_busy else {})
        self.names += ["busy_share", "unmeasured_work_share"] * self._knows_busy + list(
            _REASON_MASKS
        ) * self._knows_reasons

    def _want(self, sources: dict[str, str]) -> Ints:
        """Adds the readings that have a source, and returns where those are."""
        found = {name: source for name, source in sources.items() if source in self._metrics}
        self.names += found
        return np.array([self._metrics.index(source) for source in found.values()], np.intp)

    def read(self, cells: Floats, model_limit_w: Floats) -> Floats:
        """From cells by metric, sample and GPU to a row for each of `names`."""
        works_unmeasured = cross_check(self._metrics, cells, model_limit_w)
        bits = self.bits @ ~np.logical_and.reduce(np.isnan(cells), axis=1)
        averaged = [cells[self._means]]
        if self._knows_busy:
            utilization_pct = cells[self._metrics.index("utilization_pct")]
            is_busy = utilization_pct >= _BUSY_PCT
            busy = np.where(is_busy, 1.0, np.nan)
            # Adding zero times a reading keeps a missing one missing.
            averaged += [cells[self._busy_means] * busy, (is_busy + 0 * utilization_pct)[None]]
            averaged.append(works_unmeasured[None].astype(float))
            if self._knows_reasons:
                reasons = cells[self._metrics.index("clock_reasons")]
                averaged.append((np.fmax(reasons, 0).astype(np.int64) & _MASKS != 0) * (busy + 0 * reasons))
        stacked = np.concatenate(averaged)
        known = stacked == stacked
        counts = np.add.reduce(known, axis=1, dtype=np.int32)
        stacked = np.where(known, stacked, 0)
        sums = stacked[:, 0] + np.add.reduce(stacked[:, 1:], axis=1)
        lowest, highest = (
            np.fmin.reduce(cells[self._lowest], axis=1),
            np.fmax.reduce(cells[self._highest], axis=1),
        )
        return np.concatenate([bits[None], lowest, highest, sums / np.where(counts, counts, np.nan)])


_plan = lru_cache(maxsize=256)(_Plan)


def _blocks(slots: Ints, capacity: int) -> Iterator[tuple[Ints, Ints]]:
    """GPUs that have the same number of samples, and the places of those in `slots`, which is sorted."""
    counts = np.bincount(slots, minlength=capacity)
    firsts = counts.cumsum() - counts
    for count in np.bincount(counts)[1:].nonzero()[0].tolist():
        alike, steps = (counts == count + 1).nonzero()[0], np.arange(count + 1)[:, None]
        size = max(_SAMPLES_AT_ONCE // len(steps), 1)
        for start in range(0, len(alike), size):
            yield alike[start : start + size], firsts[alike[start : start + size]] + steps


def aggregate(rows: Rows, since_ms: Ints, model_limit_w: Floats) -> Readings:
    """Rows from before a GPU's present holder took it describe another job, and are left out."""
    plan, capacity = _plan(rows.metrics), len(since_ms)
    order = np.lexsort((rows.time_ms, rows.slots))
    order = order[(rows.time_ms >= since_ms[rows.slots])[order]]
    slots = rows.slots[order]
    table = np.full((len(plan.names) + 2, capacity), np.nan)
    seen_bits = 0
    for gpus, places in _blocks(slots, capacity):
        own = order[places]
        table[1, gpus] = rows.time_ms[own[0]]
        cells = np.ascontiguousarray(rows.values[own].transpose(2, 0, 1))
        table[2:, gpus] = read = plan.read(cells, model_limit_w[gpus])
        seen_bits |= np.bitwise_or.reduce(read[0].astype(np.int64))
    table.flags.writeable = False
    readings = dict.fromkeys(_READINGS, table[0])
    readings.update(zip(["first_ms", *plan.names], table[1:], strict=True))
    readings["covered_s"] = np.bincount(slots, rows.covered_ms[order], capacity) / 1000
    return Readings(frozenset(compress(rows.metrics, (plan.bits & seen_bits).tolist())), **readings)
