"""The half of `hang` that goes by a workload's own counters, which outrank what its GPUs read.

A server's tokens move all the time, so a short stall is a hang. Other counters move now and then, so
the longest stall that ended in progress is learned, and GPUs that are at work earn a longer wait.
"""

from functools import partial

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats
from detectors.baselines.table import Baselines, Quantity
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.pending import JITTER_S
from detectors.verdicts import (
    CLEAR,
    CRITICAL,
    RESTARTS_WAIT,
    UNKNOWN,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
)
from detectors.window import Window
from detectors.workload.progress import (
    Replica,
    ReplicaDetector,
    Stall,
    WorkloadProgress,
    elapsed_s,
    name_replica,
)
from detectors.workload.ranks import Barriers
from schemas.cross_check import WORKING_POWER
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.incidents import Incident
from schemas.text import clean_name, counted, duration

CAUSE = "no progress"
# A server's first request may compile kernels for minutes.
_FIRST_REQUEST_S = 600
# At this rate a model's executions take seconds, so a minute without one is no long request.
_BRISK_PER_S = 0.2
# A named counter's cadence is known once this many of its moves have been seen.
_KNOWN_AFTER_MOVES = 3
# An evaluation keeps the GPUs at work, and may take far longer than a checkpoint.
_AT_WORK_FACTOR = 3
_LONGEST_LEARNED_S, _STALL_FADE = 86_400, 0.01
# A sample's jitter, and a relay's, must not cost a whole scrape.
_SLACK_S = 2 + JITTER_S
# Longer than gauges lag behind the GPUs when requests come and go.
_NO_POLLING_AFTER_S = 90


