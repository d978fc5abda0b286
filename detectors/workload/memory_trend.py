"""Works out which GPUs' memory floor keeps rising.

A trend test can't tell a leak from a warm-up or a single step. So the recent past is cut into four
blocks, and a leak is a floor that rises from each block to the next without slowing down.
It must also have just taken the run to a new high: a program that frees and takes memory again has no leak.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, Ints, read_ring, where_true, write_ring
from detectors.base import Stage
from detectors.baselines.table import Quantity
from detectors.cluster import Cluster, GpuSettings
from detectors.window import Window
from detectors.workload.step_trend import (
    lasting_rises,
    may_rise_in_steps,
    quick_steps_may_stop,
    slow_steps_may_stop,
    step_trend_mib_per_cell,
    without_jumps,
    without_largest_step,
)

_FINE_STEP_S, _COARSE_STEP_S = 60, 900
_BLOCKS = 4


class _Scale(NamedTuple):
    step_s: int
    block_steps: int
    # A short span is easier to fool, so it must see a straight line and an early end.
    evenness: float
    horizon_s: float = np.inf

    @property
    def block_s(self) -> int:
        return self.step_s * self.block_steps

    @property
    def block_starts(self) -> list[int]:
        return list(range(0, _BLOCKS * self.block_steps, self.block_steps))


# A leak in steps puts one or two of them in a block, so the longer scales let rises differ that much.
_SCALES = (
    _Scale(_FINE_STEP_S, 4, evenness=0.85, horizon_s=3600),
    _Scale(_FINE_STEP_S, 8, evenness=0.85, horizon_s=4 * 3600),
    _Scale(_FINE_STEP_S, 12, evenness=0.4),
    _Scale(_FINE_STEP_S, 15, evenness=0.4),
    _Scale(_COARSE_STEP_S, 3, evenness=0.4),
    _Scale(_COARSE_STEP_S, 6, evenness=0.4),
)
_DEFAULT_SCALE, _STEP_TREND_SCALE = 2, 3
_MOSTLY_AT_WORK, _LOADED_SHARE = 0.7, 0.4
_SCALES_STEP_S = np.array([scale.step_s for scale in _SCALES])
# A warm-up slows down: its last rise is well short of its largest. Steps vary more by themselves.
_LAST_RISE_SHARE, _LAST_STEP_SHARE = 0.85, 0.65
# Loading and compiling take memory in steps. They are over once the GPU has worked a while.
_WARM_AFTER_WORK_S, _WARM_AFTER_AGE_S = 120, 1200
# With the card's size unknown, this much is taken to be left.
_BLIND_FREE_MIB = 10 * 1024
# A rise that gives back this much of itself, or this much at all, was one cycle of a sawtooth.
_SAWTOOTH_FALL, _SAWTOOTH_FALL_MIB = 0.75, 2048
_URGENT_S = 3600
# A level counts as the run's high once it has been held for this many minutes, which leaves out spikes.
_HIGH_CELLS = 10
# Less than this is a buffer here or there.
_NEW_HIGH_MIB = 24
# Steps may come once an hour. After longer than that with no new high, memory is not rising.
_LONGEST_REST_MS = 65 * 60_000
# How often such a GPU is examined. A new high ends its rest at once.
_AT_REST_EVERY_S = 300
_LONGEST_SAWTOOTH_S, _LARGEST_SAWTOOTH_MIB, _NO_TIME_TO_WAIT_S = 42 * 60, 28 * 1024, 15 * 60


@cache
def _spans(step_s: int, rises: int) -> Floats:
    """A column for each scale with that step, which marks the rises in its blocks; then in its last two."""
    ages = np.arange(rises, 0, -1)[:, None]
    steps = np.array([scale.block_steps for scale in _SCALES if scale.step_s == step_s])
    return np.hstack([ages < _BLOCKS * steps, ages < 2 * steps]).astype(np.float32)


def _may_rise(step_s: int, rises: Floats) -> Bools:
    """For each scale with that step, a quick test that is passed by all whose floors rise in every block."""
    counts = (rises > 0) @ _spans(step_s, rises.shape[1])
    scales = counts.shape[1] // 2
    may_rise: Bools = (counts[:, :scales] >= _BLOCKS - 1) & (counts[:, scales:] > 0)
    return may_rise


@dataclass(frozen=True)
class _Trend:
    leaking: Bools
    settled: Bools
    rate_mib_per_s: Floats


class _Span(NamedTuple):
    """Some GPUs' cells at one scale, with each block's floor."""

    number: int
    slots: Ints
    cells: Floats
    floors: Floats
    smooth: Bools


class Floor(NamedTuple):
    """The memory floors at the scale that showed a GPU's leak."""

    ring: Floats
    step_s: int
    steps: int


