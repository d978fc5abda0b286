"""Repair's plan, for a terminal."""

from rich.console import Console

from schemas.text import listed
from warpvane.control.printing import print_notes
from warpvane.control.repair import wording
from warpvane.control.repair.repairer import Plan
from warpvane.reports.terminal import say

_MOST_LISTED = 10


def print_plan(console: Console, plan: Plan) -> None:
    for planned in plan.repairs:
        repair = planned.repair
        say(console, (f"Take node {repair.node} out, {wording.purpose(repair)}", "bold"))
        rows = {
            "Fault": repair.faults[0].summary,
            "Evict": listed(planned.evicts, _MOST_LISTED),
            "Wait for": listed(planned.waits_for, _MOST_LISTED),
            "Hand to": planned.handed_to,
        }
        for label, text in rows.items():
            if text:
                say(console, text, indent=2, label=label)
        console.print()
    if plan.under_way:
        say(console, ("Under way", "bold"))
        for entry in plan.under_way:
            say(console, f"{entry.action.id}  {entry.action.node}  {entry.step}: {entry.summary}", indent=2)
        console.print()
    print_notes(console, "Left alone", plan.spared)
    if plan.repairs:
        say(console, "This is only a plan. With --apply, it is carried out.")
    elif not plan.under_way:
        say(console, f"No node {'can be' if plan.spared else 'needs to be'} repaired in {plan.cluster}.")
