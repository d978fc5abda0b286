"""A run as one caller may see it: how it went, why it ended, and what it cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import ColumnElement, Connection

from schemas.clock import HOUR_MS, to_datetime
from schemas.goodput import CAUSE_NAMES, Goodput
from schemas.incidents import GpuRef
from schemas.ledger import round_usd, to_cents
from schemas.runs import (
    AFTER_EXIT_MS,
    Attempt,
    FailureCause,
    HardwareState,
    Outcome,
    RunSource,
    StoredAttempt,
)
from schemas.text import listed
from sinks.database import tables
from sinks.database.queries import Scope
from sinks.goodput.reading import find_goodput
from sinks.ledger.prices import money
from sinks.runs.exit_words import exit_words, signal_of
from sinks.runs.reading import incidents_on, read_attempts
from sinks.runs.search import WorkloadKey, in_pools, latest_runs
from sinks.runs.verdicts import judge
from warpvane.finance.cost.lost_time import percent
from warpvane.web.views.fleet import FleetView, NotFoundError
from warpvane.web.views.run_steps import Step, cause_words, tell

MOST_RUNS = 200
_MOST_ATTEMPTS = 500
_row = tables.run_attempts.c


class Run(Struct, kw_only=True):
    """The exit and the cause are those of its last attempt."""

    cluster: str
    run: str
    # A Slurm job's id, or a pod's name.
    name: str
    namespace: str
    workload: str
    team: str
    user: str
    # With `bindings`, only a collector or Prometheus saw the run, and neither knows how it exits.
    source: RunSource
    # A run that was deleted or cancelled is `stopped`. One that was preempted or ran out of time has
    # `failed`.
    outcome: Outcome
    # Before all of its attempts. None where no scheduler says.
    queued_s: float | None
    started_at: datetime
    ended_at: datetime | None
    restarts: int
    nodes: list[str]
    gpu_count: float
    exit_reason: str | None
    exit_code: int | None
    signal: str | None
    cause: FailureCause | None
    # False where the cause is only the likeliest, or unknown.
    is_settled: bool
    # `fine` only if its nodes and their kernel logs were watched around the exit, and showed no fault.
    # `faulty` if its own GPUs or nodes had one, whether or not that was the cause. None unless it has ended
    # without success.
    hardware: HardwareState | None
    summary: str


class RunCost(Struct, kw_only=True):
    """An estimate, from the time for which it held its GPUs and their rates when each attempt began."""

    gpu_hours: float
    usd: Decimal
    # The part in attempts that have a cause of failure. A checkpoint may have saved some of that work.
    failed_usd: Decimal
    currency: str
    unpriced: bool
    # How much of the time was useful, and what the rest was lost to. None until some has been booked.
    goodput: Goodput | None
    summary: str


class RunStory(Run, kw_only=True):
    gpus: list[GpuRef]
    pods: list[str]
    # The failed pod that its Job made it in place of.
    retry_of: str | None
    steps: list[Step]
    # Why it ended, or last failed if it has gone on since, and what is known of the hardware, in sentences.
    explanation: str
    blamed_nodes: tuple[str, ...]
    blamed_gpus: tuple[GpuRef, ...]
    cost: RunCost


def runs_of(
    view: FleetView, cluster: str, *conditions: ColumnElement[bool], most: int = MOST_RUNS
) -> list[str]:
    """The latest first."""
    pools = view.pool_names()
    own = [] if pools is None else [in_pools(pools.get(cluster, ()))]
    with view.database.transaction(write=False) as connection:
        return latest_runs(connection, _row.cluster == cluster, *conditions, *own, most=most)


def has_failed() -> ColumnElement[bool]:
    return _row.cause.is_not(None)


def summaries(view: FleetView, cluster: str, runs: Sequence[str]) -> list[Run]:
    with view.database.transaction(write=False) as connection:
        found = [_shown(view, connection, cluster, run) for run in runs]
    return [_summary(each) for each in found if each]


def run_story(view: FleetView, cluster: str, run: str) -> RunStory:
    with view.database.transaction(write=False) as connection:
        if not (found := _shown(view, connection, cluster, run)):
            raise NotFoundError("there is no such run; it may be older than retention keeps")
        attempts, last = [each.attempt for each in found], found[-1].attempt
        until = to_datetime(last.ended_ms + AFTER_EXIT_MS) if last.ended_ms else None
        nodes = {node for each in attempts for node in each.gpus}
        near = incidents_on(connection, nodes, to_datetime(attempts[0].started_ms), until)
        incidents = {each.id: each for _, each in near if each.cluster == cluster}
        retry_of = _retried(view, connection, attempts[0])
    found = [_redacted(view, each) for each in found]
    verdict, now_ms = found[-1].verdict, max(view.known_until_ms(cluster), last.started_ms)
    return RunStory(
        **asdict(_summary(found)),
        gpus=[gpu.ref for gpu in last.held],
        pods=sorted(last.pods),
        retry_of=retry_of,
        steps=tell(found, view.among(incidents.values()), now_ms),
        explanation=_explain(found),
        blamed_nodes=verdict.blamed_nodes,
        blamed_gpus=verdict.blamed_gpus,
        cost=_cost(view, found, now_ms),
    )


def _explain(found: Sequence[StoredAttempt]) -> str:
    verdict, lead = found[-1].verdict, ""
    failures = [each.verdict for each in found if each.verdict.cause]
    if failures and found[-1].attempt.outcome in ("running", "succeeded"):
        verdict, lead = failures[-1], "This is about its last attempt that failed."
    return " ".join(filter(None, (lead, cause_words(verdict), verdict.reason, verdict.hardware_note)))


def _is_shown(view: FleetView, attempt: Attempt) -> bool:
    """One that spans projects names the nodes of each, so a scoped caller must have them all."""
    return all(view.shows_pool(attempt.cluster, pool) for pool in (attempt.pool, *attempt.other_pools))


def _shown(view: FleetView, connection: Connection, cluster: str, run: str) -> list[StoredAttempt]:
    found = read_attempts(connection, _row.cluster == cluster, _row.run == run, latest=_MOST_ATTEMPTS)
    return [each for each in found if _is_shown(view, each.attempt)]


def _redacted(view: FleetView, found: StoredAttempt) -> StoredAttempt:
    """A verdict quotes incidents, and one that spans projects names the others' nodes and work."""
    if view.scope is None:
        return found
    hidden = "There was an incident that involves another project."
    signs = (o if view.shows_id(o.incident_id) else replace(o, summary=hidden) for o in found.verdict.signs)
    return StoredAttempt(found.attempt, judge(found.attempt, tuple(signs)))


