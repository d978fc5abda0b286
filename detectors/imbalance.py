"""Ranks of a run, or replicas of a service, carry unequal load.

A straggler may be the idlest rank, starved while the others spin in a collective, or the busiest,
while the others wait. So the gap counts in both directions, and the odd one out gets the blame.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from detectors.base import (
    INFO,
    WARNING,
    Case,
    Detector,
    Finding,
    HoldPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.baselines import Baselines
from detectors.columns import Bools, Column, Floats, Ints
from detectors.groups import group_count, group_stats, share_of_job_loss
from detectors.settings import ImbalanceSettings
from detectors.window import Window
from schemas.text import counted, duration

_SMOOTHING_S = 150
# Below this nobody is under load, so nobody is being held back.
_LOADED_PCT = 50
# Replicas follow their own traffic, so they must be further apart, with one side close to full.
_REPLICA_GAP_FACTOR = 2.5
_REPLICA_LOADED_PCT = 70
# A rank that kept pace for this long and then fell out of step has changed. One that never did may
# be a pipeline stage that was designed so.
_EVEN_AFTER_S = 180
# A lower clock explains lower power, and is the throttling detector's to report.
_SLOW_CLOCK = 0.92
# The columns of the two signals.
_UTILIZATION, _POWER = 0, 1


@dataclass(frozen=True)
class _Gaps:
    groups: Ints
    reference: Floats
    lasting: Bools
    unused: Bools
    has_majority: Bools


class Imbalance(Detector):
    kind = "imbalance"
    needs = ("utilization_pct",)

    # Gaps are in units of their threshold, so that 1 is the least that matters.
    mean_gap = Column(np.float32, 0, 2)
    mean_square_gap = Column(np.float32, 0, 2)
    even_s = Column(np.float32)
    uneven_since_ms = Column(np.float64, np.nan)

    def __init__(self, settings: ImbalanceSettings) -> None:
        super().__init__()
        self.settings = settings
        self.policy = HoldPolicy(settings.hold_s, settings.hold_s, settings.clear_s)

    def judge(self, window: Window, baselines: Baselines) -> Verdicts:
        now, placed = window.readings, window.placement
        groups = np.where(placed.serving, placed.baseline + self.capacity, placed.peers)
        everyone = group_stats(now.utilization_pct, groups)
        compared = (everyone.size > 1) & ~np.isnan(now.utilization_pct)
        loaded = compared & (everyone.highest >= np.where(placed.serving, _REPLICA_LOADED_PCT, _LOADED_PCT))
        unused = loaded & now.idle

        reference, gap = self._gaps(window, groups, unused)
        gap[~loaded] = 0
        lasting = self._smooth(gap, np.where(compared, now.covered_s, 0)) & loaded[:, None]
        suspect = lasting[:, _UTILIZATION] | lasting[:, _POWER]
        widest = np.abs(gap).max(axis=1)
        even = loaded & (widest < 0.5)
        self.even_s[even] += now.covered_s[even]

        np.fmin(self.uneven_since_ms, now.first_ms, out=self.uneven_since_ms)
        self.uneven_since_ms[widest < 1] = np.nan

        in_step = compared & (np.abs(self.mean_gap).max(axis=1) < 0.6)
        has_majority = 2 * group_count(in_step, groups) > everyone.size
        # GPUs that were only guessed to be one run, and have never agreed, are more likely separate jobs.
        wide = (np.abs(self.mean_gap[:, _UTILIZATION]) >= 2) & (placed.named | has_majority)
        severity = np.where(wide | unused | placed.serving | (self.even_s >= _EVEN_AFTER_S), WARNING, INFO)
        # One busy replica among quiet ones may just be packing; a quiet one among busy ones is left out.
        severity[placed.serving & unused & (everyone.lower_median < _REPLICA_LOADED_PCT)] = INFO
        gaps = _Gaps(groups, reference, lasting, unused, has_majority)
        levels = verdict_levels(suspect, severity, compared & (widest < 1))
        return Verdicts(levels, now.covered_s, self._loss(window, gaps), partial(self._explain, window, gaps))

    def _gaps(self, window: Window, groups: Ints, unused: Bools) -> tuple[Floats, Floats]:
        now, serving = window.readings, window.placement.serving
        # Unused GPUs are left out of the reference, or the one GPU that works would look like the odd one.
        utilization_pct = _peer_reference(now.utilization_pct, groups, unused)
        power_w = _peer_reference(now.power_w, groups, unused)
        slow = now.busy_clock_mhz < _SLOW_CLOCK * group_stats(now.busy_clock_mhz, groups).upper_median
        threshold_pct = self.settings.min_gap_pct * np.where(serving, _REPLICA_GAP_FACTOR, 1)
        power_gap = (now.power_w - power_w) / np.maximum(np.maximum(now.power_w, power_w), 1)
        power_gap[serving | (group_count(slow, groups) > 0)] = 0
        gap = np.stack(
            [
                (now.utilization_pct - utilization_pct) / threshold_pct,
                power_gap / self.settings.min_power_gap,
            ],
            axis=1,
        )
        gap[np.isnan(gap)] = 0
        return np.stack([utilization_pct, power_w], axis=1), gap

    def _smooth(self, gap: Floats, covered_s: Floats) -> Bools:
        """Whether each gap is large, steadier than its own noise, and still there now."""
        weight = (1 - np.exp(-np.minimum(covered_s, _SMOOTHING_S / 2) / _SMOOTHING_S))[:, None]
        self.mean_gap[:] += weight * (gap - self.mean_gap)
        self.mean_square_gap[:] += weight * (gap**2 - self.mean_square_gap)
        steady = 2 * self.mean_gap**2 >= self.mean_square_gap
        lasting: Bools = steady & (np.abs(self.mean_gap) >= 0.8) & (gap * np.sign(self.mean_gap) >= 1)
        return lasting

    def _loss(self, window: Window, gaps: _Gaps) -> Floats:
        now, suspect = window.readings, gaps.lasting.any(axis=1)
        if not suspect.any():
            return np.zeros(self.capacity)
        by_utilization = gaps.lasting[:, _UTILIZATION]
        own = np.where(by_utilization, now.utilization_pct, now.power_w)
        peers = np.where(by_utilization, gaps.reference[:, _UTILIZATION], gaps.reference[:, _POWER])
        slowdown = 1 - np.minimum(own, peers) / np.maximum(np.maximum(own, peers), 1)
        alone = gaps.unused | window.placement.serving
        job_loss = share_of_job_loss(slowdown, suspect & ~alone, window.placement.run)
        return np.where(alone, np.where(own < peers, slowdown, 0), job_loss)

    def _explain(self, window: Window, gaps: _Gaps, case: Case) -> Finding:
        now = window.readings
        slot, _ = case.worst(np.abs(self.mean_gap).max(axis=1))
        group = np.flatnonzero(gaps.groups == gaps.groups[slot])
        peers = np.setdiff1d(group, case.slots)
        if gaps.lasting[slot, _UTILIZATION]:
            signal, name, unit, values, ring = (
                _UTILIZATION,
                "Utilisation",
                "%",
                now.utilization_pct,
                window.history.utilization_pct,
            )
        else:
            signal, name, unit, values, ring = _POWER, "Power", "W", now.power_w, window.history.power_w
        own, reference = values[slot], gaps.reference[slot, signal]
        unused = bool(gaps.unused[case.slots].all())
        # With no majority to stand against, the gap is real but either side could be the fault.
        names_culprit = unused or bool(gaps.has_majority[slot] or window.placement.serving[slot])

        shown = "{:.0f}% utilisation" if signal == _UTILIZATION else "{:.0f} W"
        reading = f"{shown.format(own)} against {shown.format(reference).removesuffix(' utilisation')}"
        subject, lasted = f"{case.names} {case.verb('has', 'have')}", duration(case.held_s)
        if window.placement.serving[slot]:
            cause = "uneven traffic"
            summary = f"{subject} run at {reading} on the other replicas of {case.job} for {lasted}."
            action = "Check the load balancer's weights, sticky sessions and this replica's readiness."
        elif unused:
            cause = "unused GPUs"
            summary = (
                f"{subject} done nothing for {lasted} while the rest of {case.job} runs at {reference:.0f}%."
            )
            action = (
                "Check that the job starts one process per GPU and that none is stuck (`py-spy dump`), "
                "or request fewer GPUs."
            )
        elif names_culprit:
            cause = "straggler"
            summary = (
                f"{subject} run at {reading} on the other ranks for {lasted}, which sets the pace for all "
                f"{counted(len(case.run_slots), 'GPU')} of {case.job}."
            )
            action = (
                "The others wait for this rank: check for a larger shard or another process on its GPU."
                if own > reference
                else "This rank is starved: check its data loader, CPU pinning, storage and links."
            )
        else:
            cause = "uneven split"
            low, high = np.nanmin(values[group]), np.nanmax(values[group])
            summary = (
                f"The GPUs of {case.job} have run between {low:.0f} and {shown.format(high)} for {lasted}, "
                "with no majority to show which side is at fault."
            )
            action = "Compare step times by rank, and rebalance the layers or the data between them."
        evidence = [window.series(name, unit, ring, np.array([slot]))]
        if len(peers):
            evidence.append(window.series(f"Peers' {name.lower()}", unit, ring, peers))
        key = "utilization_pct" if signal == _UTILIZATION else "power_w"
        facts = {key: own, f"reference_{key}": reference}
        return Finding(
            summary,
            action,
            "application",
            cause,
            facts,
            evidence,
            int(self.uneven_since_ms[slot]),
            names_culprit,
        )


def _peer_reference(values: Floats, groups: Ints, left_out: Bools) -> Floats:
    """The group's median, or the other GPU's value in a group of two."""
    stats = group_stats(np.where(left_out, np.nan, values), groups)
    return np.where((stats.size == 2) & ~left_out, 2 * stats.median - values, stats.median)
