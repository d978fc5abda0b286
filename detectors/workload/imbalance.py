"""Ranks of a run, or replicas of a service, carry unequal load.

A straggler may be the idlest rank, starved while the others spin in a collective, or the busiest,
while the others wait. So the gap counts in both directions, and the odd one out gets the blame.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, Ints, any_in_row, where_true
from detectors.arrays.groups import (
    GroupStats,
    group_count,
    in_groups_with,
    is_below_highest,
    share_of_job_loss,
    upper_median_in,
)
from detectors.baselines.table import Baselines
from detectors.causes import (
    BROKEN_RUN,
    Pair,
    set_off_or_on_it,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Fraction, Percent, Seconds
from detectors.verdicts import (
    INFO,
    NO_GPUS,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.ranks import FROZEN_AFTER_S, Barriers
from schemas.cross_check import believable_power_w
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.incidents import Incident, Severity
from schemas.text import duration

_SMOOTHING_S = 150
# Below this nobody is under load, so nobody is being held back.
_LOADED_PCT, _LOADED_SM_PCT = 50, 20
# Replicas follow their own traffic, so they must be twice as far apart, and one twice as busy as the other.
_REPLICA_GAP_FACTOR = _REPLICA_RATIO = 2
# Their requests come in bursts, which one window can't average out.
_REPLICA_SMOOTHING_S = 120
# A rank that kept pace for this long and then fell out of step has changed. One that never did may
# be a pipeline stage that was designed so.
_EVEN_AFTER_S, _EVEN_WITH_MOST_AFTER_S = 180, 60
# Once it has kept pace, this much of the least gap is already no accident of design.
_GAP_IF_CHANGED = 0.75
# Runs of no class are replicas once they have shared a load that isn't simply all that the GPU can do.
_REPLICA_AFTER_S, _SATURATED_PCT = 900, 90
# In reinforcement learning one part of a job rests while the other works, for minutes at a time.
_TURN_S, _LOADED_MIB = 60, 2048
# A guess about either waits this many times as long.
_CLASSLESS_WAIT_FACTOR, _TURN_WAIT_FACTOR = 2, 3
# A run that has paused shows nothing either way, so it clears at this part of the normal pace.
_UNLOADED_PACE = 0.25
# A lower clock explains lower power, and is the throttling detector's to report.
_SLOW_CLOCK = 0.92
_ALIKE_MEANS = 0.1
_IN_STEP, _STANDS_OUT_TIMES = 0.6, 3


class _Signal(NamedTuple):
    metric: str
    name: str
    unit: str
    shown: str


# In order of preference. SM activity sees through a rank that spins at 100% utilisation.
_SIGNALS = (
    _Signal("sm_activity_pct", "SM activity", "%", "{:.0f}% SM activity"),
    _Signal("utilization_pct", "Utilisation", "%", "{:.0f}% utilisation"),
    _Signal("power_w", "Power", "W", "{:.0f} W"),
)
_SM_ACTIVITY, _UTILIZATION, _POWER = range(len(_SIGNALS))


@dataclass(frozen=True)
class _Gaps:
    groups: Ints
    replica: Bools
    own: Floats
    reference: Floats
    lasting: Bools
    unused: Bools
    compared: Bools


class ImbalanceSettings(DetectorSettings, frozen=True):
    min_gap_pct: Percent = 15.0
    """The least gap: in points of utilisation, or as a share of SM activity."""
    min_power_gap: Fraction = 0.20
    """The least gap in power."""
    min_replica_speed: Fraction = 0.6
    """The share of its peers' speed at which a replica is slow, by [its own counters](progress.md)."""
    hold_s: Seconds = 300
    """How long the smoothed gap must last."""
    clear_s: Seconds = 300
    """How long it must be gone."""


