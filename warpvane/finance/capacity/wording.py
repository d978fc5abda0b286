"""Puts a plan into sentences. The terminal and the dashboard only lay them out, so both say the same."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, tzinfo
from itertools import groupby
from math import ceil

from msgspec.structs import replace

from schemas.clock import find_zone
from schemas.text import counted, duration, listed
from sinks.ledger.prices import money
from warpvane.finance.capacity.forecast import FULL_SHARE, NEEDED_HOURS
from warpvane.finance.capacity.idle import DAYS, IdleSpan
from warpvane.finance.capacity.outlook import Range, Week
from warpvane.finance.capacity.plan import Note, Plan, PoolPlan, Summary
from warpvane.finance.capacity.sizing import NEEDED_DAYS, NEEDED_WORK_HOURS, NEEDED_WORKING_DAYS, Reason
from warpvane.finance.capacity.weeks import WEEK_HOURS
from warpvane.finance.capacity.workloads import Suggestion
from warpvane.reports.waiting import CAUSE_WORDS

_STALE = timedelta(days=1)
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


def worded(plan: Plan, now: datetime) -> Plan:
    zone = find_zone(plan.timezone)
    return replace(
        plan,
        pools=[
            replace(each, headline=_headline(each, zone), notes=tuple(_notes(each, plan.horizon_days, zone)))
            for each in plan.pools
        ],
        suggestions=[
            replace(each, advice=_advice(each), grounds=_grounds(each), saving=_saving(each, plan.currency))
            for each in plan.suggestions
        ],
        summary=_summary(plan, now, zone),
    )


def _summary(plan: Plan, now: datetime, zone: tzinfo) -> Summary:
    count, total = counted(len(plan.suggestions), "workload"), money(plan.saved, plan.currency)
    caution = "On part of a GPU each step or request can take longer, so try one run or replica first."
    return Summary(
        plan.timezone,
        tuple(_warnings(plan, now, zone)),
        tuple(_key(plan)),
        f"{count} could ask for less, which would free {total} of GPU time in 30 days"
        if plan.suggestions
        else "No workload is known to fit a smaller request.",
        caution * any(each.gpus < 1 for each in plan.suggestions),
        f"No suggestion for {counted(len(plan.left_alone), 'workload')}" * bool(plan.left_alone),
        tuple(_reasons(plan)),
    )


def _warnings(plan: Plan, now: datetime, zone: tzinfo) -> Iterator[str]:
    if cut := [days for each in plan.pools if 0 < (days := _days_ahead(each)) < plan.horizon_days]:
        reach = " to ".join(map(str, sorted({min(cut), max(cut)})))
        yield (
            f"For {counted(len(cut), 'pool')}, the forecast covers {reach} of the {plan.horizon_days} days "
            "asked for. A forecast reaches only twice as far as its pool's history."
        )
    ends = {each.cluster: each.as_of for each in plan.pools if now - each.as_of > _STALE}
    for cluster, end in sorted(ends.items()):
        when = f"{_day(end, zone)}, {duration((now - end).total_seconds())} ago"
        yield f"The ledger of {cluster} ends on {when}, and its plan is as of then."
    if plan.ended_clusters:
        names = listed(sorted(plan.ended_clusters))
        how = "`warpvane capacity --cluster NAME` plans one."
        yield f"Left out, as their ledgers ended long ago: {names}. {how}"


def _key(plan: Plan) -> Iterator[str]:
    yield f"Demand is GPUs held. Ranges hold 8 outcomes in 10. Times are in {plan.timezone}."
    if any(each.weeks for each in plan.pools):
        yield f"A pool runs out in the first hour in which {FULL_SHARE:.0%} of its usable GPUs are held."
    if any(each.waiting for each in plan.pools):
        yield "Waiting work is listed under every pool that could take it."
    if any(each.verdict == "too_little_history" for each in plan.pools):
        yield f"A forecast needs {NEEDED_HOURS} measured hours, which is two weeks."


def _reasons(plan: Plan) -> Iterator[Note]:
    for reason, count in Counter(each.reason for each in plan.left_alone).most_common():
        names = listed(sorted({each.workload for each in plan.left_alone if each.reason == reason}), 3)
        yield Note(f"{count:,}", (f"{_REASONS[reason]}: {names}",))


def gpu_figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{round(number, 1):g}"


def _of_gpus(number: float) -> str:
    return f"{(text := gpu_figure(number))} GPU{'s' * (text != '1')}"


def _range(own: Range) -> str:
    return f"{gpu_figure(own.likely)} ({gpu_figure(own.low)} to {gpu_figure(own.high)})"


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
    if pool.verdict == "enough":
        return f"enough until {_day(pool.weeks[-1].ends_at, zone)}"
    return {"full": "full already", "no_gpus": "no usable GPU for a day"}.get(pool.verdict, pool.verdict)


def _days_ahead(pool: PoolPlan) -> int:
    return (pool.weeks[-1].ends_at - pool.as_of).days if pool.weeks else 0


def _outlook(pool: PoolPlan, zone: tzinfo) -> Iterator[str]:
    until, size = _day(pool.weeks[-1].ends_at, zone), _of_gpus(pool.limit_gpus or 0)
    if (run_out := pool.run_out) is None:
        yield (
            "Its size follows its demand, so only its maximum can run out. "
            "`warpvane capacity --pool NAME --gpus MAXIMUM` says when."
        )
    elif pool.verdict == "full":
        yield f"Full already, at {size}."
    elif not run_out.earliest_at:
        yield f"Enough, at {size}. The chance that it runs out by {until} is {run_out.chance:.0%}."
    else:
        if run_out.likely_at:
            latest = _day(run_out.latest_at, zone) if run_out.latest_at else f"after {until}"
            span = f"{_day(run_out.earliest_at, zone)} to {latest}"
            yield f"Runs out of its {size} around {_day(run_out.likely_at, zone)} ({span})."
        else:
            yield f"May run out of its {size}."
        yield f"Plan for the earliest date, {_day(run_out.earliest_at, zone)}."
        yield f"The chance that it runs out by {until} is {run_out.chance:.0%}."
    at_least = "at least " * bool(pool.last_week_full_hours)
    yield f"To be 90% sure until {until}, it needs {at_least}{_of_gpus(pool.needed_gpus or 0)}."


def _notes(pool: PoolPlan, horizon_days: int, zone: tzinfo) -> Iterator[Note]:
    if pool.weeks:
        yield Note("Outlook", (" ".join(_outlook(pool, zone)),))
    if 0 < (days := _days_ahead(pool)) < horizon_days:
        yield Note("Horizon", (f"Cut to {days} days, which is twice its history.",))
    is_new = pool.measured_hours + pool.unmeasured_hours < WEEK_HOURS
    if pool.last_week_mean_gpus is not None and pool.gpus:
        mean, peak = gpu_figure(pool.last_week_mean_gpus), gpu_figure(pool.last_week_peak_gpus or 0)
        held = f"{mean} of its {_of_gpus(pool.gpus)} were held on average, and {peak} at most"
        yield Note("Lately", (f"{'So far' if is_new else 'Last week'} {held}.",))
    if pool.last_week_full_hours:
        hidden = "A full pool hides demand, so the true figures are higher."
        hours = counted(pool.last_week_full_hours, "hour")
        yield Note("Full", (f"For {hours} of that {'time' if is_new else 'week'}. {hidden}",))
    if waiting := pool.waiting:
        wants = listed([f"{amount:,g} {name}" for name, amount in waiting.requests.items()])
        causes = ", ".join(f"{CAUSE_WORDS[cause]}: {count:,}" for cause, count in waiting.causes.items())
        yield Note(
            "Waiting", (f"{counted(waiting.count, 'request')} for {wants} ({causes}), not in these figures.",)
        )
    if pool.weeks:
        width = max(len(_range(week.mean_gpus)) for week in pool.weeks)
        yield Note("Week of", tuple(_week_line(week, width, zone) for week in pool.weeks))
        yield Note("Idle", tuple(_idle_lines(pool.idle or ())))


def _week_line(week: Week, width: int, zone: tzinfo) -> str:
    days = (week.ends_at - week.starts_at).days
    figures = f"mean {_range(week.mean_gpus):<{width}}  peak {_range(week.peak_gpus)}"
    return f"{_day(week.starts_at, zone)}  {figures}" + f"  ({counted(days, 'day')})" * (days < len(DAYS))


def _idle_lines(spans: Sequence[IdleSpan]) -> Iterator[str]:
    """Days with the same hours share a line."""
    if not spans:
        yield "No hour of the week is usually idle."
        return
    alike: dict[str, list[IdleSpan]] = {}
    for _, found in groupby(spans, lambda span: span.day):
        own = list(found)
        hours = listed([f"{each.from_hour:02}:00-{each.until_hour:02}:00" for each in own], len(own))
        alike.setdefault("all day" if hours == "00:00-24:00" else hours, []).extend(own)
    for hours, own in alike.items():
        idle, free = min(each.idle_gpus for each in own), min(each.free_gpus for each in own)
        yield f"{_days(own)} {hours}: {_of_gpus(idle)} or more, {gpu_figure(free)} of them free"
    total = round(sum(each.idle_gpu_hours for each in spans))
    unheld = round(sum(each.free_gpu_hours for each in spans))
    yield f"{total:,} GPU-hours a week in all: {unheld:,} free, and {total - unheld:,} held by idle workloads"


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


def _saving(each: Suggestion, currency: str) -> str:
    source = "at the fallback price" if each.source == "no price" else each.source
    return f"{money(each.saved, currency)} and {each.saved_gpu_hours:,.0f} GPU-hours in 30 days ({source})"
