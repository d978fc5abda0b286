"""Plans and the audit log, for a terminal."""

from collections.abc import Sequence

from rich.console import Console

from sinks.database.reclaim_log import Entry, Eviction
from warpvane.control.reclaim import wording
from warpvane.control.reclaim.plan import Note
from warpvane.control.reclaim.reclaimer import Plan
from warpvane.reports.terminal import moment, say

_SHOWN_NOTES = 20
# On a narrower screen most entries would wrap, and their words would run in among the times.
_ONE_LINE_COLUMNS = 200


def print_entries(console: Console, entries: Sequence[Entry], with_cluster: bool = False) -> None:
    for each in entries:
        where = f"  {each.cluster}" * with_cluster
        stamp = f"{moment(each.at)}{where}  {each.action.id}  ", "dim"
        if console.width < _ONE_LINE_COLUMNS:
            say(console, stamp, (each.step, "bold"))
            say(console, each.summary, indent=2)
        else:
            say(console, stamp, (f"{each.step:<10} ", "bold"), each.summary)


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
    _print_notes(console, "Waiting work that reclaim can't help", plan.unserved)
    _print_notes(console, "Left alone", plan.spared)
    if plan.evictions or plan.cordons:
        say(console, "This is only a plan. With --apply, the owners are warned, and a later run acts.")
    elif not plan.under_way:
        say(console, f"Nothing {'can be' if plan.unserved else 'needs to be'} reclaimed in {plan.cluster}.")


def _print_eviction(console: Console, eviction: Eviction) -> None:
    waiter = eviction.waiter
    say(console, (f"For {wording.named(waiter)}", "bold"))
    wants = f"{wording.gpus(waiter.gpus)} at priority {waiter.priority}, since {wording.clock(waiter.since)}"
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
        return (
            f"{what}: warned. A run with --apply acts once the readings reach {wording.clock(action.due_at)}."
        )
    return (
        f"{what}: evicted, and the waiting work is yet to be bound."
        if entry.step == "evicted"
        else f"{action.id}  {entry.summary}"
    )


def _print_notes(console: Console, heading: str, notes: Sequence[Note]) -> None:
    if not notes:
        return
    say(console, (heading, "bold"))
    for note in notes[:_SHOWN_NOTES]:
        say(console, f"{note.name}: {note.why}.", indent=2)
    if len(notes) > _SHOWN_NOTES:
        say(console, f"{len(notes) - _SHOWN_NOTES:,} more, which --json lists", indent=2)
    console.print()
