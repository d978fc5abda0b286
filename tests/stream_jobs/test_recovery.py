"""After a lost snapshot, a gap in the log or a restored database, a worker goes on and says so once."""

import asyncio
from contextlib import ExitStack, closing, suppress

import psycopg
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from sqlalchemy import update

import sinks.database.connection
from schemas.cluster import ClusterNode, ClusterState
from schemas.events import Bindings, Inventory, Samples, Timed, as_recording
from schemas.kafka_client import client_options
from schemas.store import StoreUnavailableError
from schemas.wire import encode_message
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner, MemoryRun
from tests.support import services
from tests.support.clocks import booked_minutes, live_log, wrong
from tests.support.commands import run
from tests.support.database_check import play, rows, stored_events, stored_incidents, stored_ledger
from tests.support.scenarios import IDLE, Scenario, at_minute, minute_of, records

SLOW = records(Scenario(40, every_s=30).set(5, 25, [1], sm_clock_mhz=1500, power_w=520))


def offset_of(minute, log=SLOW):
    return next(offset for offset, record in enumerate(log) if record.time_ms >= at_minute(minute))


def start_cold(database, log, minute):
    play(database, log[: offset_of(minute, log)], checkpoint=True)
    with database.transaction() as connection:
        connection.execute(update(tables.snapshots).values(arrays=b"rubbish"))
    play(database, log)
    return [
        (each.kind, each.resolved_at and minute_of(each.resolved_at)) for each in stored_incidents(database)
    ]


def test_a_cold_start_does_not_take_a_narrow_straggler_for_recovered(one_database):
    scenario = Scenario(70, 8, 30).set(sm_activity_pct=60).set(20, gpus=[2], sm_activity_pct=72)
    assert start_cold(one_database, records(scenario), 40) == [("imbalance", None)]


def test_a_cold_start_sees_that_a_gpu_was_reset_while_it_was_unreadable(one_database):
    scenario = (
        Scenario(30, 2, 30)
        .set(ecc_uncorrected=0, steady=True)
        .set(5, 10, [0], ecc_uncorrected=2, steady=True)
    )
    found = start_cold(
        one_database, records(scenario.set(10, 20, [0], ecc_uncorrected=float("nan"), steady=True)), 15
    )
    assert [(kind, ended is not None) for kind, ended in found] == [("memory_errors", True)]


def test_a_new_owner_writes_the_very_same_bytes(one_database, tmp_path):
    with closing(Database(f"sqlite:///{tmp_path}/calm.db")) as calm:
        calm.migrate()
        play(calm, log := records(Scenario(20, 1, 30).set(**IDLE).held_by(None, 14)))
        play(one_database, log[: offset_of(12, log)])
        play(one_database, log)
        ours, theirs = ([row.event for row in rows(each, tables.outbox)] for each in (one_database, calm))
    assert ours == theirs != []


def test_a_snapshot_that_crashes_its_reader_is_only_a_cold_start(one_database, monkeypatch, caplog):
    play(one_database, SLOW[: offset_of(15)], checkpoint=True)
    monkeypatch.setattr(Pipeline, "restore", lambda *_: 1 / 0)
    play(one_database, SLOW)
    assert "start cold: all (ZeroDivisionError)" in caplog.text
    assert [(each.kind, each.resolution) for each in stored_incidents(one_database)] == [
        ("throttling", "recovered")
    ]


def test_a_reader_that_was_away_notices_a_new_topic_that_has_outgrown_the_old(one_database, caplog):
    runner = play(one_database, SLOW[:20])
    value = encode_message(SLOW[19].message)
    for time_ms, wanted_next in ((SLOW[19].time_ms, 20), (SLOW[19].time_ms + 1, 0)):
        runner.verify_again()
        assert (runner.read_from, runner.feed(19, time_ms, value), runner.read_from) == (
            19,
            False,
            wanted_next,
        )
    assert caplog.text.count("made anew") == 1


def test_a_live_topic_that_lost_its_last_records_is_not_taken_twice(one_database):
    def read(log, upto):
        runner = ClusterRunner("test", SqlStore(one_database, Prices(PriceSettings())), DetectionSettings())
        while (offset := runner.read_from) < upto:
            runner.live = True
            runner.feed(offset, log[offset].time_ms, encode_message(log[offset].message))
        runner.commit(checkpoint=True)
        return runner

    lost_at = offset_of(20)
    read(SLOW, lost_at)
    cut_short = SLOW[: lost_at - 2] + SLOW[lost_at:]
    assert read(cut_short, len(cut_short)).pipeline.dropped["repeated"] == 0
    assert sum(row.gpu_ms for row in rows(one_database, tables.ledger)) == 4 * 40 * 60_000


def test_a_worker_of_the_first_schema_can_claim_nothing(database):
    claim = (
        "INSERT INTO clusters (name, epoch, next_offset, undecodable_messages) VALUES ('test', 1, 0, 0) "
        "ON CONFLICT (name) DO UPDATE SET epoch = clusters.epoch + 1"
    )
    play(database, SLOW[:5])
    with pytest.raises(StoreUnavailableError, match="stored_at"), database.transaction() as connection:
        connection.exec_driver_sql(claim)


