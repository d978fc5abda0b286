"""Makes the report on lemons for whoever asks, from the ranking of the whole fleet."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cache

from schemas.clock import DAY_MS, to_datetime, to_ms
from schemas.text import counted, listed
from sinks.database.connection import Database
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.reliability import wording
from warpvane.reliability.models import (
    Durations,
    FailingGpu,
    LemonReport,
    ModelReliability,
    NodeRank,
    RepairTimes,
)
from warpvane.reliability.ranking import LEAST_FAILURES, Ranking, Record, rank_nodes
from warpvane.reliability.service import ServedNode, Span
from warpvane.reliability.statistics import time_between

# A week has too few failures to tell a lemon from bad luck.
USUAL_PERIOD = timedelta(days=30)
_MOST_OTHERS, _MOST_INCIDENTS = 10, 20
# With so few, only a very bad node stands out, and "no lemon" alone would mislead.
_FEW_PEERS = 2
# The share of a node's failures at which one card is the culprit.
_CARDS_SHARE = 0.7

# Whether a cluster's pool is to be shown.
Shows = Callable[[str, str], bool]


def find_ranking(
    database: Database, since: datetime, until: datetime, settings: DetectionSettings
) -> Ranking:
    with database.transaction(write=False) as connection:
        return rank_nodes(connection, Span(max(to_ms(since), DAY_MS), max(to_ms(until), DAY_MS)), settings)


def shown_records(ranking: Ranking, shows: Shows) -> list[Record]:
    """A node that came from another project in the period has that project's faults on its record."""
    is_shown = cache(shows)
    return [o for o in ranking.records if all(is_shown(o.key[0], pool) for pool in o.node.pools)]


