"""The worker's loop, with a consumer whose every answer the test chooses."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition

from schemas.kafka import KafkaSettings
from schemas.wire import encode_message
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs import worker as worker_module
from stream_jobs.owned_cluster import OwnedCluster
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.rebalances import RebalanceListener
from stream_jobs.runner import ClusterRunner
from stream_jobs.settings import WorkerSettings
from stream_jobs.worker import Worker
from tests.support.scenarios import Scenario, records

PARTITION = TopicPartition("lab", 0)
FETCHED = [
    SimpleNamespace(offset=offset, timestamp=time_ms, timestamp_type=1, value=encode_message(message))
    for offset, (time_ms, message) in enumerate(records(Scenario(2, 1)))
]


@pytest.fixture
def worker(one_database):
    """It owns one cluster, and its group is stable."""
    store, settings = SqlStore(one_database, Prices(PriceSettings())), WorkerSettings()
    worker = Worker(KafkaSettings("127.0.0.1:1"), settings, DetectionSettings(), store)
    worker._consumer = SimpleNamespace(assignment=lambda: {PARTITION})
    worker._rebalances = RebalanceListener(worker._consumer)
    worker._rebalances.has_assignment = True
    worker._owned[PARTITION] = OwnedCluster(
        ClusterRunner("lab", store, DetectionSettings()), settings, worker.records, worker._writer
    )
    with worker._feeder, worker._writer:
        yield worker


def test_a_rebalance_can_go_on_while_every_clusters_queue_is_full(worker, monkeypatch):
    monkeypatch.setattr(worker_module, "_MAX_RECORDS", len(FETCHED))
    worker._owned[PARTITION].add(FETCHED)
    worker._rebalances.on_partitions_revoked([PARTITION])

    async def lets_other_tasks_run():
        rejoining = asyncio.create_task(asyncio.sleep(0))
        for _ in range(3):
            await worker._poll()
        return rejoining.done()

    assert asyncio.run(lets_other_tasks_run())


def test_records_that_arrive_during_a_commit_keep_a_drain_going(worker, monkeypatch):
    owned, answers, has_fetched = worker._owned[PARTITION], [{PARTITION: FETCHED}, {}], threading.Event()

    async def getmany(**_):
        batches = answers.pop() if answers else {}
        if batches:
            has_fetched.set()
        return batches

    worker._consumer.getmany = getmany
    # One slow periodic commit takes the whole round.
    monkeypatch.setattr(owned, "is_ready", lambda: True)
    monkeypatch.setattr(worker_module, "_take_turns", lambda _: has_fetched.wait(60) and None)
    assert asyncio.run(worker._poll())
    assert len(owned.waiting) == len(FETCHED)


def is_freed(reference):
    gc.collect()
    return reference() is None


def test_accounts_that_are_being_written_keep_no_dropped_cluster_alive(worker):
    runner = worker._owned.pop(PARTITION).runner
    for each in FETCHED:
        runner.feed(each.offset, each.timestamp, each.value)
    runner.commit(changes_only=True)
    write, pipeline = runner.take_accounts(checkpoint=True), weakref.ref(runner.pipeline)
    del runner
    assert is_freed(pipeline)
    write()


def test_a_cluster_whose_loading_was_abandoned_is_collected_once_that_ends(worker):
    worker._claims[PARTITION] = claim = Future()
    claim.set_running_or_notify_cancel()
    noted = []
    worker._garbage = SimpleNamespace(note_dropped_state=lambda: noted.append(claim.done()))
    worker._keep_claims(set())
    claim.set_result(None)
    assert noted == [True]


def test_the_error_of_a_crashed_cluster_does_not_keep_it_alive(worker, monkeypatch):
    pipeline, stop = weakref.ref(worker._owned[PARTITION].runner.pipeline), asyncio.Event()
    monkeypatch.setattr(ClusterRunner, "feed", lambda *_: 1 / 0)
    # A captured log record would hold the traceback.
    monkeypatch.setattr(worker_module.logger, "disabled", True)
    worker._consumer.pause, worker._keep_reporting = lambda *_: None, lambda: None
    worker._owned[PARTITION].add(FETCHED)
    freed = []

    async def poll():
        await asyncio.sleep(0)
        if worker._owned:
            worker._drop(*worker_module._take_turns(worker._owned))
        freed.append(is_freed(pipeline))
        stop.set()

    worker._poll = poll
    asyncio.run(worker._loop(stop, drain=False))
    assert freed == [True]
