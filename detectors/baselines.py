"""What is usual for each workload on each GPU model."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from detectors.columns import Bools, Column, Columns, Floats, Ints
from detectors.slots import Slots, roomy
from detectors.window import Window
from schemas.clock import DAY_MS
from schemas.store import Baseline, Level

# Long enough that a fault can't teach itself in before its hold runs out.
_MEMORY_S = 6 * 3600
# Less than this is start-up, which says little of how the workload runs.
_TRUSTED_AFTER_S = 180
# A monthly job must still find its baseline.
_KEEP_MS = 35 * DAY_MS


class Usual(IntEnum):
    """The quantities that are learned. The names are stored, so they must not change."""

    busy_clock_mhz = 0
    busy_power_w = 1
    power_limit_w = 2
    settled_memory_mib = 3


class Baselines(Columns):
    """A running mean that turns into an exponentially weighted one once it has `_MEMORY_S` behind it."""

    mean = Column(np.float64, 0, len(Usual))
    learned_s = Column(np.float64, 0, len(Usual))
    used_ms = Column(np.int64)

    def __init__(self, stored: Iterable[Baseline] = ()) -> None:
        super().__init__()
        self._slots: Slots[tuple[str, str]] = Slots()
        for baseline in stored:
            slot = self.slot(baseline.workload, baseline.model)
            self.used_ms[slot] = baseline.used_ms
            for quantity in Usual:
                if level := baseline.levels.get(quantity.name):
                    self.mean[slot, quantity], self.learned_s[slot, quantity] = level.mean, level.learned_s

    def slot(self, workload: str, model: str) -> int:
        slot = self._slots.take((workload, model))
        if slot >= self.capacity:
            self.grow(roomy(slot + 1))
        return slot

    def usual(self, quantity: Usual, window: Window) -> Floats:
        """Each GPU's baseline; NaN where too little has been seen."""
        trusted = np.where(self.learned_s[:, quantity] >= _TRUSTED_AFTER_S, self.mean[:, quantity], np.nan)
        return np.append(trusted, np.nan)[window.placement.baseline]

    def learn(self, quantity: Usual, window: Window, values: Floats, healthy: Bools) -> None:
        """Move each baseline towards the mean of its healthy GPUs. A big job learns no faster for it."""
        gpus = np.flatnonzero(healthy & (window.placement.baseline >= 0) & ~np.isnan(values))
        if not len(gpus):
            return
        owners = window.placement.baseline[gpus]
        counts = np.bincount(owners)
        slots = np.flatnonzero(counts)
        observed = np.bincount(owners, values[gpus])[slots] / counts[slots]
        seconds = np.bincount(owners, window.readings.covered_s[gpus])[slots] / counts[slots]
        learned_s = np.minimum(self.learned_s[slots, quantity] + seconds, _MEMORY_S)
        self.mean[slots, quantity] += (observed - self.mean[slots, quantity]) * (
            seconds / np.maximum(learned_s, 1e-3)
        )
        self.learned_s[slots, quantity] = learned_s
        self.used_ms[slots] = window.end_ms

    def expire(self, now_ms: int, in_use: Ints) -> None:
        """Forget workloads that have been gone for long, and gone ones that taught us nothing."""
        held = np.zeros(self.capacity, bool)
        held[in_use[in_use >= 0]] = True
        self.used_ms[held] = now_ms
        stale = ~held & ((now_ms - self.used_ms > _KEEP_MS) | ~self.learned_s.any(axis=1))
        for key, slot in list(self._slots.of.items()):
            if stale[slot]:
                self._slots.release(key)
        self.reset(np.flatnonzero(stale))

    def rows(self) -> list[Baseline]:
        return [
            Baseline(workload, model, int(self.used_ms[slot]), levels)
            for (workload, model), slot in sorted(self._slots.of.items())
            if (levels := self._levels(slot))
        ]

    def _levels(self, slot: int) -> dict[str, Level]:
        learned = zip(Usual, self.mean[slot].tolist(), self.learned_s[slot].tolist(), strict=True)
        return {quantity.name: Level(mean, seconds) for quantity, mean, seconds in learned if seconds}
