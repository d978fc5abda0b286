"""Records each step: in the audit log with its alerts, in one transaction, and then in the node's state."""

from typing import Literal, NamedTuple

from schemas.incidents import NO_ACTION, REPAIR_ACTOR, Resolution
from schemas.text import digest, printable
from sinks.database.connection import Database
from sinks.database.repair_log import LAST_STEPS, Repair, RepairEntry, Step
from sinks.nodes.records import find_nodes
from sinks.nodes.repairs import record_step, release
from warpvane.control.notices import close_notices, open_notices, reword_notice, status_of
from warpvane.control.repair.snapshot import RepairSnapshot
from warpvane.control.repair.steps import STEPS, may_follow

# Each is an alert of its own, since a change of words alone notifies nobody.
_ALERTS: dict[Step, Literal["taken out", "drain blocked", "kept out"]] = {
    "draining": "taken out",
    "blocked": "drain blocked",
    "kept_out": "kept out",
}
_RESOLUTIONS: dict[Step, Resolution] = {
    "returned": "recovered",
    "released": "withdrawn",
    "gone": "node_removed",
}


class Move(NamedTuple):
    """A repair's next step."""

    step: Step
    repair: Repair
    summary: str
    # What a person should do. With this, a step that has an alert raises it.
    advice: str = ""


class Recorder:
    def __init__(self, database: Database, snapshot: RepairSnapshot, account: str) -> None:
        self._database, self._snapshot, self._account = database, snapshot, account

    def veto(self, repair: Repair) -> str:
        """What a person said in closing one of its alerts."""
        return status_of(self._database, {digest(repair.id, each) for each in _ALERTS.values()}).veto

    def record(self, before: RepairEntry | None, move: Move) -> RepairEntry:
        assert may_follow(before.step, move.step) if before else move.step == "cordoning"
        step, repair, journal = move.step, move.repair, self._snapshot.journal
        summary, ids = printable(move.summary), {each: digest(repair.id, _ALERTS[each]) for each in _ALERTS}
        if step in LAST_STEPS:
            # No later pass looks at a repair that has ended, so this can't wait until it is logged.
            self._let_go(move)
        with journal.writing(repair, step, self._account, summary) as transaction:
            if step in LAST_STEPS:
                close_notices(
                    transaction, list(ids.values()), _RESOLUTIONS[step], summary, move.advice or NO_ACTION
                )
            elif step in ids and move.advice:
                about = {"kind": "repair", "subject": f"{repair.id}/{_ALERTS[step]}", "cause": _ALERTS[step]}
                where = {"nodes": (repair.node,), "pool": repair.pool}
                words = {"summary": summary, "action": printable(move.advice)}
                open_notices(transaction, self._snapshot.cluster, {ids[step]: about | where | words})
            if step == "kept_out":
                reword_notice(transaction, ids["draining"], printable(move.advice))
            if repair.is_blocked and STEPS.get(step, STEPS["draining"]).node_step != "draining":
                close_notices(
                    transaction, [ids["blocked"]], "recovered", f"Node {repair.node} has been drained."
                )
        if step not in LAST_STEPS:
            self.show(journal.written[-1])
        return journal.written[-1]

    def show(self, entry: RepairEntry) -> None:
        """Brings the node's state up to that entry. Doing so again changes nothing."""
        repair, step = entry.action, STEPS[entry.step].node_step
        words = {"by": REPAIR_ACTOR, "reason": entry.summary}
        record_step(
            self._database, entry.cluster, repair.node, step, **words, incident_ids=repair.incident_ids
        )

    def _let_go(self, move: Move) -> None:
        cluster, node = self._snapshot.cluster, move.repair.node
        # The watcher's report of a return ends the hold, unless it never saw the node closed.
        if move.step == "returned" and any(
            each.observed.is_closed for each in find_nodes(self._database, cluster, node=node)
        ):
            return
        release(self._database, cluster, node, by=REPAIR_ACTOR, reason=move.summary)