def _name(attempt: Attempt) -> str:
    if attempt.run.startswith("slurm/"):
        return attempt.run.removeprefix("slurm/")
    return min(attempt.pods, default=attempt.run)


def _summary(found: Sequence[StoredAttempt]) -> Run:
    attempts, (last, verdict) = [each.attempt for each in found], (found[-1].attempt, found[-1].verdict)
    exit = None if last.ended_ms is None else last.exit
    waits_ms = [each.started_ms - each.queued_ms for each in attempts if each.queued_ms]
    return Run(
        **{name: getattr(last, name) for name in ("cluster", "run", "namespace", "workload", "team", "user")},
        name=_name(last),
        source=last.source,
        outcome=last.outcome,
        queued_s=sum(waits_ms) / 1000 if waits_ms else None,
        started_at=to_datetime(attempts[0].started_ms),
        ended_at=None if last.ended_ms is None else to_datetime(last.ended_ms),
        restarts=max(last.restarts, len(attempts) - 1),
        nodes=last.nodes,
        gpu_count=round(last.gpu_count, 3),
        exit_reason=exit.reason or None if exit else None,
        exit_code=exit.code if exit else None,
        signal=signal_of(exit) if exit else None,
        cause=verdict.cause,
        is_settled=verdict.is_settled,
        hardware=None if last.outcome in ("running", "succeeded") else verdict.hardware,
        summary=f"It {exit_words(exit)}." if exit else "It is running.",
    )


def _retried(view: FleetView, connection: Connection, first: Attempt) -> str | None:
    """A Job makes a new pod for each retry, after a back-off of six minutes at most."""
    if not (first.batch_job and first.queued_ms):
        return None
    made_at, key = to_datetime(first.queued_ms), WorkloadKey(first.cluster, first.namespace, first.workload)
    lately = _row.ended_at.between(to_datetime(first.queued_ms - 2 * AFTER_EXIT_MS), made_at)
    earlier = read_attempts(connection, key.condition, has_failed(), lately, _row.run != first.run, latest=2)
    own = [
        o.attempt for o in earlier if o.attempt.batch_job == first.batch_job and _is_shown(view, o.attempt)
    ]
    return _name(own[-1]) if own else None


def _cost(view: FleetView, found: Sequence[StoredAttempt], now_ms: int) -> RunCost:
    gpu_hours, usd, failed_usd, unpriced = 0.0, Decimal(0), Decimal(0), False
    for attempt, verdict in ((each.attempt, each.verdict) for each in found):
        hours = ((attempt.ended_ms or now_ms) - attempt.started_ms) / HOUR_MS
        by_model: dict[str, float] = defaultdict(float)
        for gpu in attempt.held:
            by_model[gpu.model] += gpu.share
        # GPUs that no collector saw are most likely of the same model as the rest.
        by_model[next(iter(by_model), "")] += attempt.gpu_count - sum(by_model.values())
        for model, gpus in by_model.items():
            rate = view.prices.rate(
                model, attempt.cluster, attempt.pool, attempt.capacity, attempt.started_ms
            )
            amount = Decimal(str(gpus * hours)) * rate.usd_per_hour
            gpu_hours, usd, unpriced = gpu_hours + gpus * hours, usd + amount, unpriced or not rate.priced
            failed_usd += amount if verdict.cause else 0
    currency, first = view.prices.currency, found[0].attempt
    scope = Scope(first.cluster, to_datetime(first.started_ms))
    booked = find_goodput(
        view.database, scope, only={"run": first.run}, projects=view.projects, currency=currency
    )
    cost = RunCost(
        gpu_hours=round(gpu_hours, 6),
        usd=round_usd(usd),
        failed_usd=round_usd(failed_usd),
        currency=currency,
        unpriced=unpriced,
        goodput=None if booked.goodput is None else Goodput(**booked.totals()),
        summary="",
    )
    return replace(cost, summary=" ".join(_cost_words(cost)))


def _cost_words(cost: RunCost) -> Iterator[str]:
    words = f"About {money(cost.usd, cost.currency)} for {cost.gpu_hours:,.1f} GPU-hours"
    words += ", at the fallback rate" * cost.unpriced
    if 0 < cost.failed_usd < cost.usd:
        words += f", of which {money(cost.failed_usd, cost.currency)} went to attempts that failed"
    yield f"{words}."
    if (booked := cost.goodput) and booked.goodput is not None:
        yield f"Its goodput is {percent(booked.goodput)}."
        by_size = sorted(booked.lost_usd_by_cause.items(), key=lambda each: -each[1])
        parts = [
            f"{CAUSE_NAMES[cause].lower()} {money(usd, booked.currency)}"
            for cause, usd in by_size
            if to_cents(usd)
        ]
        if parts:
            yield f"It lost {money(booked.lost_usd, booked.currency)}: {listed(parts, len(parts))}."
