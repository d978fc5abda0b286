"""Utilisation reads 100% while power and memory traffic say that nothing runs.

Ranks that wait for a checkpoint look the same. The rank that saves it shows a little activity now and then,
and each sign of that starts the wait anew. Samples can miss those signs, so each workload's longest pause
that ended in work is learned too, and a hang has to outlast it. Where the workload has counters of its own,
`stalls.py` has the last word.
"""

from functools import partial

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, Ints, where_true
from detectors.arrays.groups import group_count, group_highest
from detectors.baselines.table import Baselines, Quantity
from detectors.causes import (
    BROKEN_RUN,
    FRESH,
    set_off,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.pending import JITTER_S
from detectors.settings import DetectorSettings, Ratio, Seconds
from detectors.verdicts import (
    CRITICAL,
    RESTARTS_WAIT,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.workload.ranks import SIGNS_OF_WORK, Barriers, Ranks
from detectors.workload.stalls import Stalls
from schemas.incidents import Incident, name_gpus
from schemas.text import counted, duration

# Each shorter pause takes this much off the longest, so that one freak stall is forgotten in time.
_PAUSE_FADE = 0.01
# Real checkpoints took up to 15 minutes. A run that has waited an hour is stuck, even with an active rank.
_LONGEST_CHECKPOINT_S = 3600
_MISSED_SAMPLES, _CAUSED_WITHIN_S = 3, 600
# By default a silent node or a lost GPU has its own alert within this.
_SILENCE_ALERTS_WITHIN_S = 270


class HangSettings(DetectorSettings, frozen=True):
    # PyTorch aborts a stuck collective at ten minutes, and a saving rank is still for a little over three.
    hold_s: Seconds = 270
    """The shortest hang."""
    pause_margin: Ratio = 1.3
    """How many times the longest pause it must last."""
    max_pause_s: Seconds = 1800
    """A longer pause is never learned."""
    server_hold_s: Seconds = 45
    """How long a server may hold requests and make [no progress](progress.md#when-it-is-a-hang)."""
    counter_hold_s: Seconds = 1200
    """The same for a counter that moves only now and then, such as training steps."""
    clear_s: Seconds = 60
    """How long the run must be back at work."""


class Hang(Stalls):
    kind = "hang"
    settings = HangSettings
    noun = "a hang"
    first_command = "{list_processes}"
    causes = BROKEN_RUN | {"link_errors": set_off}
    precedence = 100
    # Each hang is urgent, so only those that come together share an alert.
    same_bug_within = FRESH
    needs = (("utilization_pct",), SIGNS_OF_WORK)
    learns = True
    also_reads = ("tensor_activity_pct", "sm_clock_mhz")

    paused_s = Column(np.float32)
    # A pause whose end shared the last window with what came next, so that it showed neither.
    ending_s = Column(np.float32)
    # How far into the pause a rank last showed progress, and in how many windows one has.
    last_progress_s = Column(np.float32)
    progress_windows = Column(np.int32)
    hung = Column(np.bool_)
    unread_s = Column(np.float32)

    def recall(self, slots: list[int], incident: Incident) -> None:
        super().recall(slots, incident)
        self.hung[slots] = ~self.stalled[slots]

    def has_inputs(self, window: Window) -> bool:
        """Either GPUs' readings or a workload's own counters will do, and each half checks for its own."""
        return True

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        return self.with_counters(window, settings, baselines, self._by_gpus(window, settings, baselines))

    def _by_gpus(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        if (ranks := window.of(Barriers).ranks) is None:
            return None
        now, runs, paused = window.readings, window.placement.run, window.of(Barriers).waiting
        self.unread_s[:] += window.length_s
        self.unread_s[now.was_read] = 0
        if self.is_quiet(ranks.spinning | self.hung | (self.paused_s + self.ending_s > 0)):
            return None
        reporting, working = group_count(ranks.read, runs), group_count(ranks.working, runs)
        vouched = self.vouched_for(window)
        paused = paused & ~vouched
        resumed, over = (working > 0) & ~paused, ((reporting > 0) & ~paused) | vouched

        covered_s = group_highest(now.covered_s, runs)
        longest_s = baselines.expected(Quantity.longest_pause_s, window.placement.baseline, after_s=1)
        has_progress = paused & (group_count(ranks.progressing, runs) > 0)
        self.progress_windows[:] = np.where(over, 0, self.progress_windows + has_progress)
        self.last_progress_s[:] = np.where(
            has_progress, self.paused_s + covered_s, np.where(over, 0, self.last_progress_s)
        )
        # A rank that works or shows progress may be finishing something, as may a run that is starting.
        wait_factor = np.where((working > 0) | (self.progress_windows > 1) | ~ranks.has_worked, 2, 1)
        needed_s = self.last_progress_s + wait_factor * settings.hold_s
        hold_s = np.minimum(needed_s, np.maximum(_LONGEST_CHECKPOINT_S, wait_factor * settings.hold_s))
        hold_s = np.fmax(hold_s, settings.pause_margin * longest_s + window.length_s)
        # A node can die in a checkpoint. Its own alert is the one to page, so that has to come first.
        just_gone = group_count(self._gone(window) & (self.unread_s <= _SILENCE_ALERTS_WITHIN_S), runs) > 0
        hold_s = np.where(just_gone, np.fmax(hold_s, self.paused_s + 2 * covered_s), hold_s)
        self._learn_pause(window, settings, baselines, resumed)
        all_stopped = group_count(ranks.stopped, runs) >= reporting
        self.ending_s[:] = self.paused_s * (over & ~resumed & ~all_stopped)
        self.paused_s[:] = np.where(over, 0, self.paused_s + paused * covered_s)
        self.hung[:] = (self.hung | (self.paused_s >= hold_s - JITTER_S)) & ~resumed & ~vouched
        # Ranks that all stop end a pause. They don't end a hang, for the job is no more at work than it was.
        rested = (reporting > 0) & all_stopped & ~self.hung
        may_go_on = (self.progress_windows > 1) & (self.paused_s < needed_s)
        return Verdicts(
            verdict_levels(paused, np.where(may_go_on, WARNING, CRITICAL), resumed | rested),
            covered_s,
            PendingPolicy(hold_s, settings.clear_s, RESTARTS_WAIT, critical_after_s=0, needs_samples=True),
            partial(self._explain, window, ranks, longest_s, may_go_on),
            window.placement.held_share,
            figures={"power_w": np.where(ranks.spinning, now.power_w, np.nan)},
        )

    def _learn_pause(
        self, window: Window, settings: GpuSettings, baselines: Baselines, resumed: Bools
    ) -> None:
        """A pause that ends with every rank stopped was a time-out and a restart, and teaches nothing."""
        lasted_s = np.maximum(self.paused_s, self.ending_s)
        if len(slots := where_true(resumed & (lasted_s > 0) & (lasted_s <= settings.max_pause_s))):
            owners, paused_s = window.placement.baseline[slots], lasted_s[slots]
            baselines.learn_highest(Quantity.longest_pause_s, owners, paused_s, window.length_s, _PAUSE_FADE)

    def _gone(self, window: Window) -> Bools:
        gone: Bools = self.unread_s >= _MISSED_SAMPLES * np.fmax(
            window.node_status.interval_ms / 1000, window.length_s
        )
        return gone

    def _odd_ranks(self, window: Window, ranks: Ranks, case: Case) -> tuple[Ints, str, str]:
        """Who differs, how, and what to look at."""
        members, trace = case.member_slots, "Take stack traces there (`py-spy dump --pid PID`)"
        # One that the run has long worked without is not what stopped it.
        gone = self._gone(window) & (self.unread_s <= case.suspected_s + _CAUSED_WITHIN_S)
        for odd, state, advice in (
            (members[gone[members]], "no longer reporting", "Find out what became of that GPU or its node"),
            (
                np.array(list(case.released), np.intp),
                "gone from the job",
                "Read the log of the rank that exited",
            ),
            (members[ranks.working[members]], "alone at work", trace),
            (members[ranks.stopped[members]], "idle instead", trace),
            (members[ranks.spinning[members]], "alone in that, for the others are idle", trace),
        ):
            if 0 < len(odd) <= max(len(members) / 2, len(case.released)):
                return odd, state, advice
        where = "of each rank, and compare them" if len(members) > 1 else f"on {case.node}"
        return members[:0], "", f"Take stack traces (`py-spy dump --pid PID`) {where}"

    def _explain(
        self, window: Window, ranks: Ranks, longest_s: Floats, may_go_on: Bools, case: Case
    ) -> Explanation:
        members = case.member_slots
        spinning = members[ranks.spinning[members]]
        power_w, working_w = case.mean("power_w", spinning), float(np.median(ranks.working_power_w[spinning]))
        odd, state, advice = self._odd_ranks(window, ranks, case)
        pause_s, by_traffic = (
            longest_s[spinning[0]],
            ranks.without_traffic[spinning].any() and window.has(*SIGNS_OF_WORK[1:]),
        )
        by_power = power_w < working_w
        signs = ["with no memory traffic"] * bool(by_traffic)
        signs += [f"at {power_w:.0f} W against {working_w:.0f} W at work"] * by_power
        signs = signs or [f"at {power_w:.0f} W"]
        summary = (
            f"{counted(len(members), 'GPU')} of {case.job} {'has' if len(members) == 1 else 'have'} stood "
            f"still for {duration(case.lasted_s)}, reading 100% {', '.join(signs)}"
        )
        if len(odd):
            summary += f", and {name_gpus(case.refs(odd))} {'is' if len(odd) == 1 else 'are'} {state}"
        elif len(members) > 1:
            summary += ", with no rank that differs"
        evidence = [window.series("Power", "W", window.history.power_w, spinning)] * by_power
        evidence.append(window.utilization_series(spinning))
        if len(odd):
            evidence.append(window.utilization_series(odd, "Utilisation of the odd rank"))
        if may_go_on[spinning[0]]:
            step = "a rank is still active, so see whether it is saving or evaluating before you stop the job"
        elif window.placement.serving[spinning[0]]:
            step = "then restart the server"
        elif ranks.has_worked[members].any():
            step = "then restart the job, from its last checkpoint if it has one"
        else:
            step = "then start it again with NCCL_DEBUG=INFO, for it has not been seen to do any work"
        return Explanation(
            summary=f"{summary}.",
            action=f"{advice}; {step}.",
            blame="application",
            reference=("the memory traffic that any work has" if by_traffic else "its own power at work")
            + ("" if np.isnan(pause_s) else f", and its longest pause so far, {duration(pause_s)}"),
            cause="odd rank" if len(odd) else "no odd rank",
            facts={"power_w": power_w, "working_power_w": working_w, "longest_pause_s": pause_s},
            evidence=evidence,
            culprits=members if len(members) == 1 and not len(odd) else odd,
            blocks_job=True,
        )