@dataclass(frozen=True)
class Leaks:
    leaking: Bools
    settled: Bools
    rate_mib_per_s: Floats
    left_s: Floats
    # Of those that leak: below a size at which the workload has settled before.
    familiar: Bools
    # The rise may yet be given back, as in a sawtooth, or its last step may be the last of all.
    unproven: Bools
    # GPUs that have leaked in this run, whose memory says nothing of what their workload needs.
    leaked: Bools
    floor_of: Callable[[int], Floor]


class MemoryTrend(Stage[Leaks]):
    name = "memory_trend"

    fine_mib = Column(np.float32, np.nan, 72)
    coarse_mib = Column(np.float32, np.nan, 24)
    age_s = Column(np.float32)
    worked_s = Column(np.float32)
    # The scale at which it last looked like a leak, which is the one that must see it stop.
    scale = Column(np.int8, _DEFAULT_SCALE)
    has_leaked = Column(np.bool_)
    # Where the present rise began and how far it has got, and the top of any rise that was given back.
    rise_from_mib = Column(np.float32, np.nan)
    rise_to_mib = Column(np.float32, np.nan)
    sawtooth_top_mib = Column(np.float32)
    last_floor_mib = Column(np.float32, np.nan)
    high_mib = Column(np.float32, np.nan)
    new_high_ms = Column(np.int64)
    last_jump_mib = Column(np.float32, np.nan)
    # When its scales were last looked at, and what they showed.
    examined_ms = Column(np.int64)
    was_rising = Column(np.bool_)
    was_settled = Column(np.bool_)

    def run(self, window: Window, cluster: Cluster, refresh: bool) -> Leaks:
        now, owners, baselines = window.readings, window.placement.baseline, cluster.baselines
        floor_mib = self._record_floor(window)
        free_mib = np.maximum(window.memory_total_mib - floor_mib, 0)
        self._track_sawtooth(floor_mib)
        self._follow_high(window, floor_mib)
        trend = self._trend(window, cluster.overrides.settings_by_gpu("memory_leak"), floor_mib, free_mib)
        left_s = free_mib / trend.rate_mib_per_s
        if np.count_nonzero(trend.leaking):
            trend.leaking[:] &= (floor_mib >= self.high_mib) & self._has_new_high(window)

        familiar, unproven = np.zeros(self.capacity, bool), ~trend.leaking
        if len(slots := where_true(trend.leaking)):
            # Growth towards a size at which this workload has settled before is most likely a cache filling.
            settled_mib = baselines.expected(Quantity.settled_memory_mib, owners)
            familiar = (floor_mib < settled_mib) & ~(left_s < _URGENT_S)
            self.has_leaked[trend.leaking & ~familiar] = True
            unproven[slots] = self._may_yet_stop(window, slots, floor_mib[slots], left_s[slots])
        healthy = trend.settled & ~self.has_leaked
        baselines.learn((Quantity.settled_memory_mib,), owners, floor_mib[None], now.covered_s, healthy)
        return Leaks(
            trend.leaking,
            trend.settled,
            trend.rate_mib_per_s,
            left_s,
            familiar,
            unproven,
            self.has_leaked,
            self._floor_of,
        )

    def _floor_of(self, slot: int) -> Floor:
        scale = _SCALES[self.scale[slot]]
        return Floor(self._ring(scale.step_s), scale.step_s, _BLOCKS * scale.block_steps)

    def _follow_high(self, window: Window, floor_mib: Floats) -> None:
        """The high lags by ten minutes, so for that long after a step the floor stands above it."""
        step_ms = _FINE_STEP_S * 1000
        minute = (window.end_ms - 1) // step_ms
        if minute > (window.previous_end_ms - 1) // step_ms:
            recent = read_ring(self.fine_mib, step_ms, window.end_ms, slice(None), _HIGH_CELLS + 1)
            np.fmax(self.high_mib, np.fmin.reduce(recent, axis=1), out=self.high_mib)
        self.new_high_ms[floor_mib > self.high_mib + _NEW_HIGH_MIB] = window.end_ms

    def _has_new_high(self, window: Window) -> Bools:
        return self.new_high_ms >= window.end_ms - _LONGEST_REST_MS

    def _may_yet_stop(self, window: Window, slots: Ints, floor_mib: Floats, left_s: Floats) -> Bools:
        """A young, modest rise may still be given back, so it can wait while there is time to."""
        cells = read_ring(self.fine_mib, _FINE_STEP_S * 1000, window.end_ms, slots)
        lowest_mib = np.fmin.reduce(cells, axis=1)
        grown_mib = floor_mib - lowest_mib
        rising_s = _FINE_STEP_S * np.argmax(cells[:, ::-1] <= (lowest_mib + grown_mib / 100)[:, None], axis=1)
        is_fine = _SCALES_STEP_S[self.scale[slots]] == _FINE_STEP_S
        young: Bools = (rising_s < _LONGEST_SAWTOOTH_S) & is_fine
        young |= self.scale[slots] < _DEFAULT_SCALE
        young &= np.where(np.isnan(left_s), grown_mib < _LARGEST_SAWTOOTH_MIB, left_s > _NO_TIME_TO_WAIT_S)
        age_s, rested_s = self.age_s[slots], (window.end_ms - self.new_high_ms[slots]) / 1000
        quick = quick_steps_may_stop(cells, age_s / _FINE_STEP_S, left_s <= _NO_TIME_TO_WAIT_S)
        slow = slow_steps_may_stop(
            read_ring(self.coarse_mib, _COARSE_STEP_S * 1000, window.end_ms, slots),
            age_s / _COARSE_STEP_S,
            rested_s / _COARSE_STEP_S,
            window.memory_total_mib[slots] - floor_mib,
        )
        return young | np.where(is_fine, quick | (rested_s > 0), slow)

    def _track_sawtooth(self, floor_mib: Floats) -> None:
        change_mib = floor_mib - self.last_floor_mib
        np.copyto(self.last_floor_mib, floor_mib, where=~np.isnan(floor_mib), casting="same_kind")
        np.copyto(
            self.last_jump_mib, change_mib, where=change_mib >= _SAWTOOTH_FALL_MIB / 2, casting="same_kind"
        )
        # A phase that gives back just what it took, such as an evaluation, says nothing of the rise under it.
        returned = np.abs(change_mib + self.last_jump_mib) <= self.last_jump_mib / 5
        if np.count_nonzero(returned):
            for level_mib in (self.rise_from_mib, self.rise_to_mib):
                level_mib[returned] = np.minimum(level_mib, floor_mib)[returned]
            self.rise_from_mib[returned] -= self.last_jump_mib[returned]
            self.last_jump_mib[returned] = np.nan

        fall_mib = self.rise_to_mib - floor_mib
        fallen = fall_mib >= np.minimum(
            _SAWTOOTH_FALL * (self.rise_to_mib - self.rise_from_mib), _SAWTOOTH_FALL_MIB
        )
        if np.count_nonzero(fallen):
            self.sawtooth_top_mib[fallen] = (self.rise_to_mib + fall_mib / 4)[fallen]
            self.rise_from_mib[fallen] = self.rise_to_mib[fallen] = np.nan

    def _ring(self, step_s: int) -> Floats:
        return self.fine_mib if step_s == _FINE_STEP_S else self.coarse_mib

    def _record_floor(self, window: Window) -> Floats:
        now = window.readings
        self.age_s[:] += now.covered_s
        # A source with no utilisation can't show that start-up is over, so it gets the benefit.
        self.worked_s[:] += np.where(now.idle, 0, now.covered_s)
        warm = (self.worked_s >= _WARM_AFTER_WORK_S) | (self.age_s >= _WARM_AFTER_AGE_S)
        floor_mib = np.where(warm & window.allocated, now.memory_floor_mib, np.nan)
        for step_s in (_FINE_STEP_S, _COARSE_STEP_S):
            write_ring(self._ring(step_s), step_s * 1000, window.previous_end_ms, window.end_ms, floor_mib)
        return floor_mib

    def _trend(self, window: Window, settings: GpuSettings, floor_mib: Floats, free_mib: Floats) -> _Trend:
        trend = _Trend(
            np.zeros(self.capacity, bool), np.zeros(self.capacity, bool), np.full(self.capacity, np.nan)
        )
        grown = floor_mib - np.fmin.reduce(self.coarse_mib, axis=1) >= settings.min_growth_mib
        # Most GPUs have not grown in hours, and need no closer look.
        trend.settled[:] = ~grown & ~np.isnan(floor_mib)
        trend.settled[:] &= self.age_s >= (_BLOCKS - 1) * _SCALES[_DEFAULT_SCALE].block_s
        if not np.count_nonzero(grown):
            return trend
        if len(slots := where_true(grown & self._is_due(window))):
            self._examine(window, settings, slots, floor_mib, free_mib, trend)
            self.examined_ms[slots] = window.end_ms
            self.was_rising[slots], self.was_settled[slots] = trend.leaking[slots], trend.settled[slots]
        np.copyto(trend.settled, self.was_settled, where=grown)
        return trend

    def _is_due(self, window: Window) -> Bools:
        """A trend first shows with a new cell, so until one does, a GPU's first reading in each is enough."""
        every_ms = 1000 * np.where(self._has_new_high(window), _FINE_STEP_S, _AT_REST_EVERY_S)
        due: Bools = self.was_rising | ((window.end_ms - 1) // every_ms * every_ms >= self.examined_ms)
        return due

    def _examine(
        self,
        window: Window,
        settings: GpuSettings,
        slots: Ints,
        floor_mib: Floats,
        free_mib: Floats,
        trend: _Trend,
    ) -> None:
        rings = {
            step_s: read_ring(self._ring(step_s), step_s * 1000, window.end_ms, slots)
            for step_s in (_FINE_STEP_S, _COARSE_STEP_S)
        }
        rises = {step_s: lasting_rises(cells) for step_s, cells in rings.items()}
        self._evaluate_each_scale(settings, slots, rings, rises, floor_mib, free_mib, trend)
        stepped = may_rise_in_steps(rises[_FINE_STEP_S], settings.min_growth_mib[slots])
        if np.count_nonzero(stepped):
            # Cells run in a notebook take memory in steps too, with long rests between them.
            stepped &= ~trend.leaking[slots] & (self.worked_s[slots] >= _MOSTLY_AT_WORK * self.age_s[slots])
            if len(slots := slots[stepped]):
                self._find_step_trends(settings, slots, rings[_FINE_STEP_S][stepped], free_mib[slots], trend)

    def _evaluate_each_scale(
        self,
        settings: GpuSettings,
        grown: Ints,
        rings: dict[int, Floats],
        rises: dict[int, Floats],
        floor_mib: Floats,
        free_mib: Floats,
        trend: _Trend,
    ) -> None:
        """Longest first, so that the freshest rate stands where several scales agree."""
        # Most have taken a step or two and stayed there, and only their own scale has to see that.
        matters = np.concatenate([_may_rise(step_s, own) for step_s, own in rises.items()], axis=1)
        matters[np.arange(len(grown)), self.scale[grown]] = True
        for number in where_true(np.logical_or.reduce(matters))[::-1].tolist():
            scale, rows = _SCALES[number], where_true(matters[:, number])
            slots, cells = grown[rows], rings[scale.step_s][rows, -_BLOCKS * scale.block_steps :]
            early = cells[:, : -scale.block_steps]
            smooth = np.add.reduce(early[:, 1:] > early[:, :-1], axis=1) / (early.shape[1] - 1) > 0.7
            if np.count_nonzero(smooth):
                cells[smooth] = without_jumps(cells[smooth])
            floors = np.fmin.reduceat(cells, scale.block_starts, axis=1)
            rising = np.logical_and.reduce(floors[:, 1:] > floors[:, :-1], axis=1)
            own = where_true(self.scale[slots] == number)
            if np.count_nonzero(rising):
                some = slots[rising]
                span = _Span(number, some, cells[rising], floors[rising], smooth[rising])
                self._evaluate_scale(settings, span, floor_mib[some], free_mib[some], trend)
            if len(own):
                some, floors = slots[own], floors[own]
                flat = floor_mib[some] - floors[:, 1] < settings.min_growth_mib[some] / 4
                trend.settled[some[flat | (floors[:, -1] <= self.sawtooth_top_mib[some])]] = True

    def _find_step_trends(
        self, settings: GpuSettings, slots: Ints, cells: Floats, free_mib: Floats, trend: _Trend
    ) -> None:
        rate = step_trend_mib_per_cell(cells, settings.min_growth_mib[slots]) / _FINE_STEP_S
        leaking = np.where(np.isnan(free_mib), _BLIND_FREE_MIB, free_mib) <= rate * settings.horizon_s[slots]
        leaking &= cells[:, -1] > self.sawtooth_top_mib[slots]
        rising = slots[leaking]
        self.scale[rising], trend.leaking[rising], trend.rate_mib_per_s[rising] = (
            _STEP_TREND_SCALE,
            True,
            rate[leaking],
        )

    def _evaluate_scale(
        self, settings: GpuSettings, span: _Span, floor_mib: Floats, free_mib: Floats, trend: _Trend
    ) -> None:
        number, slots, cells, floors, smooth = span
        scale = _SCALES[number]
        rises = floors[:, 1:] - floors[:, :-1]
        largest = rises.max(axis=1)
        # The first rise may hold the leak's start, so the rate comes from the other two.
        rate = (floors[:, -1] - floors[:, 1]) / (2 * scale.block_s)
        horizon_s = np.minimum(scale.horizon_s, settings.horizon_s[slots])
        leaking = (
            (floors[:, -1] - floors[:, 0] >= settings.min_growth_mib[slots])
            & (rises.min(axis=1) >= scale.evenness * largest)
            & (np.where(np.isnan(free_mib), _BLIND_FREE_MIB, free_mib) <= rate * horizon_s)
        )
        at_work = self.worked_s[slots] >= _MOSTLY_AT_WORK * self.age_s[slots]
        # Steps from next to nothing are a program that is still loading.
        loaded = floors[:, 0] >= _LOADED_SHARE * floors[:, -1]
        leaking &= smooth | (at_work | loaded if scale.step_s > _FINE_STEP_S else at_work & loaded)
        leaking &= rises[:, -1] >= np.where(smooth, _LAST_RISE_SHARE, _LAST_STEP_SHARE) * largest
        if scale.step_s > _FINE_STEP_S:
            # Dips in a level floor can happen to get shallower, but a leak stands higher than it mostly did.
            leaking &= (cells[:, : 2 * scale.block_steps] >= floors[:, -1:]).mean(axis=1) < 0.3
        elif len(stepped := where_true(leaking & ~smooth)):
            # One late step can make a warm-up that has levelled off look as if it went on.
            others = np.diff(without_largest_step(cells[stepped])[:, :: scale.block_steps], axis=1)
            leaking[stepped] = others[:, -1] >= _LAST_STEP_SHARE * others.max(axis=1)
        # Where the rise is smooth, the last block shows whether it has already stopped.
        leaking &= ~smooth | (floor_mib - floors[:, -1] >= 0.6 * (1 - 1 / scale.block_steps) * rises[:, -1])
        leaking &= floors[:, -1] > self.sawtooth_top_mib[slots]
        rising = slots[leaking]
        self.rise_from_mib[rising] = np.fmin(self.rise_from_mib[rising], floors[leaking, 0])
        # Where the trend has got to, which leaves out any shorter sawtooth on top of it.
        top_mib = np.fmin(floor_mib, floors[:, -1] + rises[:, -1])
        self.rise_to_mib[rising] = np.fmax(self.rise_to_mib[rising], top_mib[leaking])

        self.scale[slots[leaking & ~trend.leaking[slots]]] = number
        trend.leaking[rising] = True
        trend.rate_mib_per_s[rising] = rate[leaking]