class Imbalance(WindowDetector):
    kind = "imbalance"
    settings = ImbalanceSettings
    noun = "an imbalance"
    first_command = "{sample_processes}"
    causes = (
        BROKEN_RUN
        | dict.fromkeys(("link_errors", "throttling"), set_off_or_on_it)
        | {"hang": Pair.same_run, "crash_loop": Pair.same_workload}
    )
    precedence = 130
    is_side_effect = True
    needs = (("utilization_pct",),)
    also_reads = ("sm_activity_pct", "power_w", "sm_clock_mhz")

    # Gaps are in units of their threshold, so that 1 is the least that matters.
    mean_gap = Column(np.float32, 0, len(_SIGNALS))
    mean_square_gap = Column(np.float32, 0, len(_SIGNALS))
    load_pct = Column(np.float32, np.nan)
    # How much longer it has kept pace than it has been out of step by design.
    even_s = Column(np.float32)
    throttled_ms = Column(np.float64, np.nan)
    uneven_since_ms = Column(np.float64, np.nan)
    # How long it has worked while others of its run did nothing, and the reverse.
    alone_s = Column(np.float32)
    unused_s = Column(np.float32)
    # How long it has had the same partial load as other runs of its workload.
    alike_s = Column(np.float32)

    def recall(self, slots: list[int], incident: Incident) -> None:
        # A narrow gap counts only in a run that once kept pace, or among replicas that once were alike.
        if incident.severity is not Severity.INFO:
            self.even_s[slots] = _EVEN_AFTER_S
        if incident.cause == "uneven traffic":
            self.alike_s[slots] = _REPLICA_AFTER_S

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, placed = window.readings, window.placement
        # With no class to say so, single GPUs of one workload may prove to be replicas.
        classless = placed.named & (placed.class_baseline < 0) & (window.run_sizes == 1)
        replica = placed.serving | classless
        groups, load_pct = placed.peers, now.utilization_pct
        self._smooth_load(window)
        if np.count_nonzero(replica):
            groups = np.where(replica, placed.baseline + self.capacity, groups)
            load_pct = np.where(replica, self.load_pct + 0 * load_pct, load_pct)
        everyone = GroupStats(load_pct, groups)
        compared = (everyone.size > 1) & ~np.isnan(now.utilization_pct) & ~window.of(Barriers).waiting
        loaded = compared & (everyone.highest >= _LOADED_PCT)
        if has_unused := np.count_nonzero(unused := loaded & now.idle):
            unused &= ~replica | (load_pct <= IDLE_UTILIZATION_PCT)

        own = np.array([now.sm_activity_pct, load_pct, _live_power_w(window, groups)]).T
        # Unused GPUs are left out of the reference, or the one GPU that works would look like the odd one.
        known = None if has_unused else everyone
        reference = np.array(
            [
                _peer_reference(values, groups, unused, known if number == _UTILIZATION else None)
                for number, values in enumerate(own.T)
            ]
        ).T
        gap = _gaps(settings, replica, own, reference)
        self._excuse_slow_ranks(window, groups, gap)
        traffic_bound = (
            (everyone.size > 2) & (load_pct > IDLE_UTILIZATION_PCT) & (everyone.median < _SATURATED_PCT)
        )
        self.alike_s[:] += now.covered_s * (compared & traffic_bound & (np.abs(gap[:, _UTILIZATION]) < 0.5))
        unproven = classless & (self.alike_s < _REPLICA_AFTER_S)
        taking_turns, might_take_turns = self._turns(window, groups, everyone.size, unused & ~replica)
        np.copyto(gap, 0, where=(~loaded | unproven | taking_turns)[:, None])
        # Two roles with noisy loads meet now and then, which over hours would add up to keeping pace.
        even = loaded & (np.maximum(_widest(gap), _widest(self.mean_gap)) < 0.5)
        self.even_s[:] += now.covered_s * even
        gap /= np.where((self.even_s >= _EVEN_AFTER_S) & ~replica, _GAP_IF_CHANGED, 1)[:, None]
        lasting = self._smooth(gap, now.covered_s * compared) & loaded[:, None]
        suspect = any_in_row(lasting)
        widest = _widest(gap)

        np.fmin(self.uneven_since_ms, now.first_ms, out=self.uneven_since_ms)
        self.uneven_since_ms[widest < 1] = np.nan
        if self.is_quiet(suspect):
            return None

        in_step = compared & (_widest(self.mean_gap) < _IN_STEP)
        has_majority = 2 * group_count(in_step, groups) > everyone.size
        # Two groups that have never agreed are more likely two roles, or two jobs guessed to be one.
        wide = (np.abs(self.mean_gap[:, _UTILIZATION]) >= 2) & (
            has_majority | (placed.named & (everyone.size == 2))
        )
        changed = self.even_s >= np.where(has_majority, _EVEN_WITH_MOST_AFTER_S, _EVEN_AFTER_S)
        severity = np.where(wide | unused | replica | changed, WARNING, INFO)
        # A guessed run may be unrelated jobs. GPUs that have kept pace with most of it are no such accident.
        # Two that were both merely at full load may well be, unless one then falls far behind and works on.
        far_behind = (np.abs(self.mean_gap[:, _UTILIZATION]) >= 2) & ~(group_count(unused, groups) > 0)
        doubtful = ~placed.named & ~np.where(has_majority, changed | ~unused, changed & far_behind)
        # One busy replica among quiet ones may just be packing; a quiet one among busy ones is left out.
        severity[replica & unused & (everyone.lower_median < _LOADED_PCT)] = INFO
        self.even_s[:] -= 2 * now.covered_s * (suspect & (severity == INFO))
        np.maximum(self.even_s, -_EVEN_AFTER_S, out=self.even_s)
        gaps = _Gaps(groups, replica, own, reference, lasting, unused, compared)
        levels = verdict_levels(suspect & ~doubtful, severity, compared & (widest < 1))
        hold_s = settings.hold_s * np.where(
            might_take_turns, _TURN_WAIT_FACTOR, np.where(classless, _CLASSLESS_WAIT_FACTOR, 1)
        )
        # Slowdown that comes in cycles takes longer to confirm, and it is the better explanation.
        hold_s = np.where(window.end_ms - self.throttled_ms < 1000 * hold_s, 2 * hold_s, hold_s)
        policy = PendingPolicy(
            hold_s, settings.clear_s, info_s=np.where(classless, hold_s, settings.hold_s), needs_samples=True
        )
        explain = partial(self._explain, window, gaps)
        covered_s = now.covered_s * np.where(loaded, 1, _UNLOADED_PACE)
        figures = {signal.metric: getattr(now, signal.metric) for signal in _SIGNALS}
        figures |= {f"reference_{each.metric}": reference[:, at] for at, each in enumerate(_SIGNALS)}
        return Verdicts(levels, covered_s, policy, explain, self._loss(window, gaps), figures=figures)

    def _excuse_slow_ranks(self, window: Window, groups: Ints, gap: Floats) -> None:
        """Takes away the gap in power where a lower clock explains it."""
        clock_mhz = window.readings.busy_clock_mhz
        if not len(slots := in_groups_with(is_below_highest(clock_mhz, groups, _SLOW_CLOCK), groups)):
            return
        slow = clock_mhz < _SLOW_CLOCK * upper_median_in(slots, clock_mhz, groups)
        self.throttled_ms[group_count(slow & (gap[:, _POWER] < -0.5), groups) > 0] = window.end_ms
        # The rank that the others wait for sags at its power cap, and that is the very one to find.
        gap[:, _POWER][group_count(slow & (gap[:, _POWER] < 0), groups) > 0] = 0

    def _smooth_load(self, window: Window) -> None:
        now = window.readings
        weight = np.minimum(now.covered_s / _REPLICA_SMOOTHING_S, 1)
        moved = self.load_pct + weight * (now.utilization_pct - self.load_pct)
        self.load_pct[:] = np.where(np.isnan(moved), np.fmax(self.load_pct, now.utilization_pct), moved)

    def _turns(self, window: Window, groups: Ints, ranks: Ints, unused: Bools) -> tuple[Bools, Bools]:
        """Runs whose parts have been seen to work in turn, and those with a part at rest that yet might."""
        if not np.count_nonzero(unused):
            return unused, unused
        now, resting = window.readings, group_count(unused, groups)
        self.unused_s[:] += now.covered_s * unused
        self.alone_s[:] += now.covered_s * (now.working & (resting > 0) & (4 * resting >= ranks))
        both = np.minimum(self.unused_s, self.alone_s) >= _TURN_S
        # One that holds no memory has no turn coming, and one rank of many is no part.
        ready = group_count(unused & ~(now.memory_peak_mib < _LOADED_MIB), groups)
        is_part = (4 * ready >= ranks) & ((ready > 1) | (ranks == 2))
        return (resting > 0) & (2 * group_count(both, groups) > ranks), is_part

    def _smooth(self, gap: Floats, covered_s: Floats) -> Bools:
        """Whether each gap is large, steadier than its own noise, and still there now."""
        weight = (1 - np.exp(-np.minimum(covered_s, _SMOOTHING_S / 2) / _SMOOTHING_S))[:, None]
        self.mean_gap[:] += weight * (gap - self.mean_gap)
        self.mean_square_gap[:] += weight * (gap**2 - self.mean_square_gap)
        lasting: Bools = np.abs(self.mean_gap) >= 0.8
        if np.count_nonzero(lasting):
            lasting &= (2 * self.mean_gap**2 >= self.mean_square_gap) & (gap * np.sign(self.mean_gap) >= 1)
        return lasting

    def _loss(self, window: Window, gaps: _Gaps) -> Floats:
        suspect = any_in_row(gaps.lasting)
        if not np.count_nonzero(suspect):
            return np.zeros(self.capacity)
        preferred = np.arange(self.capacity), gaps.lasting.argmax(axis=1)
        own, peers = gaps.own[preferred], gaps.reference[preferred]
        slowdown = 1 - np.minimum(own, peers) / np.maximum(np.maximum(own, peers), 1)
        alone = gaps.unused | gaps.replica
        job_loss = share_of_job_loss(slowdown, suspect & ~alone, window.placement.run)
        return np.where(alone, np.where(own < peers, slowdown, 0), job_loss)

    def _stands_out(self, gaps: _Gaps, group: Ints) -> bool:
        """Ranks that differ a little among themselves still show up one that is far from them all."""
        apart = _widest(self.mean_gap[group])
        near = gaps.compared[group] & (apart < max(_IN_STEP, apart.max() / _STANDS_OUT_TIMES))
        return bool(2 * np.count_nonzero(near) > np.count_nonzero(~np.isnan(gaps.own[group, _UTILIZATION])))

    def _explain(self, window: Window, gaps: _Gaps, case: Case) -> Explanation:
        slot, _ = case.worst(_widest(self.mean_gap[case.slots]))
        group = where_true(gaps.groups == gaps.groups[slot])
        peers = np.setdiff1d(group, case.slots)
        number = int(gaps.lasting[slot].argmax())
        metric, name, unit, shown = _SIGNALS[number]
        ring, means = getattr(window.history, metric), case.means(metric)
        unused, suspects = bool(gaps.unused[case.slots].all()), case.slots
        case, others = case.split(slot, unused | (case.distances(means, slot) <= _ALIKE_MEANS * means[slot]))
        own, reference = case.mean(metric), case.mean(f"reference_{metric}")
        # With no majority to stand against, the gap is real but either side could be the fault.
        names_culprit = unused or bool(gaps.replica[slot]) or self._stands_out(gaps, group)

        reading = f"{shown.format(own)} against {reference:.0f}{unit if unit == '%' else f' {unit}'}"
        subject, lasted = f"{case.names} {case.verb('has', 'have')}", duration(case.lasted_s)
        also = case.also("idle" if unused else "out of step", others)
        if gaps.replica[slot]:
            cause = "uneven traffic"
            summary = f"{subject} run at {reading} on the other replicas of {case.job} for {lasted}{also}."
            action = "Check the load balancer's weights, sticky sessions and this replica's readiness."
        elif unused:
            cause = "unused GPUs"
            rest = shown.format(reference)
            summary = (
                f"{subject} done nothing for {lasted} while the rest of {case.job} has run at {rest}{also}."
            )
            action = (
                "Check that the job starts one process per GPU and that none is stuck (`py-spy dump`), "
                "or request fewer GPUs."
            )
        elif names_culprit:
            cause = "straggler"
            summary = (
                f"{subject} run at {reading} on the other ranks for {lasted}, which sets the pace for "
                f"{case.whole_job()}{also}."
            )
            action = (
                "The others wait for this rank: check for a larger shard or another process on its GPU."
                if own > reference
                else "This rank is starved: check its data loader, CPU pinning, storage and links."
            )
        else:
            cause = "uneven split"
            low, high = (float(pick([reference, *means[suspects]])) for pick in (np.nanmin, np.nanmax))
            summary = (
                f"The GPUs of {case.job} have run between {low:.0f} and {shown.format(high)} for {lasted}, "
                "with no majority to show which side is at fault."
            )
            action = "Compare step times by rank, and rebalance the layers or the data between them."
        evidence = [window.series(name, unit, ring, np.array([slot]))]
        if len(peers):
            evidence.append(window.series(f"{name} of its peers", unit, ring, peers))
        return Explanation(
            summary,
            action,
            "application",
            f"the median of the other {'replicas' if gaps.replica[slot] else 'ranks'}",
            cause,
            {metric: own, f"reference_{metric}": reference},
            evidence,
            int(self.uneven_since_ms[slot]),
            culprits=None if names_culprit else NO_GPUS,
            blocks_job=not (unused or gaps.replica[slot]),
        )


