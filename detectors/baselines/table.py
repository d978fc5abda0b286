"""The learned baseline of each workload, and of each class of workload, on each GPU model."""

import zlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from enum import IntEnum
from math import isnan

import numpy as np
from msgspec.structs import replace

from detectors.arrays.columns import Bools, Column, Columns, Floats, Ints, RowColumn, where_true
from detectors.arrays.slots import Slots, roomy
from detectors.baselines.peaks import Peaks
from detectors.window import Window
from schemas.clock import DAY_MS, HOUR_MS
from schemas.store import Baseline, Level, PastRun

# Long enough that a fault can't become the baseline within its pending period.
_MEMORY_S = 6 * 3600
# Each hour of the day remembers about a week of its own kind of day.
_HOUR_MEMORY_S = 5 * 3600
# Less than this is start-up, which says little of how the workload runs.
_TRUSTED_AFTER_S = 180
# A rule has no other guard against a job that is still warming up.
_TRUSTED_BY_RULES_AFTER_S = 1800
# A monthly job must still find its baseline.
_KEEP_MS = 35 * DAY_MS
_PAST_RUNS = 16
HOURS = 48
_RULE_SEPARATOR = ": "
# What stands before the names of baselines that are not a named workload's.
UNNAMED, CLASS = "(run) ", "(class) "


class Quantity(IntEnum):
    """The quantities that are learned. The names are stored, so they must not change."""

    utilization_pct = 0
    power_w = 1
    pcie_traffic_mib_s = 2
    nvlink_traffic_mib_s = 3
    busy_clock_mhz = 4
    busy_power_w = 5
    power_limit_w = 6
    settled_memory_mib = 7
    peak_memory_mib = 8
    longest_pause_s = 9
    # How long the workload's load has lately been far from its baseline, over all its runs.
    shifted_s = 10
    # The longest time for which its own counters stood still, and then moved again.
    longest_stall_s = 11


# These are also learned for each hour of a weekday and of a weekend day.
SEASONAL = tuple(Quantity)[:4]
WHEN_BUSY = (Quantity.busy_clock_mhz, Quantity.busy_power_w, Quantity.power_limit_w)
_NAMES = [quantity.name for quantity in Quantity]


