"""Utilisation, power or link traffic is far from the workload's baseline for this hour."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta

from detectors.arrays.columns import Bools, Column, Floats, any_in_row, write_ring
from detectors.arrays.groups import group_count, group_mean
from detectors.baselines.seasons import Band, all_day_band, days_seen, hourly_band
from detectors.baselines.table import SEASONAL, Baselines, Quantity
from detectors.causes import (
    TROUBLED_RUN,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Fraction, Seconds
from detectors.verdicts import (
    INFO,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.ranks import Barriers
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.text import duration

_BLOCK_S, _BLOCKS_KEPT = 300, 24
_START_UP_S = 600
# For each of `SEASONAL`: its name and unit, the least change that matters, and its multiple of `min_shift`.
_NAMES = (("Utilisation", "%"), ("Power", " W"), ("PCIe traffic", " MiB/s"), ("NVLink traffic", " MiB/s"))
_LEAST_CHANGE = np.array([10, 20, 200, 500])
_SHIFT_FACTOR = np.array([1, 1, 2, 2])
# Until it has the days for a pattern, only a steady workload is evaluated, and only for a sudden change.
_STEADY_AFTER_S, _STEADY_DEVIATION = 3600, 0.1
_RECENT_WEIGHT, _SUDDEN = 0.25, 0.7
# A load this high is bound by the GPU and not by traffic, so that it has no quiet hours to come.
_SATURATED_PCT, _SATURATED_RANKS_PCT = 90, 70
# One name can stand for different experiments, until enough runs have shown it to be one job.
_KNOWN_AFTER_RUNS = 3
_FORGIVING = 0.25


@dataclass(frozen=True)
class _Shift:
    observed: Floats
    expected: Floats
    outside: Bools
    by_hour: Bools


class BaselineShiftSettings(DetectorSettings, frozen=True):
    min_shift: Fraction = 0.25
    """The least change, which is twice this for traffic."""
    deviations: Annotated[float, Meta(ge=0, le=100)] = 3.0
    """How many of the workload's mean deviations it must also be."""
    # Longer than an evaluation, which can take half an hour.
    hold_s: Seconds = 2400
    """How long it must last."""
    clear_s: Seconds = 1800
    """How long it must be gone."""
    adopt_after_s: Seconds = 6 * 3600
    """When the workload's usual is learned anew."""