def _live_power_w(window: Window, groups: Ints) -> Floats:
    """Leaves out a reading that is impossible, or that has frozen while its peers' move."""
    power_w = believable_power_w(window.readings.power_w, window.power_limit_w)
    if not np.count_nonzero(steady := window.has_steady_power(FROZEN_AFTER_S)):
        return power_w
    return np.where(steady & (group_count(~steady & ~np.isnan(power_w), groups) > 0), np.nan, power_w)


def _widest(gap: Floats) -> Floats:
    widest: Floats = np.maximum.reduce(np.abs(gap), axis=1)
    return widest


def _gaps(settings: GpuSettings, replica: Bools, own: Floats, reference: Floats) -> Floats:
    apart, higher = own - reference, np.maximum(own, reference)
    gap, least_pct = apart / np.maximum(higher, 1), settings.min_gap_pct
    # SM activity tops out wherever the kernels put it, so its gap is a share of the higher side.
    gap[:, _SM_ACTIVITY] *= (higher[:, _SM_ACTIVITY] >= _LOADED_SM_PCT) * 100 / least_pct
    gap[:, _POWER] /= settings.min_power_gap
    if np.count_nonzero(replica):
        lower_pct = np.minimum(own[:, _UTILIZATION], reference[:, _UTILIZATION])
        replica_pct = np.maximum(_REPLICA_GAP_FACTOR * least_pct, (_REPLICA_RATIO - 1) * lower_pct)
        least_pct = np.where(replica, replica_pct, least_pct)
        gap *= ~replica[:, None]
    gap[:, _UTILIZATION] = apart[:, _UTILIZATION] / least_pct
    np.copyto(gap, 0, where=np.isnan(gap))
    return gap


def _peer_reference(values: Floats, groups: Ints, left_out: Bools, stats: GroupStats | None) -> Floats:
    """The group's median, or the other GPU's value in a group of two. `stats` spares finding them again."""
    if not np.count_nonzero(values == values):
        return values
    stats = stats or GroupStats(np.where(left_out, np.nan, values), groups)
    median = stats.median
    return np.where((stats.size == 2) & ~left_out, 2 * median - values, median)
