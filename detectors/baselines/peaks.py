"""The most that each workload has needed on each day, from which a smaller request can be suggested.

Unlike the rest of a baseline it learns from every window, since a request must also fit the bad ones.
"""

import numpy as np
from msgspec.structs import replace

from detectors.arrays.columns import Column, Columns, Floats, Ints, RowColumn, where_true
from detectors.window import Window
from schemas.clock import DAY_MS
from schemas.store import PEAK_DAYS, DayPeaks

_BAND_PCT = 2
_BANDS = 100 // _BAND_PCT + 1
# Loading a model fills any GPU for a moment. This much of a day's work may lie above its peak.
_FORGIVEN_SHARE = 0.01
# A framework opens a context of a few hundred MiB on every GPU that it sees.
_IN_USE_MIB = 1024
# Shares are rounded to nine places.
_WHOLE = 0.999


class Peaks(Columns):
    """The arrays hold the present day, by baseline."""

    gpu_s = Column(np.float64)
    run_s = Column(np.float64)
    memory_mib = Column(np.float64)
    card_mib = Column(np.float64)
    gpus = Column(np.float64)
    used_gpus = Column(np.float64)
    divided = Column(np.bool_)
    # For how long its busiest GPU was in each band.
    utilization_s = RowColumn(np.int32, 0, _BANDS)
    load_s = RowColumn(np.int32, 0, _BANDS)

    def __init__(self) -> None:
        super().__init__()
        self._day = 0
        self.past: dict[int, tuple[DayPeaks, ...]] = {}

    def learn(self, window: Window) -> None:
        if (day := (window.end_ms - 1) // DAY_MS) != self._day:
            self._close_day(day)
        now, placed = window.readings, window.placement
        if not len(own := where_true(placed.named)):
            return
        owners, peers = placed.baseline[own].astype(np.intp), placed.peers[own].astype(np.intp)
        # A MIG instance's utilisation is of the instance, and a sharer may have company at any time.
        self.divided[owners[placed.held_share[own] < _WHOLE]] = True
        memory_mib, utilization_pct = now.memory_peak_mib[own], now.utilization_pct[own]
        np.maximum.at(self.memory_mib, owners, np.fmax(memory_mib, 0))
        np.maximum.at(self.card_mib, owners, np.fmax(window.memory_total_mib[own], 0))

        working = (now.working & ~np.isnan(now.utilization_pct))[own]
        sizes = np.bincount(peers)[peers].astype(np.float64)
        # A run counts as seen only while every one of its GPUs is.
        seen = np.bincount(peers, np.isnan(memory_mib + utilization_pct))[peers] == 0
        used = np.bincount(peers, working | (memory_mib > _IN_USE_MIB))[peers]
        np.maximum.at(self.gpus, owners, sizes)
        np.maximum.at(self.used_gpus, owners, used)
        seen_s = now.covered_s[own] * seen
        np.add.at(self.gpu_s, owners, seen_s)
        np.add.at(self.run_s, owners, seen_s / sizes)
        if len(busy := where_true(working)):
            own, owners, utilization_pct = own[busy], owners[busy], utilization_pct[busy]
            # Utilisation reads 100% while any kernel runs, so it is only an upper bound on the load.
            sm_pct = now.sm_activity_pct[own]
            load_pct = np.fmax(np.where(sm_pct > 0, sm_pct, utilization_pct), now.dram_activity_pct[own])
            seconds = max(window.length_s, int(now.covered_s[own].min()))
            self._count(self.utilization_s, owners, utilization_pct, seconds)
            self._count(self.load_s, owners, load_pct, seconds)

    def _count(self, bands_s: Ints, owners: Ints, pct: Floats, seconds: int) -> None:
        highest = np.zeros(self.capacity)
        np.maximum.at(highest, owners, pct)
        slots = where_true(highest > 0)
        bands_s[slots, np.ceil(highest[slots] / _BAND_PCT).astype(np.intp)] += seconds

    def _close_day(self, day: int) -> None:
        for slot in where_true(self.gpus > 0).tolist():
            *past, last = self.days(slot)
            ended = (*past, replace(last, utilization_s=(), load_s=()))
            self.past[slot] = tuple(each for each in ended if last.day - PEAK_DAYS < each.day <= last.day)
        self.reset(slice(None))
        self._day = day

    def days(self, slot: int) -> tuple[DayPeaks, ...]:
        past = self.past.get(slot, ())
        if not self.gpus[slot]:
            return past
        utilization_s, load_s = tuple(self.utilization_s[slot].tolist()), tuple(self.load_s[slot].tolist())
        today = DayPeaks(
            self._day,
            self.gpu_s.item(slot),
            self.run_s.item(slot),
            sum(load_s),
            self.memory_mib.item(slot),
            self.card_mib.item(slot),
            _peak_pct(utilization_s),
            _peak_pct(load_s),
            int(self.gpus[slot]),
            int(self.used_gpus[slot]),
            self.divided.item(slot),
            utilization_s,
            load_s,
        )
        return *past, today

    def put(self, slot: int, days: tuple[DayPeaks, ...]) -> None:
        if days and len(days[-1].utilization_s) == len(days[-1].load_s) == _BANDS:
            today, days = days[-1], days[:-1]
            self._day = today.day
            for name, array in self.arrays().items():
                array[slot] = getattr(today, name)
        if days:
            self.past[slot] = days

    def slots(self) -> list[int]:
        """The baselines that have any peaks."""
        return [*self.past, *where_true(self.gpus > 0).tolist()]

    def forget(self, slots: list[int]) -> None:
        self.reset(slots)
        for slot in slots:
            self.past.pop(slot, None)


def _peak_pct(bands_s: tuple[int, ...]) -> int:
    forgiven_s = _FORGIVEN_SHARE * sum(bands_s)
    for band in range(_BANDS - 1, 0, -1):
        if (forgiven_s := forgiven_s - bands_s[band]) < 0:
            return band * _BAND_PCT
    return 0