def test_a_writer_that_froze_within_a_batch_loses_its_locks(postgres_url, monkeypatch):
    with closing(Database(postgres_url)) as database, ExitStack() as frozen:
        database.migrate()
        store = SqlStore(database, Prices(PriceSettings()))
        store.claim("test")
        frozen.enter_context(suppress(psycopg.Error, StoreUnavailableError))
        driver = frozen.enter_context(database.transaction()).connection.driver_connection
        frozen.enter_context(driver.pipeline())
        driver.execute("UPDATE clusters SET next_offset = 99 RETURNING name").fetchall()
        with monkeypatch.context() as impatient:
            impatient.setattr(sinks.database.connection, "FROZEN_MS", 1_000)
            with pytest.raises(StoreUnavailableError, match="lock timeout"):
                store.claim("test")
        assert store.claim("test").offset == 0


def drain(caplog):
    caplog.clear()
    assert run("process", "--drain").returncode == 0
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def test_records_that_expired_unread_are_reported_once_and_booked_as_unmeasured(deployment, caplog):
    deployment.send("lab", SLOW[: offset_of(10)])
    drain(caplog)
    deployment.send("lab", SLOW[offset_of(10) :])

    async def expire():
        admin = AIOKafkaAdminClient(**client_options(deployment.kafka))
        await admin.start()
        partition = TopicPartition(deployment.kafka.telemetry_topic("lab"), 0)
        await admin.delete_records({partition: RecordsToDelete(offset_of(30))})
        await admin.close()

    asyncio.run(expire())
    (said,) = drain(caplog)
    assert f"{offset_of(30) - offset_of(10)} records expired" in said
    assert drain(caplog) == []
    minutes = dict(deployment.sql("SELECT state, sum(gpu_ms) / 4 / 60000 FROM ledger GROUP BY state"))
    assert minutes == {"busy": 20, "unmeasured": 20}


def seldom_repeating(scenario):
    """As collectors do, the node says what it has and who holds it only every five minutes."""
    events = scenario.events()
    state = [each.event for each in events[:2]]
    ticks = {each.time_ms for each in events if isinstance(each.event, Samples)}
    times_ms = ticks & {at_minute(minute) for minute in range(4, 99, 5)}
    repeats = [Timed(time_ms, each) for time_ms in (events[0].time_ms, *times_ms) for each in state]
    return repeats + [each for each in events if not isinstance(each.event, Inventory | Bindings)]


@pytest.mark.parametrize("loss", ["DELETE FROM snapshots", "UPDATE snapshots SET arrays = 'rubbish'"])
def test_a_worker_without_its_snapshot_warms_up_and_repeats_nothing(deployment, monkeypatch, loss):
    staying = Scenario(40, 2, 30).xid(18, 31).xid(22, 79, 1)
    # Its cursor is dropped with the snapshot, and the warm-up meets its last samples again.
    leaving = Scenario(15, 2, 30, node="gone").silent(14.7, 16).event(14, ClusterState(0, 1, ()))
    leaving.event(1, ClusterState(0, 1, (ClusterNode(name="gone", state="ready"),)))
    log = list(
        as_recording(
            sorted(seldom_repeating(staying) + seldom_repeating(leaving), key=lambda each: each.time_ms),
            "test",
        )
    )
    before = log[: offset_of(20.6, log)]
    deployment.send("lab", before)
    assert run("process", "--drain").returncode == 0
    assert deployment.sql("SELECT node FROM ledger_cursors") == [("n1",)]
    deployment.sql(f"{loss} RETURNING 1")
    deployment.send("lab", log[len(before) :])
    fed, feed = [], ClusterRunner.feed
    monkeypatch.setattr(ClusterRunner, "feed", lambda self, *each: fed.append(each[1]) or feed(self, *each))
    assert run("process", "--drain").returncode == 0
    assert min(fed) == at_minute(14)
    with closing(Database(deployment.url)) as database:
        undisturbed = MemoryRun("lab", DetectionSettings()).run(log)
        assert stored_ledger(database, "lab") == list(undisturbed.ledger())
        opened = [
            (each.data.kind, each.data.id)
            for each in stored_events(database, "lab")
            if each.type.endswith("opened")
        ]
    assert sorted(opened) == sorted((each.kind, each.id) for each in undisturbed.incidents())


@pytest.mark.parametrize("by_minutes", [-60, 60])
def test_a_warm_up_does_not_follow_a_step_of_the_clock_again(one_database, by_minutes):
    log = live_log([Scenario(30, every_s=30)], {"n1": wrong(by_minutes, 10)})
    play(one_database, log[: len(log) * 2 // 3], checkpoint=True)
    with one_database.transaction() as connection:
        connection.execute(update(tables.snapshots).values(arrays=b"rubbish"))
    runner = ClusterRunner("test", SqlStore(one_database, Prices(PriceSettings())), DetectionSettings())
    runner.warm_up_from(0)
    for record in log:
        runner.feed_record(record)
    runner.commit(checkpoint=True)
    assert booked_minutes(stored_ledger(one_database)).total() == pytest.approx(30, abs=0.6)


def test_a_database_restored_from_a_backup_is_reported_once_and_catches_up(deployment, postgres, caplog):
    name = deployment.url.rpartition("/")[2]

    def administer(*reports):
        with psycopg.connect(services.postgres_url(postgres.port, "postgres"), autocommit=True) as connection:
            for statement in reports:
                connection.execute(statement)

    deployment.send("lab", SLOW[: offset_of(8)])
    drain(caplog)
    administer(f"CREATE DATABASE {name}_backup TEMPLATE {name}")
    deployment.send("lab", SLOW[offset_of(8) :])
    drain(caplog)
    administer(f"DROP DATABASE {name}", f"ALTER DATABASE {name}_backup RENAME TO {name}")
    (said,) = drain(caplog)
    assert f"a backup, so {len(SLOW) - offset_of(8)} records are read again" in said
    assert drain(caplog) == []
    deployment.assert_undisturbed("lab", SLOW)
