"""Tests every node against its peers, which are the nodes of its cluster with the same model of GPU."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.reliability.cards import Card, find_cards
from warpvane.reliability.failures import Failure, find_failures
from warpvane.reliability.models import Finding
from warpvane.reliability.runs import Runs, Share, read_runs
from warpvane.reliability.service import NodeKey, ServedNode, Span, read_nodes
from warpvane.reliability.statistics import Floats, adjusted, chance_among, chance_of, compare

# The share of named lemons that may be chance, if the model of sound nodes is right. It never quite is.
FALSE_DISCOVERY_RATE = 0.05
# One or two failures are no pattern, however rare they are among its peers.
LEAST_FAILURES = 3
_LEAST_OWNERS = 3
# Whether a job fails is mostly up to the job, so sound nodes differ less in that than in their faults.
_LEAST_FAULT_SPREAD, _LEAST_JOB_SPREAD = 0.25, 0.05


class Test(NamedTuple):
    observed: float
    expected: float
    p_value: float
    q_value: float = 1.0


@dataclass
class Record:
    """All that is known of one node in the period."""

    key: NodeKey
    node: ServedNode
    # Every failure, and those that did not leave with a replaced card.
    failures: list[Failure]
    own_failures: list[Failure]
    hours: float
    load: float | None
    jobs_killed: int
    by_owner: Mapping[str, Share]
    peers: int = 0
    peers_load: float | None = None
    # Per failure of its peers.
    usual_hours_out: float | None = None
    card: Card | None = None
    tests: dict[Finding, Test] = field(default_factory=dict)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(name for name, test in self.tests.items() if test.q_value <= FALSE_DISCOVERY_RATE)

    @property
    def failing_owners(self) -> int:
        return sum(each.failed > each.expected for each in self.by_owner.values())


class Ranking(NamedTuple):
    period: Span
    records: list[Record]
    runs_known_from_ms: Mapping[str, int]


def rank_nodes(connection: Connection, period: Span, settings: DetectionSettings) -> Ranking:
    """Always the whole fleet, so that a node's verdict doesn't depend on who asks."""
    nodes, runs = read_nodes(connection, period), read_runs(connection, period)
    failures = find_failures(connection, nodes, period, settings, runs.lost_nodes)
    cards, own_failures = find_cards(connection, failures, period.end_ms)
    records = [
        Record(
            key,
            node,
            failures.get(key, []),
            own_failures.get(key, []),
            node.hours_in_service(),
            _load(key, node, runs),
            len(runs.killed_ms.get(key, ())) if key in failures else 0,
            runs.by_owner.get(key, {}),
        )
        for key, node in sorted(nodes.items())
    ]
    sizes = Counter(_group(each) for each in records if each.hours)
    for each in records:
        each.peers = sizes[_group(each)] - 1 if each.hours else 0
    # One peer is enough, since the test allows for how little is known of the peers' rate.
    if compared := [each for each in records if each.peers]:
        _test(compared, cards)
    return Ranking(period, records, runs.known_from_ms)


def _group(record: Record) -> tuple[str, str]:
    """Clusters differ in what is watched: one without kernel logs would make the others look bad."""
    return record.key[0], record.node.model


def _load(key: NodeKey, node: ServedNode, runs: Runs) -> float | None:
    if key[0] not in runs.known_from_ms:
        return None
    known = Span(runs.known_from_ms[key[0]], node.period.end_ms)
    gpu_hours = node.gpus * (node.hours_in_service(known) or node.hours_in_service())
    return min(runs.held_gpu_hours.get(key, 0) / gpu_hours, 1) if gpu_hours else None


def _test(records: list[Record], cards: list[Card]) -> None:
    group = np.unique([repr(_group(each)) for each in records], return_inverse=True)[1]

    def column(values: Iterator[float]) -> Floats:
        return np.fromiter(values, float)

    def per_group(values: Floats, weights: Floats) -> list[float | None]:
        sums = zip(np.bincount(group, values)[group], np.bincount(group, weights)[group], strict=True)
        return [float(total / weight) if weight else None for total, weight in sums]

    gpu_hours = column(each.hours * each.node.gpus for each in records)
    # A little of every node's time counts as work, so that peers with no stored run still have some.
    held = gpu_hours * column(1 if each.load is None else max(each.load, 0.02) for each in records)
    counts = column(len(each.failures) for each in records)
    faults = compare(counts, [gpu_hours, held], group, _LEAST_FAULT_SPREAD)
    own_counts = column(len(each.own_failures) for each in records)
    fault_chances = np.where(own_counts >= LEAST_FAILURES, chance_of(own_counts, *faults), 1)

    shares = [_without_worst_owner(each.by_owner) for each in records]
    failed, explained = column(o.failed for o in shares), column(o.expected for o in shares)
    jobs = compare(failed, [explained], group, _LEAST_JOB_SPREAD)
    # Peers whose jobs happen to be sound don't lower what this node's own jobs lead one to expect.
    jobs = jobs._replace(expected=np.maximum(jobs.expected, explained))
    is_pattern = (failed >= LEAST_FAILURES) & (column(o.failing_owners for o in records) >= _LEAST_OWNERS)
    job_chances = np.where(is_pattern, chance_among(failed, column(o.tried for o in shares), *jobs), 1)

    loads, hours_out = per_group(held, gpu_hours), column(o.node.hours_out_after_failures for o in records)
    all_hours_out, all_counts = np.bincount(group, hours_out)[group], np.bincount(group, counts)[group]
    for n, record in enumerate(records):
        record.peers_load = loads[n]
        # Without its own, or one long repair would be what is expected of it.
        if peers_count := all_counts[n] - counts[n]:
            record.usual_hours_out = float((all_hours_out[n] - hours_out[n]) / peers_count)
        record.tests["failures"] = Test(*map(float, (own_counts[n], faults.expected[n], fault_chances[n])))
        if explained[n]:
            record.tests["failed_jobs"] = Test(*map(float, (failed[n], jobs.expected[n], job_chances[n])))
    _test_cards(records, cards, faults.spread)
    _correct(records)


def _without_worst_owner(by_owner: Mapping[str, Share]) -> Share:
    """One person's failures prove nothing about a node, however many they are."""
    rest = sorted(by_owner.values(), key=lambda each: each.failed - each.expected)[:-1]
    return Share(*map(sum, zip(Share(0, 0, 0), *rest, strict=True)))


