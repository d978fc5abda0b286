"""Whose turn it is, and when a snapshot is taken."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from schemas.wire import encode_message
from sinks.database import tables
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs import owned_cluster
from stream_jobs.owned_cluster import OwnedCluster, RecordCounts
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from stream_jobs.settings import WorkerSettings
from tests.support.database_check import rows
from tests.support.scenarios import START_MS, Scenario, records


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0.0, time=lambda: 0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(owned_cluster, "time", clock)
    return clock


@pytest.fixture
def writer():
    with ThreadPoolExecutor(1) as writer:
        yield writer


@pytest.fixture
def own(one_database, clock, writer):
    store = SqlStore(one_database, Prices(PriceSettings()))

    def own(name, scenario):
        runner = ClusterRunner(name, store, DetectionSettings())
        owned = OwnedCluster(runner, WorkerSettings(), RecordCounts(), writer)
        fetched = [
            SimpleNamespace(offset=offset, timestamp=time_ms, timestamp_type=1, value=encode_message(message))
            for offset, (time_ms, message) in enumerate(records(scenario)[:-1])
        ]
        owned.add(fetched)
        return owned

    return own


def turns(clusters, clock, count):
    """Each turn feeds one record, and takes a twentieth of a second."""
    taken = []
    for _ in range(count):
        owned = min(clusters, key=OwnedCluster.place_in_line)
        clock.now_s += 0.05
        owned.take_turn(0)
        taken.append(owned.runner.cluster)
    return taken


def test_a_cluster_goes_first_until_its_log_line_is_fed(own, clock):
    clusters = [own("quiet", Scenario(5, 1)), faulty := own("faulty", Scenario(5, 1).xid(0.5, 79))]
    before = 1 + next(each.offset for each in faulty.waiting if b"xid" in each.value)
    assert turns(clusters, clock, before + 4) == ["faulty"] * before + ["quiet", "faulty"] * 2


def test_a_backlog_with_log_lines_starves_no_other_cluster(own, clock):
    clusters = [own("quiet", Scenario(5, 1)), own("faulty", Scenario(30, 1).xid(29, 79))]
    assert turns(clusters, clock, 90).count("quiet") == 2


def test_snapshots_come_with_every_third_flush_of_the_ledger(own, clock, writer, one_database):
    owned, saved = own("lab", Scenario(40, 1)), set()
    times_ms = [each.timestamp for each in owned.waiting]
    while owned.waiting:
        clock.now_s = (owned.waiting[0].timestamp - START_MS) / 1000
        owned.take_turn(0)
        writer.submit(int).result()
        saved |= {row.next_offset for row in rows(one_database, tables.snapshots)}
    minutes = [(times_ms[offset] - START_MS) // 60_000 for offset in sorted(saved) if offset]
    assert [minute % 15 for minute in minutes] == [minutes[0]] * len(minutes)
    assert len(minutes) >= 2
    assert minutes[0] % 5 == 0