def is_weekend(time_ms: Ints | int) -> Bools:
    """The epoch began on a Thursday."""
    return np.asarray((time_ms // DAY_MS + 3) % 7 >= 5)


def hour_of(time_ms: int) -> int:
    """0 to 23 on a weekday, and 24 to 47 at the weekend."""
    return 24 * bool(is_weekend(time_ms)) + time_ms // HOUR_MS % 24


def _move_means(
    mean: Floats,
    deviation: Floats,
    learned_s: Floats,
    keys: Ints,
    values: Floats,
    covered_s: Floats,
    memory_s: float,
) -> None:
    """Moves each key's mean towards the mean of its values. A big job learns no faster for it."""
    counts = np.bincount(keys)
    own = where_true(counts > 0)
    counts = counts[own]
    distance = np.abs(values - mean[keys]) * (learned_s[keys] > 0)
    observed, apart, seconds = [
        np.bincount(keys, each)[own] / counts for each in (values, distance, covered_s)
    ]
    learned_s[own] = total_s = np.minimum(learned_s[own] + seconds, memory_s)
    weight = seconds / np.maximum(total_s, 1e-3)
    mean[own] += weight * (observed - mean[own])
    deviation[own] += weight * (apart - deviation[own])


class RunningMeans(Columns):
    """Running means that turn into exponentially weighted ones once they have `memory_s` behind them."""

    mean: Floats
    deviation: Floats
    learned_s: Floats

    def learn(self, cell: int, owners: Ints, values: Floats, covered_s: Floats, memory_s: float) -> None:
        columns = self.mean[:, cell], self.deviation[:, cell], self.learned_s[:, cell]
        _move_means(*columns, owners, values, covered_s, memory_s)

    def learn_each(
        self, cells: Ints, owners: Ints, values: Floats, covered_s: Floats, memory_s: float
    ) -> None:
        """Each value has a cell of its own. Several quantities then cost hardly more than one."""
        columns = self.mean.reshape(-1), self.deviation.reshape(-1), self.learned_s.reshape(-1)
        _move_means(*columns, owners * self.mean.shape[1] + cells, values, covered_s, memory_s)

    def trusted(self, cells: int | slice, owners: Ints, after_s: float) -> Floats:
        """Each owner's means; NaN where less than `after_s` has been seen."""
        return np.where(self.learned_s[:, cells] >= after_s, self.mean[:, cells], np.nan).take(owners, axis=0)

    def put(self, slot: int, cell: int, level: Level) -> None:
        self.mean[slot, cell], self.learned_s[slot, cell] = level.mean, level.learned_s
        self.deviation[slot, cell] = level.deviation

    def row(self, slot: int) -> list[Level]:
        return list(
            map(Level, *(each[slot].tolist() for each in (self.mean, self.learned_s, self.deviation)))
        )


class _AllDay(RunningMeans):
    mean = RowColumn(np.float64, 0, len(Quantity))
    deviation = RowColumn(np.float64, 0, len(Quantity))
    learned_s = RowColumn(np.float64, 0, len(Quantity))


class _Hourly(RunningMeans):
    mean = RowColumn(np.float32, 0, len(SEASONAL) * HOURS)
    deviation = RowColumn(np.float32, 0, len(SEASONAL) * HOURS)
    learned_s = RowColumn(np.float32, 0, len(SEASONAL) * HOURS)


class _OneMean(RunningMeans):
    mean = RowColumn(np.float64, 0, 1)
    deviation = RowColumn(np.float64, 0, 1)
    learned_s = RowColumn(np.float64, 0, 1)


class Baselines(Columns):
    """There is always one spare slot at the end, which is what a GPU with no baseline (-1) looks up."""

    used_ms = Column(np.int64)
    # The last few runs, newest last.
    run_duration_s = RowColumn(np.float64, np.nan, _PAST_RUNS)
    run_memory_mib = RowColumn(np.float64, np.nan, _PAST_RUNS)

    def __init__(self, stored: Iterable[Baseline] = ()) -> None:
        super().__init__()
        self.all_day: RunningMeans = _AllDay()
        self.hourly: RunningMeans = _Hourly()
        self.peaks = Peaks()
        # By "rule: metric". Each rule learns from the GPUs that it finds healthy.
        self._of_rules: dict[str, RunningMeans] = {}
        self._slots: Slots[tuple[str, str]] = Slots()
        self._make_room(0)
        for baseline in stored:
            self._load(self.slot(baseline.workload, baseline.model), baseline)

    def _make_room(self, slots: int) -> None:
        if slots >= self.capacity:
            for columns in (self, self.all_day, self.hourly, self.peaks, *self._of_rules.values()):
                columns.grow(roomy(slots + 1))

    def _load(self, slot: int, baseline: Baseline) -> None:
        self.used_ms[slot] = baseline.used_ms
        for quantity in Quantity:
            if level := baseline.levels.get(quantity.name):
                self.all_day.put(slot, quantity, level)
        for key in (key for key in baseline.levels if _RULE_SEPARATOR in key):
            self._rule_means(key).put(slot, 0, baseline.levels[key])
        for quantity in SEASONAL:
            for hour, level in enumerate(baseline.hours.get(quantity.name, ())[:HOURS]):
                self.hourly.put(slot, quantity * HOURS + hour, level)
        self.peaks.put(slot, baseline.peaks)
        for array, saved in zip(self.hourly.arrays().values(), _unpack(baseline.packed_hours), strict=False):
            array[slot] = saved
        for run in baseline.runs:
            self.add_run(slot, run.duration_s, run.peak_memory_mib or np.nan)

    def slot(self, workload: str, model: str) -> int:
        slot = self._slots.take((workload, model))
        self._make_room(slot + 1)
        return slot

    def expected(self, quantity: Quantity, owners: Ints, after_s: float = _TRUSTED_AFTER_S) -> Floats:
        """Each GPU's baseline; NaN where too little has been seen."""
        return self.all_day.trusted(int(quantity), owners, after_s)

    def expected_when_busy(self, owners: Ints) -> Floats:
        """A row for each of `WHEN_BUSY`."""
        return self.all_day.trusted(slice(WHEN_BUSY[0], WHEN_BUSY[-1] + 1), owners, _TRUSTED_AFTER_S).T

    def of_rule(self, rule: str, metric: str, owners: Ints) -> Floats:
        return self._rule_means(rule + _RULE_SEPARATOR + metric).trusted(0, owners, _TRUSTED_BY_RULES_AFTER_S)

    def learn_for_rule(self, rule: str, metric: str, window: Window, values: Floats, healthy: Bools) -> None:
        owners, covered_s = window.placement.baseline, window.readings.covered_s
        if len(gpus := where_true(healthy & (owners >= 0) & ~np.isnan(values))):
            means = self._rule_means(rule + _RULE_SEPARATOR + metric)
            means.learn(0, owners[gpus], values[gpus], covered_s[gpus], _MEMORY_S)

    def keep_rules(self, rules: Collection[str]) -> None:
        """Forgets what any other rule has learned."""
        own = self._of_rules.items()
        self._of_rules = {key: means for key, means in own if key.partition(_RULE_SEPARATOR)[0] in rules}

    def _rule_means(self, key: str) -> RunningMeans:
        if key not in self._of_rules:
            self._of_rules[key] = _OneMean()
            self._of_rules[key].grow(self.capacity)
        return self._of_rules[key]

    def learn(
        self, quantities: Sequence[Quantity], owners: Ints, values: Floats, covered_s: Floats, healthy: Bools
    ) -> None:
        """`values` has a row for each of `quantities`, which are consecutive."""
        if len(cells := where_true((healthy & (owners >= 0) & (values == values)).ravel())):
            rows = cells // len(owners)
            gpus = cells - rows * len(owners)
            self.all_day.learn_each(
                rows + int(quantities[0]), owners[gpus], values.ravel()[cells], covered_s[gpus], _MEMORY_S
            )

    def learn_hour(
        self, quantity: Quantity, window: Window, values: Floats, covered_s: Floats, healthy: Bools
    ) -> None:
        owners, cell = window.placement.baseline, quantity * HOURS + hour_of(window.end_ms - 1)
        if len(gpus := where_true(healthy & (owners >= 0) & ~np.isnan(values))):
            self.hourly.learn(cell, owners[gpus], values[gpus], covered_s[gpus], _HOUR_MEMORY_S)

    def learn_highest(
        self, quantity: Quantity, owners: Ints, values: Floats, seconds: float, fade: float
    ) -> None:
        """A record, which gives up `fade` of its lead each time that it isn't reached."""
        record, highest = self.all_day.mean[:, int(quantity)], np.full(self.capacity, -np.inf)
        np.maximum.at(highest, owners, values.astype(np.float64, copy=False))
        slots = where_true(highest > -np.inf)
        record[slots] = highest[slots] + (1 - fade) * np.maximum(record[slots] - highest[slots], 0)
        self.all_day.learned_s[:, int(quantity)][slots] += seconds

    def forget_load(self, slots: Ints) -> None:
        """The workload has changed for good, so the baseline of its load is learned anew."""
        self.hourly.reset(slots)
        for array in self.all_day.arrays().values():
            array[slots[:, None], (*SEASONAL, Quantity.shifted_s)] = 0

    def add_run(self, slot: int, duration_s: float, peak_memory_mib: float) -> None:
        for ring, value in ((self.run_duration_s, duration_s), (self.run_memory_mib, peak_memory_mib)):
            ring[slot] = [*ring[slot, 1:], value]

    def past_runs(self, owners: Ints) -> Ints:
        counts: Ints = np.count_nonzero(~np.isnan(self.run_duration_s[owners]), axis=1)
        return counts

    def expire(self, now_ms: int, in_use: Ints) -> None:
        """Forget workloads that have been gone for long, and gone ones that can never be asked for again."""
        is_in_use = np.zeros(self.capacity, bool)
        is_in_use[in_use[in_use >= 0]] = True
        blank = ~self.all_day.learned_s.any(axis=1) & np.isnan(self.run_duration_s[:, -1])
        blank[self.peaks.slots()] = False
        for means in self._of_rules.values():
            blank &= means.learned_s[:, 0] == 0
        # A blank one isn't stored, so a restart would lose its time.
        self.used_ms[is_in_use & ~blank] = now_ms
        stale = ~is_in_use & ((now_ms - self.used_ms > _KEEP_MS) | blank)
        gone = {
            key: slot
            for key, slot in self._slots.of.items()
            if stale[slot] or (not is_in_use[slot] and key[0].startswith(UNNAMED))
        }
        if not gone:
            return
        for key in gone:
            self._slots.release(key)
        for columns in (self, self.all_day, self.hourly, *self._of_rules.values()):
            columns.reset(list(gone.values()))
        self.peaks.forget(list(gone.values()))

    def copy(self) -> "Baselines":
        """Many times as fast as `rows`, which another thread can then take from the copy."""
        # These hold only values that never change, which `deepcopy` would go through one by one.
        shallow = self._slots.of, self.peaks.past
        return deepcopy(self, {id(each): each.copy() for each in shallow})

    def rows(self) -> list[Baseline]:
        rows = (
            self._row(workload, model, slot) for (workload, model), slot in sorted(self._slots.of.items())
        )
        return [row for row in rows if row.levels or row.runs or row.peaks]

    def _row(self, workload: str, model: str, slot: int) -> Baseline:
        all_day = list(zip(_NAMES, self.all_day.row(slot), strict=True))
        all_day += [(key, means.row(slot)[0]) for key, means in sorted(self._of_rules.items())]
        hourly = b"".join(each[slot].astype("<f4").tobytes() for each in self.hourly.arrays().values())
        runs = zip(self.run_duration_s[slot].tolist(), self.run_memory_mib[slot].tolist(), strict=True)
        return Baseline(
            workload,
            model,
            int(self.used_ms[slot]),
            {name: level for name, level in all_day if level.learned_s},
            {},
            tuple(PastRun(s, None if isnan(mib) else mib) for s, mib in runs if not isnan(s)),
            self.peaks.days(slot),
            zlib.compress(hourly, 1) if self.hourly.learned_s[slot].any() else b"",
        )


def _unpack(packed_hours: bytes) -> Floats:
    """The means, deviations and seconds learned, or nothing."""
    with suppress(zlib.error, ValueError):
        return np.frombuffer(zlib.decompress(packed_hours), "<f4").reshape(3, len(SEASONAL) * HOURS)
    return np.zeros(0)


def with_hours(baseline: Baseline) -> Baseline:
    """The baseline with its hourly means unpacked, for display."""
    if not len(arrays := _unpack(baseline.packed_hours)):
        return baseline
    means, deviations, learned_s = arrays.reshape(3, len(SEASONAL), HOURS).tolist()
    hours = {
        each.name: tuple(map(Level, means[each], learned_s[each], deviations[each]))
        for each in SEASONAL
        if any(learned_s[each])
    }
    return replace(baseline, hours=hours, packed_hours=b"")


def split_rule_key(key: str) -> tuple[str, str]:
    """The rule and the metric in a stored baseline's key. The rule is empty for a built-in baseline."""
    rule, _, metric = key.rpartition(_RULE_SEPARATOR)
    return rule, metric