def _test_cards(records: list[Record], cards: list[Card], spread: Floats) -> None:
    """A card is expected to have its share of the failures of each node that it has been in."""
    places = {each.key: n for n, each in enumerate(records)}
    for card in sorted(cards, key=lambda each: len(each.failures)):
        if card.node not in places or len(card.failures) < 2:
            continue
        home, expected = records[places[card.node]], 0.0
        first_ms = min(each.at_ms for each in card.failures)
        stays = card.stays if any(span.start_ms <= first_ms for _, span in card.stays) else []
        for key, span in stays or [(card.node, home.node.period)]:
            if key in places and (host := records[places[key]]):
                share = host.node.hours_in_service(span) / host.hours / host.node.gpus
                expected += share * host.tests["failures"].expected
        count, expected = len(card.failures), max(expected, 1e-9)
        chance = chance_of(np.array([count], float), np.array([expected]), spread[[places[card.node]]])[0]
        home.card = card
        home.tests["gpu_failures"] = Test(count, expected, float(chance) if count >= LEAST_FAILURES else 1)


def _correct(records: list[Record]) -> None:
    """Each kind of test is a family of its own, and gets a third of the false discoveries.

    Every GPU was tested, though only the worst of each node has a result.
    """
    families: dict[Finding, int] = {
        "failures": len(records),
        "failed_jobs": sum("failed_jobs" in each.tests for each in records),
        "gpu_failures": sum(each.node.gpus for each in records),
    }
    for name, size in families.items():
        tested = [each for each in records if name in each.tests]
        q_values = adjusted(np.array([each.tests[name].p_value for each in tested]), size * len(families))
        for record, q_value in zip(tested, q_values, strict=True):
            record.tests[name] = record.tests[name]._replace(q_value=float(q_value))