class Stalls(ReplicaDetector):
    # Whether counters have shown a hang, and whether the GPUs looked at work all the same.
    stalled = Column(np.bool_)
    looked_busy = Column(np.bool_)
    # How long no GPU of the replica has done any work.
    unworked_s = Column(np.float32)
    # How long its GPUs have rested, or worked hard, while its server had no requests. It stops at the limit.
    unpolled_s = Column(np.float32)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.stalled[slots] = self.looked_busy[slots] = incident.cause == CAUSE

    def vouched_for(self, window: Window) -> Bools:
        """The GPUs whose workload moves, or is a server that may be polling for requests."""
        vouched = np.zeros(self.capacity, bool)
        for each in window.of(WorkloadProgress).replicas:
            # A quiet server says nothing of a trainer beside it, or of another program on its GPU.
            is_alone = (
                window.placement.serving[each.slots[0]] and window.placement.sharers[each.slots].max() <= 1
            )
            may_poll = each.is_quiet and is_alone and self.unpolled_s[each.slots].max() < _NO_POLLING_AFTER_S
            vouched[each.slots] = each.is_current and (each.is_moving or may_poll)
        return vouched

    def _watch_quiet(self, window: Window, replica: Replica) -> None:
        """Once a quiet server has been seen not to poll, its quiet is no excuse for GPUs that spin.

        Gauges are set after each step, so an engine that hangs on its first still shows no requests.
        """
        slots, now = replica.slots, window.readings
        if (so_far_s := self.unpolled_s[slots].min()) >= _NO_POLLING_AFTER_S:
            return
        rests = (now.utilization_pct[slots] <= IDLE_UTILIZATION_PCT).all()
        works = (now.power_w[slots] >= WORKING_POWER * window.power_limit_w[slots]).any()
        goes_on = replica.is_quiet and not replica.is_moving and (rests or works)
        self.unpolled_s[slots] = so_far_s + elapsed_s(window) if goes_on else 0

    def with_counters(
        self, window: Window, settings: GpuSettings, baselines: Baselines, by_gpus: Verdicts | None
    ) -> Verdicts | None:
        replicas = window.of(WorkloadProgress).replicas
        if not (replicas or np.count_nonzero(self.stalled)):
            return by_gpus
        ranks = window.of(Barriers).ranks
        working = window.readings.working & ~ranks.spinning if ranks else window.readings.working
        longest_s = baselines.expected(Quantity.longest_stall_s, window.placement.baseline, after_s=1)
        levels = by_gpus.levels.copy() if by_gpus else np.full(self.capacity, UNKNOWN)
        covered_s = (by_gpus.covered_s if by_gpus else window.readings.covered_s).copy()
        # GPUs that looked busy in the hang, or that are not yet back at work, can't show that it is over.
        levels[self.stalled & (levels == CLEAR) & (self.looked_busy | ~working)] = UNKNOWN
        is_hung_by_gpus = self.is_firing() & ~self.stalled & (levels > CLEAR)
        vouched, was_suspected = self.vouched_for(window), self.is_suspected()
        due: dict[int, list[Stall]] = {}
        for replica in replicas:
            slots = replica.slots
            is_unworked = not working[slots].any() and window.readings.was_read[slots].any()
            self.unworked_s[slots] = self.unworked_s[slots].min() + elapsed_s(window) if is_unworked else 0
            self._learn(window, baselines, replica)
            self._watch_quiet(window, replica)
            own = [
                each for each in replica.stalls if self._is_due(each, window, slots[0], settings, longest_s)
            ]
            if own and not is_hung_by_gpus[slots].any():
                due |= dict.fromkeys(slots.tolist(), own)
                may_go_on = all(each.engine.is_named for each in own) and not self._has_rested(
                    slots[0], settings
                )
                levels[slots] = WARNING if may_go_on else CRITICAL
                lasted_s = max(each.lasted_s for each in own)
                covered_s[slots] = np.where(was_suspected[slots], elapsed_s(window), lasted_s)
                self.stalled[slots], self.looked_busy[slots] = True, not is_unworked
            elif replica.stalls and self.stalled[slots].any():
                levels[slots] = UNKNOWN
            elif vouched[slots[0]] or (replica.is_current and replica.is_quiet and self.stalled[slots].any()):
                levels[slots], covered_s[slots] = CLEAR, elapsed_s(window)
        is_due = np.isin(np.arange(self.capacity), list(due))
        self.stalled[:] &= is_due | self.is_firing()
        policy = PendingPolicy(
            np.where(is_due, 0, by_gpus.policy.hold_s if by_gpus else settings.hold_s),
            settings.clear_s,
            RESTARTS_WAIT,
            critical_after_s=0,
            needs_samples=True,
        )
        explain = partial(self._explain_either, window, due, longest_s, by_gpus)
        figures = by_gpus.figures if by_gpus else {}
        return Verdicts(levels, covered_s, policy, explain, window.placement.held_share, figures=figures)

    def _learn(self, window: Window, baselines: Baselines, replica: Replica) -> None:
        if 0 < replica.ended_stall_s <= _LONGEST_LEARNED_S:
            owner, lasted_s = window.placement.baseline[replica.slots[:1]], np.array([replica.ended_stall_s])
            # Only a stall of its own order wears the record down, or the gaps between steps soon would.
            is_long = not 4 * lasted_s < baselines.expected(Quantity.longest_stall_s, owner, after_s=1)
            baselines.learn_highest(
                Quantity.longest_stall_s, owner, lasted_s, window.length_s, _STALL_FADE * is_long
            )

    def _has_rested(self, slot: int, settings: GpuSettings) -> bool:
        return bool(self.unworked_s[slot] >= settings.counter_hold_s[slot])

    def _is_due(
        self, stall: Stall, window: Window, slot: int, settings: GpuSettings, longest_s: Floats
    ) -> bool:
        state, lasted_s = stall.engine, stall.lasted_s + _SLACK_S
        short_s, long_s = settings.server_hold_s[slot], settings.counter_hold_s[slot]
        if not state.is_named and not state.last.has_worked:
            return bool(lasted_s >= max(short_s, _FIRST_REQUEST_S))
        if _moves_all_the_time(stall):
            # This saves a whole scrape, where the stall began just after one.
            return bool(lasted_s + min(state.stopped_early_s, lasted_s) >= short_s)
        if lasted_s < settings.pause_margin[slot] * longest_s[slot] + state.last.span_ms / 1000:
            return False
        if not state.is_named:
            return bool(lasted_s >= (short_s if self.unworked_s[slot] >= short_s else long_s))
        if window.placement.interactive[slot] or window.placement.serving[slot]:
            # These wait for people or for requests, of which a named counter says nothing.
            return False
        if self._has_rested(slot, settings):
            return bool(lasted_s >= long_s)
        return bool(state.moves >= _KNOWN_AFTER_MOVES and lasted_s >= _AT_WORK_FACTOR * long_s)

    def _explain_either(
        self,
        window: Window,
        due: dict[int, list[Stall]],
        longest_s: Floats,
        by_gpus: Verdicts | None,
        case: Case,
    ) -> Explanation:
        slot = int(case.slots[0])
        if slot not in due:
            assert by_gpus
            return by_gpus.explain(case)
        counters, members = window.of(WorkloadProgress), case.member_slots
        stall = max(due[slot], key=lambda each: each.lasted_s)
        engine, lasted = stall.engine.last, duration(case.lasted_s)
        evidence, facts = [window.utilization_series(members)], {}
        reference = "its own counter, which had been moving"
        if not (_moves_all_the_time(stall) or np.isnan(longest_s[slot])):
            reference = f"its longest time without progress so far, {duration(longest_s[slot])}"
            facts["longest_stall_s"] = longest_s[slot]
        if stall.engine.is_named:
            state = "still look busy" if self.looked_busy[slot] else "do no work"
            summary = (
                f"{clean_name(engine.name)} of {case.job} has not moved for {lasted}, and its GPUs {state}."
            )
            step = "see whether it is evaluating before you restart it"
            step = step if self.looked_busy[slot] else "then restart the job from its last checkpoint"
            action = f"Take stack traces (`py-spy dump --pid PID`) of each rank; {step}."
        else:
            stuck = [each.engine.last for each in due[slot] if each.engine.last.target == engine.target]
            facts["requests"] = requests = sum(each.requests or 0 for each in stuck)
            others = [each for each in counters.at(slot).engines if each.last.moved]
            part = f" in {clean_name(engine.name)}, while others move" if others and engine.name else ""
            summary = (
                f"The {name_replica(engine)} holds {counted(round(requests), 'request')}, "
                f"and has made no progress for {lasted}{part}."
            )
            action = (
                f"Take the {name_replica(engine)} out of its load balancer, take stack traces "
                "(`py-spy dump --pid PID`), and restart it."
            )
            if (
                engine.server == "vLLM"
                and (window.readings.utilization_pct[members] <= IDLE_UTILIZATION_PCT).all()
            ):
                # An engine that is stuck on the CPU reads just the same, so only a request can tell.
                action += (
                    " Its GPUs are idle, so first send it one request: "
                    "if it answers, it had only kept its gauges after its requests were cancelled."
                )
            evidence[:0] = (
                counters.output_series(window, engine, members),
                counters.requests_series(window, members),
            )
        return Explanation(
            summary=summary,
            action=action,
            blame="application",
            reference=reference,
            cause=CAUSE,
            facts=facts,
            evidence=evidence,
            blocks_job=True,
        )


def _moves_all_the_time(stall: Stall) -> bool:
    unit = stall.engine.last.counted
    return unit == "tokens" or (unit == "requests" and stall.engine.output_per_s >= _BRISK_PER_S)
