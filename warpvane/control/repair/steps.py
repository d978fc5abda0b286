"""The steps of a repair, and which may follow which.

A step that changes something, such as `cordoning` or `handing_over`, is logged before its effect, and the
next step after it. Each effect leaves a mark outside the log, by which a pass after a crash sees that it is
done. From any step, a node can also be `kept_out`, and its repair can end as `released` or `gone`.
"""

from typing import Literal, NamedTuple

from schemas.nodes import RepairStep
from sinks.database.repair_log import Step

Task = Literal["remedy", "diagnostic"]


class Rule(NamedTuple):
    # What the node's state is told.
    node_step: RepairStep
    leads_to: tuple[Step, ...]
    # What may be running, and is stopped if the repair ends here.
    task: Task | None = None


_FROM_A_DRAIN: tuple[Step, ...] = ("evicting", "blocked", "handing_over", "checking")
_ENDINGS: tuple[Step, ...] = ("kept_out", "released", "gone")

STEPS: dict[Step, Rule] = {
    "cordoning": Rule("draining", ("draining",)),
    "draining": Rule("draining", _FROM_A_DRAIN),
    "evicting": Rule("draining", ("draining",)),
    "blocked": Rule("draining", _FROM_A_DRAIN),
    "handing_over": Rule("in_repair", ("repairing",), "remedy"),
    "repairing": Rule("in_repair", ("checking",), "remedy"),
    "checking": Rule("checking", ("clean",)),
    "clean": Rule("checking", ("checking", "starting_diagnostic", "returning")),
    "starting_diagnostic": Rule("checking", ("diagnosing",), "diagnostic"),
    "diagnosing": Rule("checking", ("returning",), "diagnostic"),
    "returning": Rule("returning", ("returned",)),
    "kept_out": Rule("kept_out", ()),
}


def may_follow(before: Step, step: Step) -> bool:
    return step in _ENDINGS or step in STEPS[before].leads_to
