"""The pending period: how long each GPU has looked suspect, and whether that is long enough to be firing.

Counting per GPU rather than per job means that an outlier which moves around never adds up.
"""

from dataclasses import replace

import numpy as np

from detectors.arrays.columns import Bools, Column, Columns, Floats, Ints, where_true
from detectors.arrays.period_sums import PeriodSums
from detectors.arrays.state import Section, nest, unnest
from detectors.verdicts import CLEAR, CRITICAL, INFO, WARNING, Verdicts
from detectors.window import Window
from schemas.clock import MINUTE_MS
from schemas.events import SPARSE_INTERVAL_MS

# A pending period starts again for a GPU that has not been suspect for this long.
_STALE_MS = 30 * MINUTE_MS
_TUNED_INTERVAL_S = 30
# A real collector's samples come a few milliseconds early or late, which must not cost a whole window.
JITTER_S = 0.1
# Past this, chance alone no longer fills a pending period.
_ENOUGH_SAMPLES = 40


def for_sparse_samples(verdicts: Verdicts, interval_ms: Floats) -> Verdicts:
    """Lengthens each pending period to its normal number of samples, or two checkpoints make a hang."""
    policy = verdicts.policy
    if policy.needs_samples is False:
        return verdicts
    sparse = (interval_ms > SPARSE_INTERVAL_MS) & policy.needs_samples
    if not np.count_nonzero(sparse):
        return verdicts
    samples = np.minimum(policy.hold_s / _TUNED_INTERVAL_S, _ENOUGH_SAMPLES)
    hold_s = np.where(sparse, np.fmax(policy.hold_s, samples * interval_ms / 1000), policy.hold_s)
    return replace(verdicts, policy=policy._replace(hold_s=hold_s))


