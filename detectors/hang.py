"""Utilisation reads 100% while power and memory traffic say that nothing runs.

Ranks that wait for a checkpoint look exactly the same, and only time tells the two apart. So each
workload's longest pause that ended in work is learned, and a hang has to outlast it.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from detectors.base import (
    CRITICAL,
    RESTARTS_WAIT,
    Case,
    Detector,
    Finding,
    HoldPolicy,
    Tuned,
    Verdicts,
    verdict_levels,
)
from detectors.baselines import Baselines, Usual
from detectors.columns import Bools, Column, Floats, Ints
from detectors.groups import group_count, group_highest
from detectors.window import Window
from schemas.incidents import Incident, name_gpus
from schemas.text import counted, duration

_PINNED_PCT = 95
# A rank that has left the collective reads 0 to 2%, and a little more while it copies a checkpoint out.
_STOPPED_PCT = 10
_STILL_MEMORY_PCT = 5
_STILL_LINK_MIB_S = 1000
# A waiting H100 draws under 0.4 of its working power. Small cards and light jobs draw more, so something else
# must bear them out: still memory, a rank that has stopped, or a utilisation that never used to be this high.
_LOW_POWER, _LOW_POWER_IF_STILL = 0.5, 0.75
_LOW_POWER_OVER_IDLE = 0.3
_FLAT_POWER = 0.25
# Power that fell with the clock is throttling.
_FULL_CLOCK = 0.9
_WORKING_PCT, _WORKING_MEMORY_S, _WORKED_S = 50, 300, 60
# Each shorter pause takes this much off the longest, so that one freak stall is forgotten in time.
_PAUSE_FADE = 0.01


@dataclass(frozen=True)
class _Ranks:
    spinning: Bools
    stopped: Bools
    working: Bools
    working_power_w: Floats


class Hang(Detector):
    kind = "hang"
    needs = (("utilization_pct",), ("power_w",))
    also_reads = ("memory_activity_pct", "dram_activity_pct", "tensor_activity_pct", "sm_clock_mhz")

    working_power_w = Column(np.float32)
    working_clock_mhz = Column(np.float32, np.nan)
    working_pct = Column(np.float32, 100)
    worked_s = Column(np.float32)
    idle_power_w = Column(np.float32, np.nan)
    paused_s = Column(np.float32)

    def recall(self, slots: list[int], incident: Incident) -> None:
        if working_w := incident.facts.get("working_power_w"):
            self.working_power_w[slots], self.worked_s[slots] = working_w, _WORKING_MEMORY_S

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        if not window.has("power_w"):
            return None
        now, runs = window.readings, window.placement.run
        ranks = self._read_ranks(window, baselines)
        reporting = group_count(~np.isnan(now.utilization_pct + now.power_w), runs)
        spinning, working = group_count(ranks.spinning, runs), group_count(ranks.working, runs)
        # The others also wait while one rank, or one node, saves or evaluates.
        few_work = (working == 0) | ((2 * spinning >= reporting) & (working <= np.maximum(reporting // 8, 1)))
        paused = (spinning > 0) & (4 * spinning >= reporting) & few_work
        resumed = (working > 0) & ~paused
        window.waiting[:] = paused
        self._learn_work(window, ranks.working & ~paused)

        covered_s = np.nan_to_num(group_highest(now.covered_s, runs)) if paused.any() else now.covered_s
        longest_s = baselines.usual(Usual.longest_pause_s, window.placement.baseline, after_s=1)
        # A rank that still works is more likely finishing something, and so is a run that hasn't begun.
        patience = np.where((working > 0) | (self.worked_s < _WORKED_S), 2, 1)
        hold_s = np.fmax(patience * tuned.hold_s, tuned.pause_margin * longest_s + window.length_s)
        self._learn_pause(window, tuned, baselines, resumed, over=(reporting > 0) & ~paused)
        self.paused_s[paused] += covered_s[paused]
        return Verdicts(
            verdict_levels(paused, CRITICAL, resumed),
            covered_s,
            HoldPolicy(hold_s, tuned.clear_s, RESTARTS_WAIT, critical_after_s=0),
            partial(_explain, window, ranks, longest_s),
            window.placement.held_share,
        )

    def _read_ranks(self, window: Window, baselines: Baselines) -> _Ranks:
        now, placed = window.readings, window.placement
        # A lone GPU may just be running something lighter under an old name, so it needs its own past.
        several = group_count(placed.run >= 0, placed.run) > 1
        usual_w = np.where(several, baselines.usual(Usual.busy_power_w, placed.baseline), np.nan)
        working_w = np.where(self.worked_s >= _WORKED_S, self.working_power_w, usual_w)

        activity_pct = np.fmax(
            now.memory_activity_pct, np.fmax(now.dram_activity_pct, now.tensor_activity_pct)
        )
        stopped = now.utilization_pct <= _STOPPED_PCT
        borne_out = (activity_pct < _STILL_MEMORY_PCT) | (self.working_pct < _PINNED_PCT - 10)
        borne_out |= group_count(stopped, placed.run) > 0
        ceiling_w = np.fmax(
            working_w * np.where(borne_out, _LOW_POWER_IF_STILL, _LOW_POWER),
            np.minimum(
                self.idle_power_w + _LOW_POWER_OVER_IDLE * (working_w - self.idle_power_w),
                _LOW_POWER_IF_STILL * working_w,
            ),
        )
        moving = (activity_pct >= _STILL_MEMORY_PCT) | (
            np.fmax(now.pcie_traffic_mib_s, now.nvlink_traffic_mib_s) >= _STILL_LINK_MIB_S
        )
        slowed = now.busy_clock_mhz < _FULL_CLOCK * self.working_clock_mhz
        quiet = (now.power_w <= ceiling_w) & ~moving & ~slowed
        flat = now.highest_power_w - now.lowest_power_w <= _FLAT_POWER * now.power_w
        return _Ranks(
            spinning=quiet & flat & (now.lowest_utilization_pct >= _PINNED_PCT) & ~now.idle,
            stopped=stopped,
            working=(now.utilization_pct > _STOPPED_PCT) & ~quiet & ~np.isnan(now.power_w),
            working_power_w=working_w,
        )

    def _learn_work(self, window: Window, working: Bools) -> None:
        now = window.readings
        np.copyto(
            self.idle_power_w, now.power_w, where=now.idle & ~np.isnan(now.power_w), casting="same_kind"
        )
        slots = np.flatnonzero(working & (now.utilization_pct >= _WORKING_PCT))
        covered_s = now.covered_s[slots]
        self.worked_s[slots] = np.minimum(self.worked_s[slots] + covered_s, _WORKING_MEMORY_S)
        weight = np.minimum(covered_s / np.maximum(self.worked_s[slots], 1e-3), 1)
        self.working_power_w[slots] += weight * (now.power_w[slots] - self.working_power_w[slots])
        self.working_pct[slots] += weight * (now.utilization_pct[slots] - self.working_pct[slots])
        clock_mhz, before_mhz = now.busy_clock_mhz[slots], self.working_clock_mhz[slots]
        moved_mhz = before_mhz + weight * (clock_mhz - before_mhz)
        self.working_clock_mhz[slots] = np.where(
            np.isnan(moved_mhz), np.fmax(clock_mhz, before_mhz), moved_mhz
        )

    def _learn_pause(
        self, window: Window, tuned: Tuned, baselines: Baselines, resumed: Bools, over: Bools
    ) -> None:
        """A pause that ends with every rank stopped was a time-out and a restart, and teaches nothing."""
        if len(slots := np.flatnonzero(resumed & (self.paused_s > 0) & (self.paused_s <= tuned.max_pause_s))):
            owners, paused_s = window.placement.baseline[slots], self.paused_s[slots]
            baselines.learn_highest(Usual.longest_pause_s, owners, paused_s, window.length_s, _PAUSE_FADE)
        self.paused_s[over] = 0


def _odd_ranks(window: Window, ranks: _Ranks, members: Ints) -> tuple[Ints, str]:
    now = window.readings
    unreadable = (now.covered_s > 0) & (now.metric_bits == 0)
    silent = window.end_ms - window.site.heard_ms > 3 * np.fmax(window.site.interval_ms, 30_000)
    for odd, state in (
        (unreadable | silent, "no longer reporting"),
        (ranks.working, "the only one at work"),
        (ranks.stopped, "idle instead"),
    ):
        if 0 < len(slots := members[odd[members]]) <= len(members) / 2:
            return slots, state
    return members[:0], ""


def _explain(window: Window, ranks: _Ranks, longest_s: Floats, case: Case) -> Finding:
    now, members = window.readings, case.member_slots
    spinning = members[ranks.spinning[members]]
    power_w, working_w = (float(np.median(each[spinning])) for each in (now.power_w, ranks.working_power_w))
    odd, state = _odd_ranks(window, ranks, members)
    pause_s = longest_s[spinning[0]]
    summary = (
        f"{counted(len(members), 'GPU')} of {case.job} {'has' if len(members) == 1 else 'have'} stood still "
        f"for {duration(case.held_s)}, reading 100% at {power_w:.0f} W against {working_w:.0f} W at work"
    )
    if len(odd):
        summary += f", and the odd one out is {name_gpus(case.refs(odd))}, {state}"
        where = f"on {case.members[int(odd[0])].node}, beginning with that rank"
    else:
        summary += ", with no rank that differs" if len(members) > 1 else ""
        where = "of each rank, and compare them" if len(members) > 1 else f"on {case.node}"
    evidence = [
        window.series("Power", "W", window.history.power_w, spinning),
        window.utilization_series(spinning),
    ]
    if len(odd):
        evidence.append(window.utilization_series(odd, "Utilisation of the odd rank"))
    return Finding(
        summary=f"{summary}.",
        action=f"Take stack traces (`py-spy dump --pid PID`) {where}; then restart the job from its last "
        "checkpoint.",
        blame="application",
        reference="its own power at work"
        + ("" if np.isnan(pause_s) else f", and its longest pause so far, {duration(pause_s)}"),
        cause="odd rank" if len(odd) else "no odd rank",
        facts={"power_w": power_w, "working_power_w": working_w, "longest_pause_s": pause_s},
        evidence=evidence,
        culprits=members if len(members) == 1 else odd,
        blocks_job=True,
    )
