"""A plan for a terminal."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta, tzinfo
from itertools import groupby
from math import ceil

from rich.console import Console
from rich.table import Column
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
from warpvane.reports import new_table, say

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
    if forecast := [each for each in plan.pools if each.weeks]:
        _print_overview(console, forecast, zone)
        say(console, (f"Demand is GPUs held. Ranges hold 8 outcomes in 10. Times are in {plan.timezone}.", "dim"))
        console.print()
    for pool in plan.pools:
        _print_pool(console, pool, plan.horizon_days, zone, now)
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
    if (run_out := pool.run_out) is None:
        return "autoscaled"
    if pool.verdict == "full":
        return "full already"
    if run_out.likely_at:
        return f"runs out {_day(run_out.likely_at, zone)}"
    return f"may run out ({run_out.chance:.0%})" if run_out.earliest_at else "enough"


def _print_overview(console: Console, pools: Sequence[PoolPlan], zone: tzinfo) -> None:
    figures = (Column(title, justify="right") for title in ("GPUs", "Last week's peak", "Needs"))
    table = new_table(Column("Pool", overflow="fold"), *figures, Column("Outlook"))
    for pool in pools:
        table.add_row(
            Text(pool_title(pool.cluster, pool.pool, pool.model)),
            _gpus(pool.limit_gpus or pool.gpus),
            _gpus(pool.last_week_peak_gpus or 0),
            f"{pool.needed_gpus:,}{'+' * bool(pool.last_week_full_hours)}",
            Text(_headline(pool, zone), _STYLES.get(pool.verdict, "")),
        )
    console.print(table)


def _outlook(pool: PoolPlan, zone: tzinfo) -> str:
    if pool.verdict == "no_gpus":
        return "It has had no usable GPU for a day."
    if not pool.weeks:
        if pool.verdict == "unmeasured":
            return f"Too little of the last week was measured; it takes {counted(pool.lacking_hours, 'more hour')}."
        lost = f", not counting {pool.unmeasured_hours:,} unmeasured" * bool(pool.unmeasured_hours)
        more = counted(ceil(pool.lacking_hours / 24), "more day")
        return (
            f"Too little history: {counted(pool.measured_hours, 'hour')}{lost}. "
            f"A forecast needs {NEEDED_HOURS}, which is {more}."
        )
    until = _day(pool.weeks[-1].ends_at, zone)
    needs = f"{_of_gpus(pool.needed_gpus or 0)} would very likely last until {until}."
    if (run_out := pool.run_out) is None:
        return f"Its size follows its demand, so only its maximum can run out; give that with --gpus. {needs}"
    size = _of_gpus(pool.limit_gpus or 0)
    if pool.verdict == "full":
        return f"Full already, at {size}. It needs {_of_gpus(pool.needed_gpus or 0)} or more to last until {until}."
    if not run_out.earliest_at:
        return f"{size} {'is' if size == '1 GPU' else 'are'} enough until {until}; it needs {pool.needed_gpus:,}."
    earliest = _day(run_out.earliest_at, zone)
    if not run_out.likely_at:
        return f"May run out of its {size}: {run_out.chance:.0%} likely by {until}, and hardly before {earliest}. {needs}"
    latest = _day(run_out.latest_at, zone) if run_out.latest_at else f"after {until}"
    return f"Runs out of its {size} around {_day(run_out.likely_at, zone)} ({earliest} to {latest}). {needs}"


def _print_pool(console: Console, pool: PoolPlan, horizon_days: int, zone: tzinfo, now: datetime) -> None:
    def line(label: str, text: str, style: str = "") -> None:
        say(console, (text, style), indent=2, label=label)

    say(console, (pool_title(pool.cluster, pool.pool, pool.model), "bold"))
    line("Outlook", _outlook(pool, zone), _STYLES.get(pool.verdict, ""))
    if pool.last_week_mean_gpus is not None and pool.last_week_peak_gpus is not None:
        held = f"{_gpus(pool.last_week_mean_gpus)} held on average, and {_gpus(pool.last_week_peak_gpus)} at most"
        line("Lately", f"{held}. It has {_of_gpus(pool.gpus)} now.")
    if pool.last_week_full_hours:
        hidden = "A full pool hides demand, so the true figures are higher."
        line("Full", f"For {counted(pool.last_week_full_hours, 'hour')} of the last week. {hidden}")
    if now - pool.as_of > _STALE:
        age = duration((now - pool.as_of).total_seconds())
        line("Stale", f"Its ledger ends on {_day(pool.as_of, zone)}, {age} ago, and all this is as of then.")
    if pool.weeks:
        if (hours := round((pool.weeks[-1].ends_at - pool.as_of) / timedelta(hours=1))) < 24 * horizon_days:
            line("Horizon", f"Cut to {hours // 24} days, which is twice its history.")
        means = [_range(week.mean_gpus) for week in pool.weeks]
        for number, (week, mean) in enumerate(zip(pool.weeks, means, strict=True)):
            figures = f"mean {mean:<{max(map(len, means))}}  peak {_range(week.peak_gpus)}"
            line(" " if number else "Week of", f"{_day(week.starts_at, zone)}  {figures}")
    if pool.idle is not None:
        for number, text in enumerate(_idle_lines(pool.idle)):
            line(" " if number else "Idle", text)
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
    return (
        f"Share its GPU {round(1 / each.gpus)} ways, by time-slicing, MPS or a vGPU of {each.memory_mib:,} MiB."
    )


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
        say(console, (each.workload, "bold"), f" on {each.model or 'an unknown model'} in {each.cluster}", indent=2)
        source = "at the fallback price" if each.source == "no price" else each.source
        saves = f"{money(each.saved, plan.currency)} and {each.saved_gpu_hours:,.0f} GPU-hours in 30 days ({source})"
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
        say(console, (f"{counted(len(workloads), 'workload')} left as {'it is' if len(workloads) == 1 else 'they are'}", "bold"))
    for reason, count in Counter(each.reason for each in workloads).most_common():
        names = listed(sorted({each.workload for each in workloads if each.reason == reason}), 3)
        say(console, f"{_REASONS[reason]}: {names}", indent=2, label=f"{count:,}")