class Pending(Columns):
    # The severity rank that this GPU is firing at, or CLEAR.
    level = Column(np.int8, CLEAR)
    # The cause that it is firing for, and another that hasn't yet lasted the pending period.
    cause = Column(np.int8)
    next_cause = Column(np.int8)
    next_cause_s = Column(np.float64)
    suspected_s = Column(np.float64)
    # The part of that spent above `info`, so that time at `info` can't shorten a new fault's pending period.
    # It is capped at one pending period, so it also says whether the trouble is still in full force.
    serious_s = Column(np.float64)
    clear_s = Column(np.float64)
    critical_s = Column(np.float64)
    since_ms = Column(np.int64)
    suspected_ms = Column(np.int64)
    # Not yet moved into an incident.
    lost_gpu_s = Column(np.float64)

    def __init__(self) -> None:
        super().__init__()
        self.sums = PeriodSums()

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        self.sums.grow(capacity)

    def reset(self, slots: Ints | list[int] | slice) -> None:
        super().reset(slots)
        self.sums.reset(slots)

    def save(self) -> Section:
        return {**super().save(), **nest("sums", self.sums.save())}

    def restore(self, saved: Section) -> bool:
        if fits := super().restore(saved):
            self.sums.restore(unnest("sums", saved))
        return fits

    def advance(self, window: Window, verdicts: Verdicts) -> Ints:
        """Returns the slots whose level or cause changed. An unknown verdict only adds to the figures."""
        moved = self._move(window, verdicts)
        if verdicts.figures and len(troubled := where_true(self.suspected_s > 0)):
            self.sums.add(troubled, verdicts.figures, verdicts.covered_s)
        return moved

    def _move(self, window: Window, verdicts: Verdicts) -> Ints:
        slots = where_true((verdicts.levels > CLEAR) | ((verdicts.levels == CLEAR) & (self.suspected_s > 0)))
        if not len(slots):
            return slots
        before = self.level[slots]
        suspect = verdicts.levels[slots] > CLEAR
        if suspects := np.count_nonzero(suspect):
            self._suspect(slots[suspect], window, verdicts)
        if suspects < len(slots):
            self._clear(slots[~suspect], verdicts)
        changed = self.level[slots] != before
        if verdicts.causes is not None:
            changed[suspect] |= self._follow_cause(
                slots[suspect], changed[suspect], verdicts, verdicts.causes
            )
        moved: Ints = slots[changed]
        return moved

    def _follow_cause(self, slots: Ints, has_new_level: Bools, verdicts: Verdicts, all_causes: Ints) -> Bools:
        """Returns which of them are now firing for another cause."""
        causes, is_firing = all_causes[slots], self.level[slots] > CLEAR
        lasted_s = (
            np.where(causes == self.next_cause[slots], self.next_cause_s[slots], 0)
            + verdicts.covered_s[slots]
        )
        self.next_cause[slots], self.next_cause_s[slots] = causes, lasted_s
        counts = has_new_level | ~is_firing | (lasted_s >= verdicts.policy.hold_s[slots])
        is_new: Bools = counts & (causes != self.cause[slots])
        self.cause[slots[is_new]] = causes[is_new]
        return is_new & is_firing

    def _suspect(self, slots: Ints, window: Window, verdicts: Verdicts) -> None:
        policy, covered_s, levels = verdicts.policy, verdicts.covered_s[slots], verdicts.levels[slots]
        lapsed = (self.suspected_s[slots] == 0) | (window.end_ms - self.suspected_ms[slots] > _STALE_MS)
        if np.count_nonzero(fresh := lapsed & (self.level[slots] == CLEAR)):
            self.reset(slots[fresh])
            first_ms = window.readings.first_ms[slots]
            # A verdict may cover a longer time than its window, or for a GPU that sent nothing.
            own_window = (covered_s <= window.readings.covered_s[slots]) & ~np.isnan(first_ms)
            self.since_ms[slots[fresh]] = np.where(own_window, first_ms, window.end_ms - 1000 * covered_s)[
                fresh
            ]
        self.suspected_ms[slots] = window.end_ms
        self.suspected_s[slots] = suspected_s = self.suspected_s[slots] + np.maximum(covered_s, 1e-3)
        hold_s = policy.hold_s[slots]
        serious_s = self.serious_s[slots] + np.where(levels > INFO, covered_s, -covered_s)
        self.serious_s[slots] = serious_s = np.minimum(np.maximum(serious_s, 0), hold_s)
        if verdicts.losing_gpus is not None:
            self.lost_gpu_s[slots] += covered_s * verdicts.losing_gpus[slots]
        self.clear_s[slots] = np.maximum(self.clear_s[slots] - policy.clear_weight * covered_s, 0)
        self.critical_s[slots] = critical_s = (self.critical_s[slots] + covered_s) * (levels == CRITICAL)

        info_s = hold_s if policy.info_s is None else np.minimum(policy.info_s[slots], hold_s)
        noted = np.where(suspected_s >= info_s - JITTER_S, INFO, CLEAR)
        top = np.where(critical_s >= policy.critical_after_s, CRITICAL, WARNING)
        earned = np.where(serious_s >= hold_s - JITTER_S, top, noted)
        self.level[slots] = np.maximum(self.level[slots], np.minimum(earned, levels))

    def _clear(self, slots: Ints, verdicts: Verdicts) -> None:
        policy, firing = verdicts.policy, self.level[slots] > CLEAR
        covered_s = verdicts.covered_s[slots]
        self.critical_s[slots] = 0
        self.clear_s[slots] += firing * covered_s
        self.suspected_s[slots] = np.maximum(
            self.suspected_s[slots] - ~firing * policy.clear_weight * covered_s, 0
        )
        self.serious_s[slots] = np.maximum(self.serious_s[slots] - policy.clear_weight * covered_s, 0)
        recovered = slots[firing & (self.clear_s[slots] >= policy.clear_s[slots])]
        self.level[recovered] = CLEAR
        self.suspected_s[recovered] = self.serious_s[recovered] = 0
