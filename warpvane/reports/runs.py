"""Prints the stories of a workload's runs in a terminal."""

from collections.abc import Sequence

from msgspec import Struct
from rich.console import Console

from schemas.text import counted, duration, qualified
from warpvane.reports.terminal import moment, say
from warpvane.web.views.models import Work
from warpvane.web.views.runs import Run, RunStory

_STYLES = {"succeeded": "green", "failed": "bold red", "running": "bold cyan"}


class Answer(Struct):
    """What `why` prints."""

    cluster: str
    namespace: str
    workload: str
    # Its pods and jobs that have yet to start.
    waiting: list[Work]
    # The latest run, after the latest that failed if that is another.
    runs: list[RunStory]
    # The few before those, the latest first.
    other_runs: list[Run]
    is_stale: bool


def print_answer(console: Console, answer: Answer) -> None:
    name = qualified(answer.namespace, answer.workload) or "An unnamed job"
    say(console, (name, "bold"), f" in {answer.cluster}")
    if answer.is_stale:
        say(
            console,
            "Nothing recent has come from its cluster, so this is what was last known.",
            label="Stale",
        )
    for story in answer.runs:
        console.print()
        _print_story(console, story)
    for work in answer.waiting:
        console.print()
        waited = f" for {duration(work.waited_s)}" if work.waited_s else ""
        say(console, (work.name.removeprefix("slurm/"), "bold"), ": ", (work.state, "bold yellow"), waited)
        say(console, work.detail or work.reason or "Its scheduler has given no reason.", indent=2)
    _print_others(console, answer.other_runs)


def _heading(run: Run) -> tuple[str | tuple[str, str], ...]:
    outcome = "ended" if run.outcome == "unknown" else run.outcome
    restarts = f", after {counted(run.restarts, 'restart')}" * bool(run.restarts)
    return (run.name, "bold"), ": ", (outcome, _STYLES.get(run.outcome, "bold")), restarts


def _print_story(console: Console, story: RunStory) -> None:
    say(console, *_heading(story), f", a retry of {story.retry_of}" * bool(story.retry_of))
    for step in story.steps:
        say(console, f"{moment(step.at)}  ", (step.kind, "bold"), indent=2)
        say(console, step.text + (f" ({step.incident_id[:6]})" if step.incident_id else ""), indent=4)
    if story.explanation:
        say(console, story.explanation, indent=2, label="Why")
    say(console, story.cost.summary, indent=2, label="Cost")


def _print_others(console: Console, runs: Sequence[Run]) -> None:
    if runs:
        console.print()
        say(console, ("Other runs", "bold"), ", which `warpvane why NAME` tells in full")
    for run in runs:
        cause = f" ({'perhaps ' * (not run.is_settled)}{run.cause})" * (run.cause not in (None, "unknown"))
        say(console, f"{moment(run.started_at)}  ", *_heading(run), cause, indent=2)
