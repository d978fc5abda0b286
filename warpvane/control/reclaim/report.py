"""Plans and the audit log, for a terminal."""

from rich.console import Console

from sinks.database.reclaim_log import Entry, Eviction
from warpvane.control.notices import clock
from warpvane.control.printing import print_notes
from warpvane.control.reclaim import wording
from warpvane.control.reclaim.reclaimer import Plan
from warpvane.reports.terminal import say


def print_plan(console: Console, plan: Plan) -> None:
    for eviction in plan.evictions:
        _print_eviction(console, eviction)
    for cordon in plan.cordons:
        say(console, (f"Cordon node {cordon.node}", "bold"))
        say(console, cordon.fault, indent=2, label="Fault")
        console.print()
    if plan.under_way:
        say(console, ("Under way", "bold"))
        for entry in plan.under_way:
            say(console, _state(entry), indent=2)
        console.print()
    print_notes(console, "Waiting work that reclaim can't help", plan.unserved)
    print_notes(console, "Left alone", plan.spared)
    if plan.evictions or plan.cordons:
        say(console, "This is only a plan. With --apply, the owners are warned, and a later run acts.")
    elif not plan.under_way:
        say(console, f"Nothing {'can be' if plan.unserved else 'needs to be'} reclaimed in {plan.cluster}.")


def _print_eviction(console: Console, eviction: Eviction) -> None:
    waiter = eviction.waiter
    say(console, (f"For {wording.named(waiter)}", "bold"))
    wants = f"{wording.gpus(waiter.gpus)} at priority {waiter.priority}, since {clock(waiter.since)}"
    say(console, f"{wants}. It would go to {wording.nodes(waiter)}.", indent=2, label="Wants")
    for victim in eviction.victims:
        about = f"{wording.named(victim)}, at priority {victim.priority}, which {wording.disuse(victim)}."
        say(console, about, indent=2, label="Evict")
    say(console, wording.gpus(eviction.frees_gpus), indent=2, label="Frees")
    say(console, wording.saving(eviction), indent=2, label="Saves")
    console.print()


def _state(entry: Entry) -> str:
    action, what = entry.action, f"{entry.action.id}  {wording.subject(entry.action)}"
    if entry.step == "warned":
        return f"{what}: the wait begins once `notify` has delivered its alert, which a silence prevents."
    if entry.step == "told" and action.due_at:
        return f"{what}: warned. A run with --apply acts once the readings reach {clock(action.due_at)}."
    return (
        f"{what}: evicted, and the waiting work is yet to be bound."
        if entry.step == "evicted"
        else f"{action.id}  {entry.summary}"
    )
