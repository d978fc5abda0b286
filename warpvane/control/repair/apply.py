"""Takes one repair one step on. `steps.py` has the order."""

from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from schemas.incidents import REPAIR_ACTOR
from schemas.text import duration, listed
from sinks.database.connection import Database
from sinks.database.repair_log import RepairEntry
from sinks.incidents.handling import handle
from warpvane.control.notices import clock
from warpvane.control.repair import wording
from warpvane.control.repair.check import awaiting_work, fault_since_clean, why_unhealthy
from warpvane.control.repair.drain import plan_drain
from warpvane.control.repair.plan import is_free_to_take, why_fleet_wide
from warpvane.control.repair.records import Move, Recorder
from warpvane.control.repair.remedies import repairable, strongest_first
from warpvane.control.repair.runners.choice import Runners
from warpvane.control.repair.runners.runner import Outcome, Runner
from warpvane.control.repair.scheduler import RefusedError, ScheduledNode, Scheduler, Work
from warpvane.control.repair.snapshot import RepairSnapshot
from warpvane.control.repair.steps import STEPS, Task
from warpvane.settings.all import Settings

# Past the deadline, what was evicted has this long to end before people are told.
_BLOCKED_AFTER = timedelta(minutes=15)
_EVENTS = {"kept_out": "RepairKeptOut", "returned": "RepairReturned"}


class Context(NamedTuple):
    """What the repairs of one snapshot share."""

    database: Database
    scheduler: Scheduler
    runners: Runners
    snapshot: RepairSnapshot
    recorder: Recorder
    settings: Settings


