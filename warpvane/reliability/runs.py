"""What stored runs say of each node: its load, and the runs that failed there."""

from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Text, case, cast, func, or_, select

from schemas.clock import DAY_MS, HOUR_MS, to_datetime, to_ms
from schemas.runs import NODE_LOST
from sinks.database import tables
from warpvane.reliability.service import NodeKey, Span

# No fault was seen, and yet the node may be behind these. The other causes say nothing about it.
_UNEXPLAINED = ("application", "unknown")
# A rate of failure that is known from fewer runs than this leans on that of the owner, or of the fleet.
_PRIOR_RUNS = 5


class _Gpu(Struct, gc=False):
    share: float = 1.0


class _Exit(Struct, gc=False):
    at_ms: int
    reason: str = ""


class _Attempt(Struct):
    """Only the fields that are needed, since a month has many attempts."""

    started_ms: int
    ended_ms: int | None = None
    exit: _Exit | None = None
    user: str = ""
    gpus: dict[str, list[_Gpu]] = {}


class _Verdict(Struct):
    blamed_nodes: tuple[str, ...] = ()


_decode_attempt, _decode_verdict = (
    msgspec.json.Decoder(_Attempt).decode,
    msgspec.json.Decoder(_Verdict).decode,
)
_share_of = attrgetter("share")


class Share(NamedTuple):
    """An owner's runs on a node, those that failed, and how many would at its workloads' own rates."""

    tried: float
    failed: float
    expected: float


@dataclass
class Runs:
    held_gpu_hours: dict[NodeKey, float] = field(default_factory=lambda: defaultdict(float))
    # When each run ended that a fault of the node is blamed for.
    killed_ms: dict[NodeKey, list[int]] = field(default_factory=lambda: defaultdict(list))
    lost_nodes: list[tuple[NodeKey, int]] = field(default_factory=list)
    by_owner: dict[NodeKey, dict[str, Share]] = field(default_factory=lambda: defaultdict(dict))
    # By cluster, the time from which runs are known.
    known_from_ms: dict[str, int] = field(default_factory=dict)


class _Trial(Struct, frozen=True, gc=False):
    """A workload's runs on one node in one day are one trial, so that a crash loop fails once."""

    node: NodeKey
    owner: str
    workload: str
    day: int


def _known_from_ms(connection: Connection, period: Span) -> dict[str, int]:
    """A run that was under way at the upgrade started before any was stored, so this goes by their ends."""
    row, last_day_ms = tables.run_attempts.c, period.end_ms - DAY_MS
    query = select(row.cluster, func.min(row.ended_at)).where(row.started_at < to_datetime(period.end_ms))
    return {
        cluster: max(min(to_ms(first), last_day_ms) if first else last_day_ms, period.start_ms)
        for cluster, first in connection.execute(query.group_by(row.cluster))
    }


def read_runs(connection: Connection, period: Span) -> Runs:
    row, runs = tables.run_attempts.c, Runs(known_from_ms=_known_from_ms(connection, period))
    known = defaultdict(
        lambda: period, {o: Span(at_ms, period.end_ms) for o, at_ms in runs.known_from_ms.items()}
    )
    verdict = case((row.cause.in_(("hardware", "driver")), cast(row.verdict, Text)))
    columns = row.cluster, row.namespace, row.workload, row.team, row.outcome, row.cause, row.gpus
    query = select(*columns, cast(row.attempt, Text), verdict).where(
        row.started_at < to_datetime(period.end_ms),
        or_(row.ended_at.is_(None), row.ended_at >= to_datetime(period.start_ms)),
    )
    # For each trial, the largest share that its node had in any run, and in any failed run.
    tried: dict[_Trial, float] = {}
    failed: dict[_Trial, float] = {}
    for cluster, namespace, workload, team, outcome, cause, gpus, text, blame in connection.execute(
        query.execution_options(yield_per=2_000)
    ):
        attempt = _decode_attempt(text)
        if not attempt.gpus:
            continue
        end_ms, share = attempt.ended_ms or period.end_ms, 1 / len(attempt.gpus)
        hours = Span(attempt.started_ms, end_ms).within(known[cluster]).length_ms / HOUR_MS
        has_ended = attempt.ended_ms is not None and end_ms < period.end_ms
        is_trial = has_ended and (outcome == "succeeded" or cause in _UNEXPLAINED)
        for node, own in attempt.gpus.items():
            runs.held_gpu_hours[cluster, node] += hours * (sum(map(_share_of, own)) or gpus * share)
            if is_trial:
                trial = _Trial((cluster, node), attempt.user or namespace or team, workload, end_ms // DAY_MS)
                tried[trial] = max(tried.get(trial, 0), share)
                if cause:
                    failed[trial] = max(failed.get(trial, 0), share)
        if blame and attempt.exit and has_ended:
            for node in _decode_verdict(blame).blamed_nodes:
                runs.killed_ms[cluster, node].append(attempt.exit.at_ms)
                if attempt.exit.reason in NODE_LOST:
                    runs.lost_nodes.append(((cluster, node), attempt.exit.at_ms))
    _add_shares(runs, tried, failed)
    return runs


def _sum_by_workload(trials: dict[_Trial, float]) -> dict[tuple[str, ...], float]:
    """By cluster, owner and workload, and also by the first one and the first two of those."""
    sums: dict[tuple[str, ...], float] = defaultdict(float)
    for trial, share in trials.items():
        sums[trial.node[0], trial.owner, trial.workload] += share
    for group, count in list(sums.items()):
        sums[group[:1]] += count
        sums[group[:2]] += count
    return sums


def _add_shares(runs: Runs, tried: dict[_Trial, float], failed: dict[_Trial, float]) -> None:
    """A rate includes the node's own runs, so a job that fails wherever it lands is expected to."""
    tries, failures = _sum_by_workload(tried), _sum_by_workload(failed)
    rates: dict[tuple[str, ...], float] = {}
    for group in sorted(tries, key=len):
        prior = rates.get(group[:-1], failures[group] / tries[group])
        rates[group] = (failures[group] + _PRIOR_RUNS * prior) / (tries[group] + _PRIOR_RUNS)
    for trial, share in tried.items():
        own = runs.by_owner[trial.node]
        size, count, expected = own.get(trial.owner, (0, 0, 0))
        rate = rates[trial.node[0], trial.owner, trial.workload]
        own[trial.owner] = Share(size + share, count + failed.get(trial, 0), expected + share * rate)
