"""A plan for a terminal."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta, tzinfo
from itertools import groupby
from math import ceil

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from schemas.clock import find_zone
from schemas.text import counted, duration, listed
from sinks.prices import money
from warpvane.capacity.forecast import NEEDED_HOURS
from warpvane.capacity.idle import DAYS, IdleSpan
from warpvane.capacity.outlook import Range
from warpvane.capacity.plan import Plan, PoolPlan, pool_title
from warpvane.capacity.sizing import NEEDED_DAYS, NEEDED_WORK_HOURS, NEEDED_WORKING_DAYS, Reason
from warpvane.capacity.workloads import LeftAlone, Suggestion
from warpvane.reports import say

_STYLES = {"full": "bold red", "runs_out": "bold yellow", "may_run_out": "yellow"}
_STALE = timedelta(days=1)
_SHOWN_SUGGESTIONS, _SHOWN_STRETCHES = 20, 8
_REASONS: dict[Reason, str] = {
    "fills_its_gpus": "Fills its GPU at times",
    "several_gpus": "Uses several GPUs at once",
    "fills_memory": "Light load, but much memory; see whether it is only preallocated",
    "memory_rising": "Would fit, but its memory is still rising",
    "divided": "Already on part of a GPU",
    "partly_seen": "Shares its GPU, or lacks readings of memory or utilisation",
    "never_worked": "Has done no work at all",
    "too_little_history": f"Too little history; it takes {NEEDED_DAYS} days, with {NEEDED_WORK_HOURS} hours "
    f"of work over {NEEDED_WORKING_DAYS} of them",
}


def print_plan(console: Console, plan: Plan, now: datetime) -> None:
    zone = find_zone(plan.timezone)
    _print_overview(console, plan.pools, zone)
    if any(each.verdict == "too_little_history" for each in plan.pools):
        say(console, f"A forecast needs {NEEDED_HOURS} measured hours, which is two weeks.")
    ends = {each.cluster: each.as_of for each in plan.pools if now - each.as_of > _STALE}
    for cluster, end in sorted(ends.items()):
        when = f"{_day(end, zone)}, {duration((now - end).total_seconds())} ago"
        say(console, (f"The ledger of {cluster} ends on {when}, and its plan is as of then.", "yellow"))
    if forecast := [each for each in plan.pools if each.weeks]:
        key = f"Demand is GPUs held. Ranges hold 8 outcomes in 10. Times are in {plan.timezone}."
        say(console, (key, "dim"))
    console.print()
    for pool in forecast:
        _print_pool(console, pool, plan.horizon_days, zone)
    _print_suggestions(console, plan)
    _print_left_alone(console, plan.left_alone)
    if plan.ended_clusters:
        names = listed(sorted(plan.ended_clusters))
        say(console, f"Left out, as their ledgers ended long ago: {names}. Name one with --cluster.")


def _gpus(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{round(number, 1):g}"


def _of_gpus(number: float) -> str:
    return f"{(text := _gpus(number))} GPU{'s' * (text != '1')}"


def _range(own: Range) -> str:
    return f"{_gpus(own.likely)} ({_gpus(own.low)} to {_gpus(own.high)})"


def _day(at: datetime, zone: tzinfo) -> str:
    return f"{at.astimezone(zone):%Y-%m-%d}"


def _headline(pool: PoolPlan, zone: tzinfo) -> str:
    if pool.verdict == "too_little_history":
        lost = f" ({pool.unmeasured_hours:,} unmeasured)" * bool(pool.unmeasured_hours)
        more = counted(ceil(pool.lacking_hours / 24), "more day")
        return f"too little history: {counted(pool.measured_hours, 'hour')}{lost}; needs {more}"
    if pool.verdict == "unmeasured":
        return f"last week was hardly measured; needs {counted(pool.lacking_hours, 'more hour')}"
    if pool.verdict == "runs_out" and pool.run_out and pool.run_out.likely_at:
        return f"runs out {_day(pool.run_out.likely_at, zone)}"
    if pool.verdict == "may_run_out" and pool.run_out:
        return f"may run out ({pool.run_out.chance:.0%})"
    return {"full": "full already", "no_gpus": "no usable GPU for a day"}.get(pool.verdict, pool.verdict)


def _print_overview(console: Console, pools: Sequence[PoolPlan], zone: tzinfo) -> None:
    figures = (Column(title, justify="right") for title in ("GPUs", "7-day peak", "Needs"))
    columns = Column("Pool", overflow="fold"), *figures, Column("Outlook")
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for pool in pools:
        table.add_row(
            Text(pool_title(pool.cluster, pool.pool, pool.model)),
            _gpus(pool.limit_gpus or pool.gpus) if pool.measured_hours else "",
            "" if pool.last_week_peak_gpus is None else _gpus(pool.last_week_peak_gpus),
            ""
            if pool.needed_gpus is None
            else f"{pool.needed_gpus:,}{'+' * bool(pool.last_week_full_hours)}",
            Text(_headline(pool, zone), _STYLES.get(pool.verdict, "")),
        )
    console.print(table)


def _outlook(pool: PoolPlan, zone: tzinfo) -> str:
    until, size = _day(pool.weeks[-1].ends_at, zone), _of_gpus(pool.limit_gpus or 0)
    at_least = "at least " * bool(pool.last_week_full_hours)
    needs = f"To be 90% sure until {until}, it needs {at_least}{_of_gpus(pool.needed_gpus or 0)}."
    if (run_out := pool.run_out) is None:
        return f"Its size follows its demand, so only its maximum can run out; give that with --gpus. {needs}"
    if pool.verdict == "full":
        return f"Full already, at {size}. {needs}"
    if not run_out.earliest_at:
        return f"Enough, at {size}. {needs}"
    earliest = _day(run_out.earliest_at, zone)
    if not run_out.likely_at:
        return f"May run out of its {size} from {earliest} on, with a chance of {run_out.chance:.0%}. {needs}"
    latest = _day(run_out.latest_at, zone) if run_out.latest_at else f"after {until}"
    return f"Runs out of its {size} around {_day(run_out.likely_at, zone)} ({earliest} to {latest}). {needs}"


def _print_pool(console: Console, pool: PoolPlan, horizon_days: int, zone: tzinfo) -> None:
    def lines(label: str, *texts: str, style: str = "") -> None:
        for number, text in enumerate(texts):
            say(console, (text, style), indent=2, label=" " if number else label)

    say(console, (pool_title(pool.cluster, pool.pool, pool.model), "bold"))
    lines("Outlook", _outlook(pool, zone), style=_STYLES.get(pool.verdict, ""))
    mean, peak = _gpus(pool.last_week_mean_gpus or 0), _gpus(pool.last_week_peak_gpus or 0)
    lines(
        "Lately", f"Last week {mean} of its {_of_gpus(pool.gpus)} were held on average, and {peak} at most."
    )
    if pool.last_week_full_hours:
        hidden = "A full pool hides demand, so the true figures are higher."
        lines("Full", f"For {counted(pool.last_week_full_hours, 'hour')} of that week. {hidden}")
    if waiting := pool.waiting:
        wants = listed([f"{amount:,g} {name}" for name, amount in waiting.requests.items()])
        causes = ", ".join(f"{cause}: {count:,}" for cause, count in waiting.causes.items())
        lines("Waiting", f"{counted(waiting.count, 'request')} for {wants} ({causes}), not in these figures.")
    if (days := (pool.weeks[-1].ends_at - pool.as_of).days) < horizon_days:
        lines("Horizon", f"Cut to {days} days, which is twice its history.")
    width = max(len(_range(week.mean_gpus)) for week in pool.weeks)
    weeks = (
        f"{_day(week.starts_at, zone)}  mean {_range(week.mean_gpus):<{width}}  peak {_range(week.peak_gpus)}"
        for week in pool.weeks
    )
    lines("Week of", *weeks)
    lines("Idle", *_idle_lines(pool.idle or ()))
    console.print()


def _idle_lines(spans: Sequence[IdleSpan]) -> list[str]:
    """Days with the same hours share a line."""
    if not spans:
        return ["No hour of the week is usually idle."]
    alike: dict[str, list[IdleSpan]] = {}
    for _, found in groupby(spans, lambda span: span.day):
        own = list(found)
        hours = listed([f"{each.from_hour:02}:00-{each.until_hour:02}:00" for each in own], _SHOWN_STRETCHES)
        alike.setdefault("all day" if hours == "00:00-24:00" else hours, []).extend(own)
    lines = []
    for hours, own in alike.items():
        idle, free = min(each.idle_gpus for each in own), min(each.free_gpus for each in own)
        lines.append(f"{_days(own)} {hours}: {_of_gpus(idle)} or more, {_gpus(free)} of them free")
    return [*lines, f"{sum(each.idle_gpu_hours for each in spans):,.0f} GPU-hours a week in all"]


def _days(spans: Sequence[IdleSpan]) -> str:
    numbers = sorted({DAYS.index(each.day) for each in spans})
    runs = [[DAYS[day] for _, day in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def _advice(each: Suggestion) -> str:
    if each.kind == "fewer_gpus":
        return f"Ask for {_of_gpus(each.gpus)} a run, not {each.peaks.gpus:,}."
    if each.kind == "mig":
        return f"Ask for the MIG profile {each.profile}, not a whole GPU."
    ways = round(1 / each.gpus)
    return f"Share its GPU {ways} ways, by time-slicing, MPS or a vGPU of {each.memory_mib:,} MiB."


def _grounds(each: Suggestion) -> str:
    peaks = each.peaks
    if each.kind == "fewer_gpus":
        return f"In {peaks.days} days, no run worked or held memory on more than {_of_gpus(peaks.used_gpus)}."
    load = f"{peaks.load_pct}% load" if each.kind == "mig" else f"{peaks.utilization_pct}% utilisation"
    memory = f"{peaks.memory_mib / 1024:.1f} of {peaks.card_mib / 1024:.0f} GiB"
    return f"In {peaks.days} days it peaked at {memory} and {load}."


def _print_suggestions(console: Console, plan: Plan) -> None:
    if not plan.suggestions:
        say(console, "No workload is known to fit a smaller request.")
        return
    count, total = counted(len(plan.suggestions), "workload"), money(plan.saved, plan.currency)
    say(console, (f"{count} could ask for less, which would free {total} of GPU time in 30 days", "bold"))
    for each in plan.suggestions[:_SHOWN_SUGGESTIONS]:
        say(
            console,
            (each.workload, "bold"),
            f" on {each.model or 'an unknown model'} in {each.cluster}",
            indent=2,
        )
        source = "at the fallback price" if each.source == "no price" else each.source
        saved = f"{money(each.saved, plan.currency)} and {each.saved_gpu_hours:,.0f} GPU-hours"
        saves = f"{saved} in 30 days ({source})"
        for label, text in (("Do", _advice(each)), ("Why", _grounds(each)), ("Saves", saves)):
            say(console, text, indent=4, label=label)
    if (more := len(plan.suggestions) - _SHOWN_SUGGESTIONS) > 0:
        say(console, f"{more:,} more, which --json lists", indent=2)
    if any(each.gpus < 1 for each in plan.suggestions):
        caution = "On part of a GPU each step or request can take longer, so try one run or replica first."
        say(console, caution, indent=2)


def _print_left_alone(console: Console, workloads: Sequence[LeftAlone]) -> None:
    if workloads:
        console.print()
        say(console, (f"No suggestion for {counted(len(workloads), 'workload')}", "bold"))
    for reason, count in Counter(each.reason for each in workloads).most_common():
        names = listed(sorted({each.workload for each in workloads if each.reason == reason}), 3)
        say(console, f"{_REASONS[reason]}: {names}", indent=2, label=f"{count:,}")