class Stepper:
    """Each method named for a step does that step's work, and returns the next step or None to wait."""

    def __init__(self, context: Context, entry: RepairEntry) -> None:
        self._context, self._entry, self._repair = context, entry, entry.action
        self._scheduler, self._snapshot = context.scheduler, context.snapshot
        self._settings, self._now = context.settings.repair, context.snapshot.now
        self._name = f"Node {self._repair.node}"
        self._to_open = f"`{self._scheduler.command_to_open(self._repair.scheduler_name)}`"
        self._to_call_off = f"To call the repair off, run {self._to_open}."

    @property
    def _node(self) -> ScheduledNode:
        return self._snapshot.nodes[self._repair.scheduler_name]

    def advance(self) -> None:
        self._snapshot.check_age()
        # What people have done is noted even while the readings are stale.
        if (move := self._ending()) is None:
            self._context.recorder.show(self._entry)
            if self._repair.handed_over_at and self._node.closed_by == "warpvane":
                self._scheduler.keep_closed(self._repair)
            if not self._snapshot.staleness:
                move = getattr(self, f"_{self._entry.step}")()
        if move is None:
            return
        if reason := _EVENTS.get(move.step):
            self._scheduler.announce(move.repair, reason, f"{move.summary} {move.advice}".strip())
        self._context.recorder.record(self._entry, move)

    def _ending(self) -> Move | None:
        """The node is ours only while it has our mark, and nobody has called the repair off."""
        repair, step = self._repair, self._entry.step
        node = self._snapshot.nodes.get(repair.scheduler_name)
        if node is None or node.uid != repair.node_uid:
            self._stop_task(is_node_gone=True)
            fate = "been replaced by another of its name" if node else "left the cluster"
            return Move("gone", repair, f"{self._name} has {fate}, so its repair is over.")
        is_marked = node.action_id == repair.id
        is_ours = is_marked and node.closed_by == "warpvane"
        if node.closed_by == "nobody" and step == "returning" and not is_marked:
            return self._returned()
        if node.closed_by == "scheduler" and step != "cordoning":
            why = f"Slurm has taken it out itself, as {node.closed_how}."
            return None if step == "kept_out" and not self._veto() else self._released_or_kept_out(why)
        if not (is_ours or (step == "cordoning" and not is_marked and is_free_to_take(self._snapshot, node))):
            is_open = node.closed_by == "nobody"
            return self._release(
                "someone has put it back in service" if is_open else f"it is {node.closed_how}"
            )
        if why := node.protection or self._veto():
            return self._release(why)
        return None

    def _veto(self) -> str:
        if said := self._context.recorder.veto(self._repair):
            return f"its alert was closed ({said.rstrip('.')})"
        lead = self._repair.faults[0].incident_id
        if any(
            each.shown.id == lead and each.shown.resolution == "false_positive"
            for each in self._snapshot.recent
        ):
            return "its fault was marked as a false positive"
        return ""

    def _released_or_kept_out(self, why: str) -> Move:
        return self._release(veto) if (veto := self._veto()) else self._keep_out(why)

    def _release(self, why: str) -> Move:
        self._stop_task()
        advice = "" if self._node.closed_by == "nobody" else f"It stays out until you run {self._to_open}."
        return Move("released", self._repair, f"{self._name} is left to people, since {why}.", advice)

    def _keep_out(self, why: str) -> Move:
        self._stop_task()
        repair = self._repair
        summary = f"{self._name} is kept out of service. {why} Its fault was: {repair.faults[0].summary}"
        report = wording.vendor_report(self._snapshot.cluster, repair)
        advice = f"{report} Once the node is mended, run {self._to_open}."
        return Move("kept_out", repair, summary, advice)

    def _stop_task(self, is_node_gone: bool = False) -> None:
        if task := STEPS[self._entry.step].task:
            self._context.runners.find(self._repair, task).stop(is_node_gone)

    def _after(self, start: datetime | None, seconds: int) -> datetime:
        return (start or self._entry.at) + timedelta(seconds=seconds)

    def _cordoning(self) -> Move | None:
        repair = self._repair
        if self._node.action_id != repair.id:
            if not repairable(self._snapshot.open_faults.get(repair.node, ())):
                return self._release("its fault ended before it was taken out")
            if why := why_fleet_wide(self._snapshot, self._context.settings, repair.faults):
                return self._release(why)
            self._scheduler.close(repair)
        repair = replace(repair, taken_at=self._now)
        summary = f"{self._name} is out of service, {wording.purpose(repair)}: {repair.faults[0].summary}"
        advice = (
            "Nothing yet. Work on a broken GPU is evicted now, and other work has until"
            f" {clock(self._after(self._now, self._settings.drain_s))}. {self._to_call_off}"
        )
        self._scheduler.announce(repair, "RepairBegun", summary)
        return Move("draining", repair, summary, advice)

    def _draining(self) -> Move | None:
        snapshot = self._snapshot
        present = repairable(snapshot.found_faults.get(self._repair.node, ()))
        # Its other faults often show a minute after the first, and may call for a stronger remedy.
        self._repair = repair = replace(
            self._repair, faults=strongest_first([*self._repair.faults, *present])
        )
        deadline = self._after(repair.taken_at, self._settings.drain_s)
        if not (obstacle := why_fleet_wide(snapshot, self._context.settings, repair.faults)):
            work = self._scheduler.work_on(repair.scheduler_name)
            drain = plan_drain(snapshot, repair, work, self._now >= deadline)
            if not drain.remaining:
                return self._drained(is_faulty=bool(present))
            refusals = {each.id: self._refusal(each) for each, _ in drain.due}
            if free := [(each, why) for each, why in drain.due if not refusals[each.id]]:
                ids = tuple(each.id for each, _ in free)
                return Move(
                    "evicting", replace(repair, evicting=ids), f"Evicting {wording.with_reasons(free)}."
                )
            staying = [(each, refusals[each.id]) for each, _ in drain.due]
            ending = [(each, "it is still ending") for each in drain.remaining]
            obstacle = f"it still has {wording.with_reasons(staying or ending)}"
        if repair.is_blocked or self._now < deadline + _BLOCKED_AFTER:
            return None
        advice = f"Warpvane forces nothing, and goes on once that changes. {self._to_call_off}"
        summary = f"{self._name} can't be handed over for repair, since {obstacle}."
        return Move("blocked", replace(repair, is_blocked=True), summary, advice)

    _blocked = _draining

    def _refusal(self, work: Work) -> str:
        """A dry run keeps the log free of evictions that a budget refuses in every pass."""
        # Slurm has no dry run, so what it has just refused waits for a while.
        if work.id in self._repair.evicting and self._now < self._entry.at + _BLOCKED_AFTER:
            return "it couldn't be evicted"
        try:
            if not work.protection:
                self._scheduler.evict(self._repair, work, dry_run=True)
        except RefusedError as refusal:
            return str(refusal)
        return work.protection

    def _evicting(self) -> Move:
        repair, refused = self._repair, []
        note = f"Evicted, since node {repair.node} is being drained for repair: {repair.faults[0].summary}"
        for work in self._scheduler.work_on(repair.scheduler_name):
            if work.id not in repair.evicting or work.leaves_at:
                continue
            self._snapshot.check_age()
            try:
                if work.protection:
                    raise RefusedError(work.protection)
                self._scheduler.evict(repair, work)
            except RefusedError as refusal:
                refused.append((work, str(refusal)))
            else:
                self._scheduler.announce(repair, "RepairEvicted", note, work)
        summary = (
            f"Couldn't evict {wording.with_reasons(refused)}." if refused else "Every eviction was accepted."
        )
        return Move("draining", replace(repair, evicting=tuple(each.id for each, _ in refused)), summary)

    def _drained(self, is_faulty: bool) -> Move:
        repair, runners = self._repair, self._context.runners
        if repair.repeats:
            return self._keep_out(f"Repair {repair.repeats} was for the same fault, and didn't last.")
        if not is_faulty:
            summary = f"{self._name} is drained, and its fault has ended without a remedy."
            return Move("checking", replace(repair, remedy_ended_at=self._now), summary)
        runner = runners.choose(repair, "remedy")
        repair = replace(repair, runner=runner, boot_id=self._node.boot_id, handed_over_at=self._now)
        to = runners.find(repair, "remedy").name
        return Move(
            "handing_over", repair, f"{self._name} is drained, and goes to {to} {wording.purpose(repair)}."
        )

    def _follow(self, task: Task, has_begun: bool) -> tuple[Runner, Outcome, str]:
        """Starts the task unless that is done. The text is why the node must be kept out, if it must."""
        repair, settings = self._repair, self._settings
        began_at, limit_s = {
            "remedy": (repair.handed_over_at, settings.remedy_s),
            "diagnostic": (repair.diagnostic_began_at, settings.diagnostic_s),
        }[task]
        runner, is_late = self._context.runners.find(repair, task), self._now > self._after(began_at, limit_s)
        outcome = runner.outcome(has_begun)
        if task == "remedy" and outcome.state == "unwatched" and self._shows_a_remedy():
            outcome = Outcome("succeeded")
        if is_late and outcome.state not in ("succeeded", "failed"):
            return runner, outcome, f"Its {task}, by {runner.name}, hadn't ended after {duration(limit_s)}."
        if outcome.state == "absent":
            try:
                runner.start(limit_s)
            except RefusedError as refusal:
                return runner, outcome, f"Its {task} can't be left to {runner.name}: {refusal}."
        return runner, outcome, ""

    def _shows_a_remedy(self) -> bool:
        node, repair = self._node, self._repair
        has_rebooted = bool(repair.boot_id) and node.boot_id != repair.boot_id
        return has_rebooted or not repairable(self._snapshot.found_faults.get(repair.node, ()))

    def _handing_over(self) -> Move:
        runner, _, why = self._follow("remedy", has_begun=False)
        if why:
            return self._keep_out(why)
        return Move("repairing", self._repair, f"Handed node {self._repair.node} to {runner.name}.")

    def _repairing(self) -> Move | None:
        runner, outcome, why = self._follow("remedy", has_begun=True)
        if why:
            return self._keep_out(why)
        if outcome.state not in ("succeeded", "failed"):
            return None
        runner.stop()
        # A reboot cuts off whatever asked for it, so a failure proves nothing, and the check decides.
        doubt = f"{wording.sentence(runner.name)} {outcome.how}." if outcome.state == "failed" else ""
        repair = replace(self._repair, remedy_ended_at=self._now, remedy_doubt=doubt)
        return Move("checking", repair, f"The remedy of node {repair.node} has ended. {doubt}".strip())

    def _fail_check(self, why: str) -> Move:
        return self._keep_out(f"It failed its check. {why} {self._repair.remedy_doubt}".strip())

    def _checking(self) -> Move | None:
        repair = self._repair
        if not (why := why_unhealthy(self._snapshot, repair, self._node)):
            lasting = duration(self._settings.clean_s)
            summary = f"{self._name} has every GPU back, and must stay clean for {lasting}."
            return Move("clean", replace(repair, clean_since=self._now), summary)
        is_late = self._snapshot.measured_until > self._after(repair.remedy_ended_at, self._settings.check_s)
        return self._fail_check(why) if is_late else None

    def _clean(self) -> Move | None:
        repair, snapshot, runners = self._repair, self._snapshot, self._context.runners
        if why := fault_since_clean(snapshot, repair):
            return self._fail_check(why)
        if why := why_unhealthy(snapshot, repair, self._node):
            return Move(
                "checking",
                replace(repair, clean_since=None),
                f"The check of node {repair.node} begins again. {why}",
            )
        if snapshot.measured_until < self._after(repair.clean_since, self._settings.clean_s):
            return None
        if not (runner := runners.choose(repair, "diagnostic")):
            return Move("returning", repair, f"{self._name} has stayed clean, and no diagnostic is set.")
        repair = replace(repair, runner=runner, diagnostic_began_at=self._now)
        to = runners.find(repair, "diagnostic").name
        return Move(
            "starting_diagnostic",
            repair,
            f"{self._name} has stayed clean, and goes to {to} for a diagnostic.",
        )

    def _starting_diagnostic(self) -> Move:
        runner, _, why = self._follow("diagnostic", has_begun=False)
        return self._keep_out(why) if why else Move("diagnosing", self._repair, f"Started {runner.name}.")

    def _diagnosing(self) -> Move | None:
        runner, outcome, why = self._follow("diagnostic", has_begun=True)
        if why:
            return self._keep_out(why)
        if outcome.state == "failed":
            return self._keep_out(f"It failed its diagnostic: {runner.name} {outcome.how}.")
        if outcome.state != "succeeded":
            return None
        return Move("returning", self._repair, f"{self._name} has passed its diagnostic.")

    def _returning(self) -> Move | None:
        repair, snapshot = self._repair, self._snapshot
        # What a diagnostic's load brought out takes a minute or two to arrive.
        if repair.diagnostic_began_at and snapshot.measured_until < self._entry.at:
            return None
        if why := fault_since_clean(snapshot, repair):
            return self._fail_check(why)
        if why := why_unhealthy(snapshot, repair, self._node):
            return self._fail_check(why) if self._now > self._after(None, self._settings.check_s) else None
        if ids := awaiting_work(snapshot, repair):
            note = f"Repair {repair.id} did {wording.REMEDIES[repair.remedy]}, and the node passed its check."
            handle(self._context.database, ids, "resolved", REPAIR_ACTOR, note)
        self._scheduler.open(repair)
        return self._returned()

    def _returned(self) -> Move:
        repair = self._repair
        done = [wording.REMEDIES[repair.remedy]] * bool(repair.handed_over_at)
        done += [f"{duration(self._settings.clean_s)} without a fault"]
        done += ["its diagnostic"] * bool(repair.diagnostic_began_at)
        return Move("returned", repair, f"{self._name} is back in service, after {listed(done)}.")

    def _kept_out(self) -> None:
        """Only a person ends this."""
