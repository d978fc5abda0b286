"""A busy GPU's clock is low, against the job's other GPUs, its baseline or the device's top clock."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, Ints
from detectors.arrays.groups import GroupStats, in_groups_with, share_of_job_loss, upper_median_in
from detectors.arrays.period_sums import Weighted
from detectors.baselines.table import WHEN_BUSY, Baselines, Quantity
from detectors.causes import (
    broke_gpu,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.hardware.clock_limits import (
    CAUSES,
    FULL_LOAD_PCT,
    HALVED,
    LOCKED_AFTER_S,
    POWER_TOLERANCE,
    REASON_SHARE,
    WORKING_CLOCK_MHZ,
    explain_cause,
    find_causes,
    has_frozen_power,
    if_known,
    is_at_power_limit,
    is_cool,
    is_hot,
    is_stuck,
)
from detectors.hardware.cut_short import CutShortDetector
from detectors.hardware.overheating import HEAT
from detectors.settings import DetectorSettings, Fraction, Seconds
from detectors.verdicts import (
    CRITICAL,
    INFO,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.workload.ranks import Barriers
from schemas.incidents import Incident
from schemas.text import duration

# Healthy GPUs at their power cap differ by up to 9% in clock, and single windows by a few more.
_SILICON_MARGIN = 0.03
# No healthy spread in clock comes near this, whatever the power.
_BEYOND_DOUBT = 0.25
# A window with only a blip of work, as while compiling, says little and costs less.
_MIN_BUSY_SHARE = 0.25
# Thermal slowdown comes in cycles, and must add up even if it is on for only half the time.
_CLEAR_WEIGHT = 0.6
# Within this, one sentence holds for two slow GPUs.
_SAME_SHORTFALL = 0.05
_MOSTLY_BUSY = 0.9
_PEERS = "its peers'"


class _Comparison(NamedTuple):
    """Each GPU against one reference."""

    phrase: str
    clock_mhz: Floats
    power_w: Floats
    shortfall: Floats
    suspect: Bools
    limit_cut: Bools


class ThrottlingSettings(DetectorSettings, frozen=True):
    min_shortfall: Fraction = 0.10
    """The least loss of clock that counts."""
    critical_shortfall: Fraction = 0.40
    """The loss from which it is critical."""
    hold_s: Seconds = 300
    """How long it must last."""
    clear_s: Seconds = 300
    """How long it must be gone."""
    adopt_after_s: Seconds = 6 * 3600
    """When a lower clock that only history objects to starts to become the normal, unless the GPU is hot."""


class Throttling(CutShortDetector):
    kind = "throttling"
    settings = ThrottlingSettings
    noun = "throttling"
    can_stop_a_run = False
    first_command = "{read_clock_reasons}"
    causes = {
        "overheating": lambda pair: pair.same_node() and pair.symptom.cause in ("thermal", "unknown"),
        "xid": broke_gpu,
    }
    precedence = 80
    finds_hardware_faults = True
    faults_by = "gpu"
    needs = (("utilization_pct",), ("sm_clock_mhz", "clock_reasons"))
    learns = True
    also_reads = ("power_w", "power_limit_w", "temperature_c")

    top_clock_mhz = Column(np.float32, np.nan)
    steady_clock_mhz = Column(np.float32, np.nan)
    steady_s = Column(np.float32)
    # A clock that is set before a run is policy. One that is set in the middle of it is news.
    ran_free = Column(np.bool_)
    # With no baseline learned, a working clock is all that can show such a GPU to have recovered.
    was_stuck = Column(np.bool_)
    below_baseline_s = Column(np.float32)
    # How long it has worked in hardware slowdown, and whether it has ever worked without.
    slowdown_s = Column(np.float32)
    was_sound = Column(np.bool_)

    _last_verdicts: Verdicts | None = None

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable | None:
        if incident.cause == "unknown":
            # Nothing says that such GPUs have anything in common, unless they share a node.
            return cls.kind, incident.nodes
        return HEAT if incident.cause == "thermal" else super().group_key(incident)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        if not self._has_ended:
            self._last_verdicts = self._evaluate(window, settings, baselines)
            return self._last_verdicts
        assert self._last_verdicts
        last, cut_short = self._last_verdicts, self._cut_short()
        policy = last.policy._replace(
            hold_s=np.where(cut_short, 0, settings.hold_s), needs_samples=~cut_short
        )
        return replace(last, covered_s=np.zeros(self.capacity), policy=policy)

    def _cut_short(self) -> Bools:
        """The driver's own word on a GPU that has never worked without hardware slowdown is enough."""
        last = self._last_verdicts
        if not (last and self._last_window) or len(last.levels) != self.capacity:
            return np.zeros(self.capacity, np.bool_)
        in_slowdown = self._last_window.window.readings.hardware_slowdown_share >= REASON_SHARE
        is_pending = in_slowdown & (self.slowdown_s < last.policy.hold_s)
        cut_short: Bools = is_pending & (last.levels >= WARNING) & ~self.was_sound
        return cut_short

    def _evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now = window.readings
        self._follow_clock(window)
        flagged = self._follow_reasons(window)
        stuck = is_stuck(window, self.top_clock_mhz, self.steady_s > 0)
        self.was_stuck[stuck] = True
        peers = self._against_peers(window, settings, flagged)
        baseline = self._against_baseline(window, settings, baselines, flagged)
        comparisons, certain = [peers, baseline], peers.suspect | baseline.suspect
        if np.count_nonzero(is_marked := flagged | stuck):
            device = self._against_device(window, settings, flagged & np.isnan(baseline.clock_mhz), stuck)
            comparisons, certain = [*comparisons, device], certain | device.suspect
        healthy = self._learn(window, settings, baselines, baseline, faulty=is_marked | peers.suspect)
        suspect, classes = certain, window.placement.class_baseline
        if np.count_nonzero(classes >= 0):
            comparisons.append(its_class := self._against_class(window, baselines))
            suspect, typical = certain | its_class.suspect, healthy & ~its_class.suspect
            baselines.learn(WHEN_BUSY[:1], classes, now.busy_clock_mhz[None], now.covered_s, typical)
        at_work = (now.busy_share >= _MIN_BUSY_SHARE) & window.allocated
        suspect = suspect & at_work
        if self.is_quiet(suspect):
            return None
        shortfall = np.zeros(self.capacity)
        for each in reversed(comparisons):
            np.fmax(each.shortfall, 0, out=shortfall, where=each.suspect)
        by_reasons_alone = np.isnan(self.steady_clock_mhz) & ~np.isnan(now.hardware_slowdown_share)
        compared = at_work & (~np.isnan(np.fmax(peers.shortfall, baseline.shortfall)) | by_reasons_alone)
        compared |= at_work & self.was_stuck & (now.busy_clock_mhz >= WORKING_CLOCK_MHZ)
        severity = np.where(
            certain, np.where(shortfall >= settings.critical_shortfall, CRITICAL, WARNING), INFO
        )
        loss = np.where(
            window.placement.serving, shortfall, share_of_job_loss(shortfall, suspect, window.placement.run)
        )
        causes = find_causes(
            window,
            stuck & has_frozen_power(window),
            peers.limit_cut | baseline.limit_cut,
            self.steady_s >= LOCKED_AFTER_S,
        )
        return Verdicts(
            verdict_levels(suspect, severity, compared),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s, _CLEAR_WEIGHT, needs_samples=True),
            partial(self._explain, window, settings, comparisons, causes),
            loss * now.busy_share,
            adopted=self.below_baseline_s > settings.adopt_after_s,
            causes=causes,
            figures={
                "clock_mhz": Weighted(now.busy_clock_mhz, now.busy_share),
                "peers_clock_mhz": Weighted(peers.clock_mhz, now.busy_share),
                "power_w": Weighted(now.busy_power_w, now.busy_share),
                "temperature_c": Weighted(now.busy_temperature_c, now.busy_share),
                "busy_pct": 100 * now.busy_share,
            },
        )

    def _follow_reasons(self, window: Window) -> Bools:
        """Returns the GPUs that the driver says it has slowed."""
        if not window.has("clock_reasons"):
            return np.zeros(self.capacity, bool)
        now = window.readings
        self.ran_free[now.set_clock_share == 0] = True
        in_slowdown = now.hardware_slowdown_share >= REASON_SHARE
        self.slowdown_s[:] += now.covered_s * in_slowdown
        self.was_sound[now.hardware_slowdown_share < REASON_SHARE] = True
        if not np.count_nonzero(thermal := now.thermal_share >= REASON_SHARE):
            return in_slowdown
        # Some laptops give the thermal reason whenever they are at their power limit.
        return in_slowdown | (thermal & ~(is_cool(now) & is_at_power_limit(window)))

    def _follow_clock(self, window: Window) -> None:
        now = window.readings
        seen = ~np.isnan(now.highest_clock_mhz)
        same = (now.lowest_clock_mhz == self.steady_clock_mhz) & (
            now.highest_clock_mhz == now.lowest_clock_mhz
        )
        np.copyto(self.steady_s, (self.steady_s + now.covered_s) * same, where=seen)
        np.copyto(self.steady_clock_mhz, now.highest_clock_mhz, where=seen)
        np.fmax(
            self.top_clock_mhz, np.fmax(now.highest_clock_mhz, now.max_sm_clock_mhz), out=self.top_clock_mhz
        )

    def _against_peers(self, window: Window, settings: GpuSettings, flagged: Bools) -> _Comparison:
        now, groups = window.readings, window.placement.peers
        clocks = GroupStats(now.busy_clock_mhz, groups)
        # The upper median still stands on a healthy GPU when half the job is slow.
        clock_mhz = np.where(clocks.size > 1, clocks.upper_median, np.nan)
        shortfall = 1 - now.busy_clock_mhz / clock_mhz
        if not np.count_nonzero(slow := shortfall >= settings.min_shortfall):
            return _Comparison(_PEERS, clock_mhz, np.full(self.capacity, np.nan), shortfall, slow, slow)
        median_of = partial(upper_median_in, in_groups_with(slow, groups), groups=groups)
        power_w = median_of(now.busy_power_w)
        limit_cut = slow & _is_below(now.power_limit_w, median_of(now.power_limit_w))

        # The slowest healthy GPU draws the most power: it is leaky silicon, or it has more to do.
        leaky = ~_is_below(now.busy_power_w, power_w) & (shortfall < settings.min_shortfall + _SILICON_MARGIN)
        works_harder = _is_below(power_w, now.busy_power_w) & (shortfall < _BEYOND_DOUBT)
        coasting = (now.utilization_pct < FULL_LOAD_PCT) & (
            window.placement.serving | (now.utilization_pct < 0.8 * median_of(now.utilization_pct))
        )
        excused = ((leaky | works_harder) & ~is_hot(window)) | coasting | is_at_power_limit(window)
        suspect = slow & (flagged | limit_cut | ~excused)
        return _Comparison(_PEERS, clock_mhz, power_w, shortfall, suspect, limit_cut)

    def _against_baseline(
        self, window: Window, settings: GpuSettings, baselines: Baselines, flagged: Bools
    ) -> _Comparison:
        now = window.readings
        clock_mhz, power_w, limit_w = baselines.expected_when_busy(window.placement.baseline)
        limit_cut = _is_below(now.power_limit_w, limit_w)
        shortfall = 1 - now.busy_clock_mhz / clock_mhz
        if not np.count_nonzero(slow := shortfall >= settings.min_shortfall):
            return _Comparison("the usual", clock_mhz, power_w, shortfall, slow, limit_cut)

        # A heavier phase also lowers the clock, but never the power with it.
        held_back = (
            _is_below(now.busy_power_w, power_w)
            | (is_hot(window) & ~_is_below(power_w, now.busy_power_w))
            | (np.isnan(now.busy_power_w) & (shortfall >= _BEYOND_DOUBT))
        )
        excused = (
            (now.utilization_pct < FULL_LOAD_PCT)
            | ((now.set_clock_share >= REASON_SHARE) & ~self.ran_free)
            | is_at_power_limit(window)
        )
        suspect = slow & (flagged | limit_cut | (held_back & ~excused))
        return _Comparison("the usual", clock_mhz, power_w, shortfall, suspect, limit_cut)

    def _against_device(
        self, window: Window, settings: GpuSettings, flagged: Bools, stuck: Bools
    ) -> _Comparison:
        """For a job that has been throttled from its start, on all its GPUs."""
        now = window.readings
        shortfall = 1 - now.busy_clock_mhz / self.top_clock_mhz
        # With no faster clock ever seen the loss is unknown, but hardware slowdown at least halves it.
        unmeasured = np.isnan(now.max_sm_clock_mhz) & (now.hardware_slowdown_share >= REASON_SHARE)
        # On a cool card the thermal reason may be false, and so may the top clock.
        doubted = is_cool(now) & ~(now.hardware_slowdown_share >= REASON_SHARE)
        least = np.where(doubted, 1 - HALVED, settings.min_shortfall)
        suspect = stuck | (flagged & ((shortfall >= least) | (unmeasured & (shortfall >= 0))))
        # For a GPU that has never been seen at speed, this is the least that it loses.
        shortfall = np.where(stuck, np.fmax(shortfall, 1 - now.busy_clock_mhz / WORKING_CLOCK_MHZ), shortfall)
        suspect |= np.isnan(self.steady_clock_mhz) & (now.hardware_slowdown_share >= REASON_SHARE)
        nothing = np.full(self.capacity, np.nan)
        return _Comparison("its top", self.top_clock_mhz, nothing, shortfall, suspect, nothing > 0)

    def _against_class(self, window: Window, baselines: Baselines) -> _Comparison:
        """Other workloads are a loose guide, and an operator may have set this one's clock: only noted."""
        now = window.readings
        clock_mhz = baselines.expected(Quantity.busy_clock_mhz, window.placement.class_baseline)
        shortfall = 1 - now.busy_clock_mhz / clock_mhz
        if np.count_nonzero(suspect := shortfall >= _BEYOND_DOUBT):
            excused = (now.set_clock_share >= REASON_SHARE) | is_at_power_limit(window)
            suspect &= (now.utilization_pct >= FULL_LOAD_PCT) & ~excused
        nothing = np.full(self.capacity, np.nan)
        return _Comparison("its class's usual", clock_mhz, nothing, shortfall, suspect, nothing > 0)

    def _learn(
        self,
        window: Window,
        settings: GpuSettings,
        baselines: Baselines,
        baseline: _Comparison,
        faulty: Bools,
    ) -> Bools:
        """Returns the GPUs that it learned from."""
        now = window.readings
        # Learning stops at half the threshold, or a slow slide would drag its own reference along.
        sliding = baseline.shortfall >= settings.min_shortfall / 2
        busy = (now.utilization_pct >= FULL_LOAD_PCT) & ~window.of(Barriers).waiting
        healthy = busy & ~faulty
        if np.count_nonzero(sliding):
            sliding = baseline.suspect | (sliding & _is_below(now.busy_power_w, baseline.power_w))
            self.below_baseline_s[:] += now.covered_s * (busy & sliding)
            healthy &= ~sliding | ((self.below_baseline_s > settings.adopt_after_s) & ~is_hot(window))
        self.below_baseline_s[busy & ~sliding] = 0
        values = np.array([now.busy_clock_mhz, now.busy_power_w, now.power_limit_w])
        baselines.learn(WHEN_BUSY, window.placement.baseline, values, now.covered_s, healthy)
        return healthy

    def _explain(
        self,
        window: Window,
        settings: GpuSettings,
        comparisons: list[_Comparison],
        causes: Ints,
        case: Case,
    ) -> Explanation:
        # A lone sample covers no time, and so has no weight in a mean.
        is_snapshot = self._has_ended and self._cut_short()[case.slots].all()
        clocks_mhz = window.readings.busy_clock_mhz if is_snapshot else case.means("clock_mhz")
        slot, _ = case.worst(-clocks_mhz[case.slots])
        # GPUs of one run may be slow for different reasons, and the sentence must hold for all it names.
        faster = clocks_mhz[case.slots] * (1 - _SAME_SHORTFALL) > clocks_mhz[slot]
        all_slow, (case, others) = case, case.split(slot, (causes[case.slots] == causes[slot]) & ~faster)
        cause, reference = CAUSES[causes[slot]], next(each for each in comparisons if each.suspect[slot])
        facts = {name: case.mean(name) for name in ("clock_mhz", "power_w", "temperature_c", "busy_pct")}
        reference_mhz = float(reference.clock_mhz[slot])
        if is_snapshot:
            facts["clock_mhz"] = float(clocks_mhz[case.slots].mean())
        elif reference.phrase == _PEERS:
            reference_mhz = facts["peers_clock_mhz"] = case.mean("peers_clock_mhz")
        shortfall = 1 - facts["clock_mhz"] / reference_mhz
        whose = f"{reference.phrase.replace('its', case.verb('its', 'their'))} {reference_mhz:,.0f} MHz"
        if self.was_stuck[slot] and reference_mhz < WORKING_CLOCK_MHZ:
            gap = "close to an idle GPU's clock"
        elif not reference.shortfall[slot] >= settings.min_shortfall[slot]:
            gap = "under hardware slowdown"
        else:
            gap = f"{shortfall:.0%} below {whose}" if shortfall > 0 else f"with dips below {whose}"
            facts |= {"reference_clock_mhz": reference_mhz, "shortfall_pct": 100 * shortfall}
        busy = " while busy" * (facts["busy_pct"] < 100 * _MOSTLY_BUSY)
        clock = if_known(f" at {{:,.0f}} MHz on average{busy}", facts["clock_mhz"])
        ran = f"{case.verb('has', 'have')} run{clock} for {duration(case.lasted_s)}"
        if is_snapshot:
            clock = if_known(" at {:,.0f} MHz", facts["clock_mhz"])
            ran = f"{case.verb('was', 'were')} running{clock} when the recording ended"
        # Replicas don't wait for each other, as ranks do.
        has_ranks = not window.placement.serving[slot]
        slowed = case.whole_job() if has_ranks and len(case.members) > len(case.slots) else case.job
        ring = window.history.busy_clock_mhz
        evidence = [window.series("SM clock", "MHz", ring, np.array([slot]))]
        if len(peers := all_slow.peers_of(slot, window)):
            evidence.append(window.series("Peers' SM clock", "MHz", ring, peers))
        return Explanation(
            summary=f"{case.names} {ran}, "
            f"{gap}, {explain_cause(cause, window, slot)}, which slows {slowed}{case.also('slow', others)}.",
            action=case.advise(cause.action),
            blame="hardware",
            reference=f"{reference.phrase} clock when busy",
            cause=cause.name,
            facts=facts | {"reference_power_w": reference.power_w[slot]},
            evidence=evidence,
            blocks_job=has_ranks,
        )


def _is_below(values: Floats, reference: Floats) -> Bools:
    return values < reference * (1 - POWER_TOLERANCE)