def lemon_report(ranking: Ranking, shows: Shows) -> LemonReport:
    """Lemons come by the time that they have been out of service, and so do all but the oddest others."""
    records = shown_records(ranking, shows)
    present = [each for each in records if not each.node.has_left]
    lemons = [as_rank(each) for each in present if each.findings]
    others = [each for each in present if not each.findings and _is_notable(each)]
    others.sort(key=lambda o: (-o.node.hours_out_after_failures, _p_value(o), -len(o.own_failures)))
    # Half of the places go to the least likely, so that neither kind of trouble crowds out the other.
    oddest = sorted(filter(_is_odd, others), key=lambda o: (_p_value(o), -len(o.own_failures)))
    others = list({each.key: each for each in (*oddest[: _MOST_OTHERS // 2], *others)}.values())
    return LemonReport(
        since=to_datetime(ranking.period.start_ms),
        until=to_datetime(ranking.period.end_ms),
        nodes_seen=len(records),
        nodes_compared=sum(bool(each.tests) for each in records),
        lemons=sorted(lemons, key=lambda o: (-o.out_of_service_hours, -o.jobs_killed, o.p_value)),
        others=[as_rank(each) for each in others[:_MOST_OTHERS]],
        models=list(_models(records)),
        repair=repair_times([each.node for each in records], ranking.period),
        notes=list(_notes(ranking, records)),
    )


def _p_value(record: Record) -> float:
    return min((each.p_value for each in record.tests.values()), default=1)


def _is_odd(record: Record) -> bool:
    return len(record.own_failures) >= LEAST_FAILURES or _p_value(record) < 0.01


def _is_notable(record: Record) -> bool:
    """A node may be out of service for a failure from before the period."""
    return bool(record.own_failures or record.node.hours_out_after_failures) or _is_odd(record)


def _culprit(record: Record) -> FailingGpu | None:
    if (card := record.card) is None:
        return None
    here = sum(each.first.node == record.key for each in card.failures)
    if here < _CARDS_SHARE * len(record.own_failures):
        return None
    return FailingGpu(
        label=card.ref.label,
        uuid=card.ref.uuid,
        serial=card.serial,
        failures=len(card.failures),
        expected_failures=round(record.tests["gpu_failures"].expected, 3),
        nodes=len({each.first.node for each in card.failures}),
    )


def as_rank(record: Record) -> NodeRank:
    tests, gpu = record.tests, _culprit(record)
    expected = tests["failures"].expected if tests else None
    hours_out = (
        None if expected is None or record.usual_hours_out is None else expected * record.usual_hours_out
    )
    failures = [*record.own_failures, *(record.card.failures if gpu and record.card else ())]
    ids = dict.fromkeys(each.first.incident_id for each in sorted(failures, key=lambda o: -o.at_ms))
    shares = record.by_owner.values()
    return wording.worded(
        NodeRank(
            cluster=record.key[0],
            node=record.key[1],
            pool=record.node.pool,
            model=record.node.model,
            is_lemon=bool(record.findings),
            findings=record.findings,
            p_value=float(f"{_p_value(record):.3g}") if tests else None,
            q_value=float(f"{min(each.q_value for each in tests.values()):.3g}") if tests else None,
            gpu=gpu,
            failures=len(record.own_failures),
            expected_failures=_rounded(expected),
            jobs_killed=record.jobs_killed,
            failed_jobs=round(sum(each.failed for each in shares), 2),
            expected_failed_jobs=_rounded(sum(each.expected for each in shares) if shares else None),
            out_of_service_hours=round(record.node.hours_out_after_failures, 2),
            expected_out_of_service_hours=_rounded(hours_out),
            in_service_hours=round(record.hours, 2),
            load=_rounded(record.load),
            incident_ids=tuple(filter(None, ids))[:_MOST_INCIDENTS],
        ),
        record,
    )


def _rounded(value: float | None, digits: int = 3) -> float | None:
    return None if value is None else round(value, digits)


def _models(records: Sequence[Record]) -> Iterator[ModelReliability]:
    by_model: dict[str, list[Record]] = defaultdict(list)
    for each in records:
        by_model[each.node.model].append(each)
    for model, own in sorted(by_model.items()):
        gpu_hours, failures = sum(o.hours * o.node.gpus for o in own), sum(len(o.failures) for o in own)
        mean, low, high = time_between(failures, gpu_hours)
        yield ModelReliability(
            model=model,
            nodes=len(own),
            gpus=sum(each.node.gpus for each in own),
            gpu_hours=round(gpu_hours, 1),
            failures=failures,
            mtbf_gpu_hours=_rounded(mean, 1),
            low_gpu_hours=round(low, 1),
            high_gpu_hours=_rounded(high, 1),
        )


def repair_times(nodes: Sequence[ServedNode], period: Span) -> RepairTimes:
    outages = [
        (node, each) for node in nodes for each in node.outages if each.is_failure and not each.has_left
    ]
    returned_s = [
        (o.end_ms - o.start_ms) / 1000 for _, o in outages if o.end_ms and o.end_ms >= period.start_ms
    ]
    waiting_s = [max(node.period.end_ms - o.start_ms, 0) / 1000 for node, o in outages if o.end_ms is None]
    return RepairTimes(Durations.of(returned_s), len(waiting_s), _rounded(max(waiting_s, default=None), 0))


def _notes(ranking: Ranking, records: Sequence[Record]) -> Iterator[str]:
    if alone := sum(not each.tests for each in records):
        yield (
            f"{counted(alone, 'node')} could not be tested, which takes time in service and "
            "another node of the same model in the same cluster."
        )
    failing = [
        o for o in records if len(o.own_failures) >= LEAST_FAILURES and not (o.findings or o.node.has_left)
    ]
    failing = [each for each in failing if each.hours and each.peers <= _FEW_PEERS]
    if failing:
        failing.sort(key=lambda each: -len(each.own_failures))
        named = listed([f"{each.key[1]} ({len(each.own_failures)} times)" for each in failing])
        yield f"These keep failing, but have too few peers to show that they are lemons: {named}."
    first_ms: dict[str, int] = {}
    for each in records:
        first_ms[each.key[0]] = min(
            first_ms.get(each.key[0], ranking.period.end_ms), each.node.stays[0].start_ms
        )
    known_ms = ranking.runs_known_from_ms
    if unknown := sorted(first_ms.keys() - known_ms.keys()):
        yield f"No run is stored for {listed(unknown)}, so load and failed jobs are unknown there."
    if late := sorted(
        name for name in first_ms.keys() & known_ms if known_ms[name] > first_ms[name] + DAY_MS
    ):
        day = to_datetime(max(known_ms[name] for name in late))
        yield f"Runs in {listed(late)} are stored from {day:%Y-%m-%d}, so earlier load and jobs are unknown."
