"""Turns one detector's verdicts into confirmed trouble, GPU by GPU.

Holding per GPU rather than per job means that an outlier which moves around never adds up.
"""

import numpy as np

from detectors.base import CLEAR, CRITICAL, INFO, WARNING, HoldPolicy, Verdicts
from detectors.columns import Column, Columns, Floats, Ints
from detectors.window import Window
from schemas.clock import MINUTE_MS

# A half-served hold says nothing about a GPU that has not been judged for this long.
_STALE_MS = 30 * MINUTE_MS
# One bad sample must not turn a warning into a page.
_CRITICAL_AFTER_S = 90


class Holds(Columns):
    # The severity rank that this GPU has confirmed, or CLEAR.
    level = Column(np.int8, CLEAR)
    held_s = Column(np.float64)
    clear_s = Column(np.float64)
    critical_s = Column(np.float64)
    since_ms = Column(np.int64)
    suspected_ms = Column(np.int64)
    # Not yet moved into an incident.
    lost_gpu_s = Column(np.float64)

    def __init__(self, policy: HoldPolicy) -> None:
        super().__init__()
        self._policy = policy

    def advance(self, window: Window, verdicts: Verdicts) -> Ints:
        """Returns the slots whose level changed. An unknown verdict moves nothing."""
        slots = np.flatnonzero((verdicts.levels > CLEAR) | ((verdicts.levels == CLEAR) & (self.held_s > 0)))
        if not len(slots):
            return slots
        before = self.level[slots]
        suspect = verdicts.levels[slots] > CLEAR
        self._suspect(slots[suspect], window, verdicts)
        self._clear(slots[~suspect], window.readings.covered_s[slots[~suspect]])
        changed: Ints = slots[self.level[slots] != before]
        return changed

    def _suspect(self, slots: Ints, window: Window, verdicts: Verdicts) -> None:
        policy, covered_s = self._policy, verdicts.covered_s[slots]
        lapsed = (self.held_s[slots] == 0) | (window.end_ms - self.suspected_ms[slots] > _STALE_MS)
        fresh = slots[lapsed & (self.level[slots] == CLEAR)]
        self.reset(fresh)
        self.since_ms[fresh] = window.readings.first_ms[fresh]
        self.suspected_ms[slots] = window.end_ms
        self.held_s[slots] += covered_s
        self.lost_gpu_s[slots] += covered_s * verdicts.losing_gpus[slots]
        self.clear_s[slots] = np.maximum(self.clear_s[slots] - policy.clear_weight * covered_s, 0)
        self.critical_s[slots] = np.where(
            verdicts.levels[slots] == CRITICAL, self.critical_s[slots] + covered_s, 0
        )

        held_s = self.held_s[slots]
        top = np.where(self.critical_s[slots] >= _CRITICAL_AFTER_S, CRITICAL, WARNING)
        earned = np.where(held_s >= policy.warning_s, top, np.where(held_s >= policy.info_s, INFO, CLEAR))
        self.level[slots] = np.maximum(self.level[slots], np.minimum(earned, verdicts.levels[slots]))

    def _clear(self, slots: Ints, covered_s: Floats) -> None:
        confirmed = self.level[slots] > CLEAR
        self.critical_s[slots] = 0
        self.clear_s[slots] += confirmed * covered_s
        self.held_s[slots] = np.maximum(
            self.held_s[slots] - ~confirmed * self._policy.clear_weight * covered_s, 0
        )
        recovered = slots[confirmed & (self.clear_s[slots] >= self._policy.clear_s)]
        self.level[recovered] = CLEAR
        self.held_s[recovered] = 0
