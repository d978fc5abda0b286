"""Busy but clocked low, against the job's other GPUs, its own history or the device's top clock."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from detectors.baselines import Baselines, Usual
from detectors.causes import (
    broke_gpu,
)
from detectors.cluster import Tuned
from detectors.columns import Bools, Column, Floats, Ints
from detectors.findings import Explanation
from detectors.groups import GroupStats, share_of_job_loss
from detectors.hardware.overheating import HEAT
from detectors.settings import DetectorSettings, Fraction, Seconds
from detectors.verdicts import (
    CRITICAL,
    INFO,
    WARNING,
    Case,
    HoldPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.ranks import Barriers
from schemas.incidents import Incident, name_gpus
from schemas.text import duration, listed

# A reason bit flickers during clock changes, so it counts only when it is on most of the time.
_REASON_SHARE = 0.6
# Healthy GPUs at their power cap differ by up to 9% in clock, and single windows by a few more.
_SILICON_MARGIN = 0.03
# No healthy spread in clock comes near this, whatever the power.
_BEYOND_DOUBT = 0.25
# A fall in power or in its limit smaller than this is noise.
_POWER_TOLERANCE = 0.05
# A lightly loaded GPU may clock down to save power, which only peers under the same load would share.
_FULL_LOAD_PCT = 80
# A window with only a blip of work, as while compiling, says little and costs less.
_MIN_BUSY_SHARE = 0.25
# Thermal slowdown comes in cycles, and must add up even if it is on for only half the time.
_CLEAR_WEIGHT = 0.6
# Cards begin to slow themselves at 83 to 93 °C.
_HOT_C = 83
# A GPU that is held back by power or heat hunts between clock steps; a locked one never moves.
_LOCKED_AFTER_S = 180

_ACTIONS = {
    "power brake": "The chassis is asserting the power brake: check the power supplies and the BMC's "
    "event log, and drain the node until it clears.",
    "thermal": "Check this GPU's airflow, fans and heat sink (`nvidia-smi -i {gpu} -q -d TEMPERATURE`), "
    "and move the job if it stays hot.",
    "power cap": "Compare its enforced and default power limits (`nvidia-smi -i {gpu} -q -d POWER`), "
    "and restore the default with `-pl`.",
    "locked clock": "Unlock it with `nvidia-smi -i {gpu} --reset-gpu-clocks`; if the clock stays put, "
    "reset its application clocks with `-rac`.",
    "unknown": "Read its clock event reasons (`nvidia-smi -i {gpu} -q -d PERFORMANCE`), and move the job "
    "off this GPU if it stays slow.",
}
_CAUSES = tuple(_ACTIONS)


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


class Throttling(WindowDetector):
    kind = "throttling"
    settings = ThrottlingSettings
    noun = "throttling"
    first_command = "nvidia-smi{gpus} -q -d PERFORMANCE"
    causes = {
        "overheating": lambda pair: pair.same_node() and pair.symptom.cause in ("thermal", "unknown"),
        "xid": broke_gpu,
    }
    precedence = 80
    finds_hardware_faults = True
    faults_by = "gpu"
    needs = (("utilization_pct",), ("sm_clock_mhz", "clock_reasons"))
    also_reads = ("power_w", "power_limit_w", "temperature_c")

    top_clock_mhz = Column(np.float32, np.nan)
    steady_clock_mhz = Column(np.float32, np.nan)
    steady_s = Column(np.float32)
    # A clock that is set before a run is policy. One that is set in the middle of it is news.
    ran_free = Column(np.bool_)
    below_usual_s = Column(np.float32)

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable | None:
        if incident.cause == "unknown":
            # Nothing says that such GPUs have anything in common, unless they share a node.
            return cls.kind, incident.nodes
        return HEAT if incident.cause == "thermal" else super().group_key(incident)

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        if not window.has("sm_clock_mhz", "clock_reasons"):
            return None
        now = window.readings
        self._follow_clock(window)
        flagged = np.fmax(now.thermal_share, now.hardware_slowdown_share) >= _REASON_SHARE
        peers = self._against_peers(window, tuned, flagged)
        usual = self._against_usual(window, tuned, baselines, flagged)
        device = self._against_device(window, tuned, flagged & np.isnan(usual.clock_mhz))
        its_class = self._against_class(window, baselines)
        comparisons = (peers, usual, device, its_class)

        at_work = (now.busy_share >= _MIN_BUSY_SHARE) & (window.placement.run >= 0)
        certain = peers.suspect | usual.suspect | device.suspect
        suspect = (certain | its_class.suspect) & at_work
        healthy = self._learn(window, tuned, baselines, usual, faulty=flagged | peers.suspect)
        classes, typical = window.placement.class_baseline, healthy & ~its_class.suspect
        baselines.learn(Usual.busy_clock_mhz, classes, now.busy_clock_mhz, now.covered_s, typical)
        if self.is_quiet(suspect):
            return None
        shortfall = np.zeros(self.capacity)
        for each in reversed(comparisons):
            np.fmax(each.shortfall, 0, out=shortfall, where=each.suspect)
        by_reasons_alone = np.isnan(self.steady_clock_mhz) & ~np.isnan(now.hardware_slowdown_share)
        compared = at_work & (~np.isnan(np.fmax(peers.shortfall, usual.shortfall)) | by_reasons_alone)
        severity = np.where(certain, np.where(shortfall >= tuned.critical_shortfall, CRITICAL, WARNING), INFO)
        loss = np.where(
            window.placement.serving, shortfall, share_of_job_loss(shortfall, suspect, window.placement.run)
        )
        causes = self._causes(window, peers.limit_cut | usual.limit_cut)
        return Verdicts(
            verdict_levels(suspect, severity, compared),
            now.covered_s,
            HoldPolicy(tuned.hold_s, tuned.clear_s, _CLEAR_WEIGHT, needs_samples=True),
            partial(self._explain, window, tuned, comparisons, shortfall, causes),
            loss * now.busy_share,
            adopted=self.below_usual_s > tuned.adopt_after_s,
            causes=causes,
        )

    def _follow_clock(self, window: Window) -> None:
        now = window.readings
        seen = ~np.isnan(now.highest_clock_mhz)
        same = (now.lowest_clock_mhz == self.steady_clock_mhz) & (
            now.highest_clock_mhz == now.lowest_clock_mhz
        )
        self.steady_s[seen] = np.where(same, self.steady_s + now.covered_s, 0)[seen]
        self.ran_free[now.set_clock_share == 0] = True
        self.steady_clock_mhz[seen] = now.highest_clock_mhz[seen]
        np.fmax(
            self.top_clock_mhz, np.fmax(now.highest_clock_mhz, now.max_sm_clock_mhz), out=self.top_clock_mhz
        )

    def _against_peers(self, window: Window, tuned: Tuned, flagged: Bools) -> _Comparison:
        now, groups = window.readings, window.placement.peers
        clocks = GroupStats(now.busy_clock_mhz, groups)
        # The upper median still stands on a healthy GPU when half the job is slow.
        clock_mhz = np.where(clocks.size > 1, clocks.upper_median, np.nan)
        shortfall = 1 - now.busy_clock_mhz / clock_mhz
        if not np.count_nonzero(slow := shortfall >= tuned.min_shortfall):
            return _Comparison("its peers'", clock_mhz, np.full(self.capacity, np.nan), shortfall, slow, slow)
        power_w = GroupStats(now.busy_power_w, groups).upper_median
        limit_cut = slow & _is_below(now.power_limit_w, GroupStats(now.power_limit_w, groups).upper_median)

        # The slowest healthy GPU draws the most power: it is leaky silicon, or it has more to do.
        leaky = ~_is_below(now.busy_power_w, power_w) & (shortfall < tuned.min_shortfall + _SILICON_MARGIN)
        works_harder = _is_below(power_w, now.busy_power_w) & (shortfall < _BEYOND_DOUBT)
        coasting = (now.utilization_pct < _FULL_LOAD_PCT) & (
            window.placement.serving
            | (now.utilization_pct < 0.8 * GroupStats(now.utilization_pct, groups).upper_median)
        )
        hot = now.busy_temperature_c >= _HOT_C
        excused = ((leaky | works_harder) & ~hot) | coasting | _at_power_limit(window)
        suspect = slow & (flagged | limit_cut | ~excused)
        return _Comparison("its peers'", clock_mhz, power_w, shortfall, suspect, limit_cut)

    def _against_usual(
        self, window: Window, tuned: Tuned, baselines: Baselines, flagged: Bools
    ) -> _Comparison:
        now, owners = window.readings, window.placement.baseline
        clock_mhz = baselines.usual(Usual.busy_clock_mhz, owners)
        power_w = baselines.usual(Usual.busy_power_w, owners)
        limit_cut = _is_below(now.power_limit_w, baselines.usual(Usual.power_limit_w, owners))
        shortfall = 1 - now.busy_clock_mhz / clock_mhz
        if not np.count_nonzero(slow := shortfall >= tuned.min_shortfall):
            return _Comparison("the usual", clock_mhz, power_w, shortfall, slow, limit_cut)

        # A heavier phase also lowers the clock, but never the power with it.
        held_back = (
            _is_below(now.busy_power_w, power_w)
            | ((now.busy_temperature_c >= _HOT_C) & ~_is_below(power_w, now.busy_power_w))
            | (np.isnan(now.busy_power_w) & (shortfall >= _BEYOND_DOUBT))
        )
        excused = (
            (now.utilization_pct < _FULL_LOAD_PCT)
            | ((now.set_clock_share >= _REASON_SHARE) & ~self.ran_free)
            | _at_power_limit(window)
        )
        suspect = slow & (flagged | limit_cut | (held_back & ~excused))
        return _Comparison("the usual", clock_mhz, power_w, shortfall, suspect, limit_cut)

    def _against_device(self, window: Window, tuned: Tuned, flagged: Bools) -> _Comparison:
        """For a job that has been throttled from its start, on all its GPUs."""
        now = window.readings
        shortfall = 1 - now.busy_clock_mhz / self.top_clock_mhz
        # With no faster clock ever seen the loss is unknown, but hardware slowdown at least halves it.
        unmeasured = np.isnan(now.max_sm_clock_mhz) & (now.hardware_slowdown_share >= _REASON_SHARE)
        suspect = flagged & ((shortfall >= tuned.min_shortfall) | (unmeasured & (shortfall >= 0)))
        suspect |= np.isnan(self.steady_clock_mhz) & (now.hardware_slowdown_share >= _REASON_SHARE)
        nothing = np.full(self.capacity, np.nan)
        return _Comparison("its top", self.top_clock_mhz, nothing, shortfall, suspect, nothing > 0)

    def _against_class(self, window: Window, baselines: Baselines) -> _Comparison:
        """Other workloads are a loose guide, and an operator may have set this one's clock: only noted."""
        now = window.readings
        clock_mhz = baselines.usual(Usual.busy_clock_mhz, window.placement.class_baseline)
        shortfall = 1 - now.busy_clock_mhz / clock_mhz
        if np.count_nonzero(suspect := shortfall >= _BEYOND_DOUBT):
            excused = (now.set_clock_share >= _REASON_SHARE) | _at_power_limit(window)
            suspect &= (now.utilization_pct >= _FULL_LOAD_PCT) & ~excused
        nothing = np.full(self.capacity, np.nan)
        return _Comparison("its class's usual", clock_mhz, nothing, shortfall, suspect, nothing > 0)

    def _learn(
        self, window: Window, tuned: Tuned, baselines: Baselines, usual: _Comparison, faulty: Bools
    ) -> Bools:
        """Returns the GPUs that it learned from."""
        now = window.readings
        # Learning stops at half the threshold, or a slow slide would drag its own reference along.
        sliding = usual.suspect | (
            (usual.shortfall >= tuned.min_shortfall / 2) & _is_below(now.busy_power_w, usual.power_w)
        )
        busy = (now.utilization_pct >= _FULL_LOAD_PCT) & ~window.of(Barriers).waiting
        self.below_usual_s[busy] = np.where(sliding, self.below_usual_s + now.covered_s, 0)[busy]
        adopted = (self.below_usual_s > tuned.adopt_after_s) & ~(now.busy_temperature_c >= _HOT_C)
        healthy = busy & ~faulty & (~sliding | adopted)
        for quantity in (Usual.busy_clock_mhz, Usual.busy_power_w, Usual.power_limit_w):
            values = getattr(now, quantity.name)
            baselines.learn(quantity, window.placement.baseline, values, now.covered_s, healthy)
        return healthy

    def _causes(self, window: Window, limit_cut: Bools) -> Ints:
        """By position in `_CAUSES`. The power-cap bit is routine, so any rarer reason outranks it."""
        now = window.readings
        signs = (
            (now.brake_share > 0, "power brake"),
            (now.thermal_share > 0, "thermal"),
            (limit_cut, "power cap"),
            (now.busy_temperature_c >= _HOT_C, "thermal"),
            (now.power_cap_share >= _REASON_SHARE, "power cap"),
            (now.hardware_slowdown_share >= _REASON_SHARE, "unknown"),
            ((self.steady_s >= _LOCKED_AFTER_S) | (now.set_clock_share >= _REASON_SHARE), "locked clock"),
        )
        positions = [_CAUSES.index(cause) for _, cause in signs]
        return np.select([shown for shown, _ in signs], positions, _CAUSES.index("unknown"))

    def _explain(
        self,
        window: Window,
        tuned: Tuned,
        comparisons: tuple[_Comparison, ...],
        shortfall: Floats,
        all_causes: Ints,
        case: Case,
    ) -> Explanation:
        now = window.readings
        slot, gpu = case.worst(shortfall)
        # GPUs of one run may be slow for different reasons, and the sentence must hold for all it names.
        causes = {each: _CAUSES[all_causes[each]] for each in case.slots.tolist()}
        cause, alike = causes[slot], shortfall[case.slots] >= shortfall[slot] - _BEYOND_DOUBT / 2
        others, case = case.slots[~alike], replace(case, slots=case.slots[alike])
        reference = next(comparison for comparison in comparisons if comparison.suspect[slot])
        facts = {
            "clock_mhz": now.busy_clock_mhz[slot],
            "reference_clock_mhz": reference.clock_mhz[slot],
            "shortfall_pct": 100 * shortfall[slot],
            "power_w": now.busy_power_w[slot],
            "reference_power_w": reference.power_w[slot],
            "temperature_c": now.busy_temperature_c[slot],
        }
        whose, clock = (
            reference.phrase.replace("its", case.verb("its", "their")),
            _if_known(" at {:,.0f} MHz", facts["clock_mhz"]),
        )
        gap = (
            f"{shortfall[slot]:.0%} below {whose} {reference.clock_mhz[slot]:,.0f} MHz"
            if shortfall[slot] >= tuned.min_shortfall[slot]
            else "under hardware slowdown"
        )
        why = {
            "thermal": "from heat" + _if_known(" at {:.0f} °C", facts["temperature_c"]),
            "power cap": "under a power cap" + _if_known(" of {:.0f} W", now.power_limit_w[slot]),
            "power brake": "under the power brake",
            "locked clock": "with the clock locked",
            "unknown": "for no reported reason",
        }[cause]
        whole_job = len(case.members) > len(case.slots) and not window.placement.serving[slot]
        slowed = case.whole_job() if whole_job else case.job
        ring = window.history.busy_clock_mhz
        evidence = [window.series("SM clock", "MHz", ring, np.array([slot]))]
        if len(peers := case.peers_of(slot, window)):
            evidence.append(window.series("Peers' SM clock", "MHz", ring, peers))
        also = listed(list(dict.fromkeys(causes[each] for each in others.tolist())))
        also = also and f"; less slow: {name_gpus(case.refs(others))} ({also})"
        return Explanation(
            summary=f"{case.names} {case.verb('has', 'have')} run{clock} "
            f"for {duration(case.held_s)}, {gap}, {why}, which slows {slowed}{also}.",
            action=_ACTIONS[cause].format(gpu=gpu.argument),
            blame="hardware",
            reference=f"{reference.phrase} clock when busy",
            cause=cause,
            facts=facts,
            evidence=evidence,
            blocks_job=True,
        )


def _is_below(values: Floats, reference: Floats) -> Bools:
    return values < reference * (1 - _POWER_TOLERANCE)


def _at_power_limit(window: Window) -> Bools:
    """Sagging at an uncut power limit is what a healthy GPU does under full load."""
    return window.readings.busy_power_w >= window.readings.power_limit_w * (1 - _POWER_TOLERANCE)


def _if_known(template: str, value: float) -> str:
    return "" if np.isnan(value) else template.format(value)