class BaselineShift(WindowDetector):
    kind = "baseline_shift"
    settings = BaselineShiftSettings
    noun = "an unusual load"
    causes = TROUBLED_RUN
    precedence = 170
    is_side_effect = True
    needs = (("utilization_pct", "power_w"),)
    also_reads = ("pcie_tx_mib_s", "nvlink_tx_mib_s")
    info_can_be_raised = learns = True
    every_s = _BLOCK_S

    sums = Column(np.float64, 0, len(SEASONAL))
    summed_s = Column(np.float64, 0, len(SEASONAL))
    # This run's level while it was last as expected.
    recent = Column(np.float32, np.nan, len(SEASONAL))
    past = Column(np.float32, np.nan, len(SEASONAL) * _BLOCKS_KEPT)

    def has_inputs(self, window: Window) -> bool:
        """A block has to end on time, even in a window that adds nothing to it."""
        return True

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        placed, observed = window.placement, self._close_block(window)
        shift = self._compare(window, settings, baselines, observed)
        shifted, evaluated = any_in_row(shift.outside), any_in_row(~np.isnan(observed))
        certain = None if self.is_quiet(shifted) else self._is_certain(window, baselines, shift)
        adopted = self._learn(window, settings, baselines, observed, shifted, evaluated)
        if certain is None:
            return None
        severity = np.where(certain, WARNING, INFO)
        # Stopping altogether is idle-holding's to report, unless it is a service, which that leaves alone.
        stopped = (observed[:, Quantity.utilization_pct] <= IDLE_UTILIZATION_PCT) & ~placed.serving
        compared = ~np.isnan(observed + shift.expected).all(axis=1)
        fallen = np.where(shift.outside, 1 - observed / np.maximum(shift.expected, 1), 0)[:, :2].max(axis=1)
        return Verdicts(
            verdict_levels(shifted & ~stopped & ~adopted, severity, (compared & ~shifted) | adopted),
            np.full(self.capacity, float(_BLOCK_S)),
            PendingPolicy(settings.hold_s, np.where(adopted, 0, settings.clear_s)),
            partial(self._explain, window, shift),
            placed.held_share * np.maximum(fallen, 0),
            adopted,
            figures={each.name: observed[:, each] for each in SEASONAL}
            | {f"usual_{each.name}": shift.expected[:, each] for each in SEASONAL},
        )

    def follow(self, window: Window) -> None:
        now, placed = window.readings, window.placement
        counted = (
            window.allocated
            & (window.end_ms - placed.since_ms > 1000 * _START_UP_S)
            & ~window.of(Barriers).waiting
        )
        values = np.array([getattr(now, quantity.name) for quantity in SEASONAL]).T
        seconds = (now.covered_s * counted)[:, None] * ~np.isnan(values)
        self.sums[:] += np.fmax(values, 0) * seconds
        self.summed_s[:] += seconds

    def _close_block(self, window: Window) -> Floats:
        """Each run's mean over its GPUs."""
        means = self.sums / np.where(self.summed_s >= _BLOCK_S / 3, self.summed_s, np.nan)
        self.sums[:] = self.summed_s[:] = 0
        observed = np.array([group_mean(each, window.placement.peers) for each in means.T]).T
        end_ms = window.end_ms // (1000 * _BLOCK_S) * 1000 * _BLOCK_S
        before_ms = window.previous_end_ms // (1000 * _BLOCK_S) * 1000 * _BLOCK_S
        for quantity in SEASONAL:
            write_ring(self._ring(quantity), 1000 * _BLOCK_S, before_ms, end_ms, observed[:, quantity])
        return observed

    def _ring(self, quantity: int) -> Floats:
        return self.past[:, quantity * _BLOCKS_KEPT : (quantity + 1) * _BLOCKS_KEPT]

    def _compare(
        self, window: Window, settings: GpuSettings, baselines: Baselines, observed: Floats
    ) -> _Shift:
        # Baselines outlive their workloads by weeks, so most are not in use.
        used, owners = np.unique(window.placement.baseline, return_inverse=True)
        hourly, all_day = (
            Band(*(each[owners] for each in band))
            for band in (
                hourly_band(baselines, used, window.end_ms - 1),
                all_day_band(baselines, used, _STEADY_AFTER_S),
            )
        )
        by_hour = ~np.isnan(hourly.expected)
        expected, low, high, deviation = (
            np.where(by_hour, *pair) for pair in zip(hourly, all_day, strict=True)
        )
        least = np.minimum(settings.min_shift[:, None] * _SHIFT_FACTOR, 0.9)
        margin = np.maximum(settings.deviations[:, None] * deviation, _LEAST_CHANGE)
        outside = (observed < np.minimum(low - margin, low * (1 - least))) | (
            observed > np.maximum(high + margin, high / (1 - least))
        )
        gradual = np.abs(observed - self.recent) < _SUDDEN * least * self.recent
        outside &= by_hour | ((deviation <= _STEADY_DEVIATION * expected) & ~gradual)
        return _Shift(observed, expected, outside, by_hour)

    def _is_certain(self, window: Window, baselines: Baselines, shift: _Shift) -> Bools:
        placed = window.placement
        ranks = window.run_sizes
        floor_pct = np.where(ranks > 1, _SATURATED_RANKS_PCT, _SATURATED_PCT)
        saturated = (shift.expected[:, Quantity.utilization_pct] >= floor_pct) & ~placed.serving
        fallen = (shift.outside & (shift.observed < shift.expected)).any(axis=1)
        known = (
            ~np.isnan(self.recent).all(axis=1)
            | (baselines.past_runs(placed.baseline) >= _KNOWN_AFTER_RUNS)
            | (days_seen(baselines)[placed.baseline] >= 1)
        )
        certain: Bools = any_in_row(shift.outside & shift.by_hour) | (saturated & fallen & known)
        certain &= ~placed.interactive & (placed.sharers == 1)
        return certain

    def _learn(
        self,
        window: Window,
        settings: GpuSettings,
        baselines: Baselines,
        observed: Floats,
        shifted: Bools,
        evaluated: Bools,
    ) -> Bools:
        """Returns the GPUs whose workload has been shifted for so long that it starts afresh."""
        owners, seconds = window.placement.baseline, np.full(self.capacity, float(_BLOCK_S))
        baselines.learn(SEASONAL, owners, observed.T, seconds, ~shifted)
        for quantity in SEASONAL:
            baselines.learn_hour(quantity, window, observed[:, quantity], seconds, ~shifted)
        moved = np.where(
            np.isnan(self.recent), observed, self.recent + _RECENT_WEIGHT * (observed - self.recent)
        )
        np.copyto(self.recent, moved, where=~shifted[:, None] & ~np.isnan(moved), casting="same_kind")

        # It is counted by workload, or a job of short runs would be news every time.
        means, mostly = baselines.all_day, 2 * group_count(shifted, owners) > group_count(evaluated, owners)
        shifted_s = np.maximum(
            means.mean[owners, Quantity.shifted_s] + _BLOCK_S * np.where(mostly, 1, -_FORGIVING), 0
        )
        means.mean[owners[evaluated], Quantity.shifted_s] = shifted_s[evaluated]
        means.learned_s[owners[evaluated], Quantity.shifted_s] = shifted_s[evaluated]
        adopted: Bools = evaluated & (shifted_s >= settings.adopt_after_s)
        if np.count_nonzero(adopted):
            baselines.forget_load(np.unique(owners[adopted]))
            self.recent[adopted] = np.nan
        return adopted

    def _explain(self, window: Window, shift: _Shift, case: Case) -> Explanation:
        slot = int(case.slots[0])
        quantity = SEASONAL[int(shift.outside[slot].argmax())]
        (name, unit), by_hour = _NAMES[quantity], shift.by_hour[slot, quantity]
        observed, expected = case.mean(quantity.name, slot), case.mean(f"usual_{quantity.name}", slot)
        has_risen = shift.observed[slot, quantity] > shift.expected[slot, quantity]
        is_service = window.placement.serving[slot]
        signal = name if quantity > Quantity.power_w else name.lower()
        rescheduled = np.isnan(self.recent[slot]).all()
        if rescheduled:
            action = (
                "Compare this placement with the last: the nodes, their links, the storage and the image."
            )
        elif has_risen and is_service:
            action = "Look for a surge in traffic or a retry loop, and add replicas if it is real."
        elif has_risen:
            action = "Look for more work than usual, a retry loop or another process on its GPUs."
        elif is_service:
            action = "Check whether its requests still reach it, and what was last deployed."
        elif quantity <= Quantity.power_w or len(case.members) == 1:
            action = (
                "Check what feeds it (storage, the data loader or its requests), and what was last deployed."
            )
        else:
            action = "Check whether NCCL has fallen back to a slower path (`NCCL_DEBUG=INFO`)."
        return Explanation(
            summary=f"{name} of {case.job} has averaged {observed:,.0f}{unit} for {duration(case.lasted_s)}, "
            f"against its usual {expected:,.0f}{unit}{' at that time of day' if by_hour else ''}"
            f"{f', ever since it was rescheduled to {case.names}' if rescheduled else ''}.",
            action=action,
            blame="application",
            reference=f"this workload's usual {'for this hour of such a day' if by_hour else 'over the day'}",
            cause=f"{signal} {'up' if has_risen else 'down'}",
            facts={quantity.name: observed, f"usual_{quantity.name}": expected},
            evidence=[window.series(name, unit.strip(), self._ring(quantity), case.slots, _BLOCK_S)],
        )
