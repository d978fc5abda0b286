"""The service path, as separate processes against real Kafka and real Postgres."""

import asyncio
import signal
from contextlib import closing

import pytest
from aiokafka.admin import AIOKafkaAdminClient

from schemas.kafka_client import client_options
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from stream_jobs.settings import WorkerSettings
from stream_jobs.worker import Worker
from tests.support import services
from tests.support.commands import run_json, service, spawn
from tests.support.end_to_end import XID_LOG, assert_services_give_what_analyze_gives
from tests.support.scenarios import Scenario, records, troubled_fleet
from tests.support.services import wait_for


def test_recording_and_xid_log_give_what_analyze_gives_and_reach_everyone(deployment, write, webhook, slack):
    assert_services_give_what_analyze_gives(deployment, write, webhook, slack)


def test_undecodable_messages_are_counted_set_aside_and_passed(deployment):
    records = troubled_fleet()
    time_ms = records[100].time_ms
    junk = [(time_ms, b"\xff\x00 not json"), (time_ms, b'{"v": 2, "event": {}}'), (time_ms, b"[" * 100_000)]
    deployment.send("dirty", [*records[:100], *junk, *records[90:]])

    assert "set aside 3 undecodable messages" in spawn("process", "--drain").stderr

    assert deployment.sql("SELECT undecodable_messages FROM clusters") == [(3,)]
    letters = deployment.sql("SELECT record_offset, reason, value FROM dead_letters ORDER BY id")
    assert [offset for offset, _, _ in letters] == [100, 101, 102]
    assert (letters[0][2], "schema version 2" in letters[1][1]) == (junk[0][1], True)
    deployment.assert_undisturbed("dirty", records)


def test_workers_that_die_and_a_database_that_restarts_lose_nothing(deployment, postgres, tmp_path):
    records, log = troubled_fleet(), tmp_path / "workers.log"
    quarter = len(records) // 4 + 1
    spawn("migrate")

    def send_part(number):
        for cluster in ("east", "west"):
            deployment.send(cluster, records[number * quarter : (number + 1) * quarter])
        return 2 * min((number + 1) * quarter, len(records))

    with service(log, "process") as first:
        deployment.wait_until_stored(send_part(0), log)
        with service(log, "process") as second:
            wait_for(lambda: deployment.sql("SELECT max(epoch) FROM clusters") != [(1,)], log.read_text)
            deployment.wait_until_stored(send_part(1), log)
            first.kill()
            deployment.wait_until_stored(send_part(2), log)
            postgres.stop()
            try:
                total = send_part(3)
                wait_for(lambda: "reloading" in log.read_text(), log.read_text)
            finally:
                postgres.start()
            deployment.wait_until_stored(total, log)
            second.send_signal(signal.SIGTERM)
            assert second.wait(60) == 0

    assert "Traceback" not in log.read_text()
    for cluster in ("east", "west"):
        deployment.assert_undisturbed(cluster, records)


def test_running_services_take_up_a_new_cluster_through_pgbouncer(
    deployment, postgres, write, webhook, tmp_path
):
    log = tmp_path / "services.log"
    with services.pgbouncer(postgres.port) as bouncer:
        pooled = ["--database", deployment.url.replace(f":{postgres.port}/", f":{bouncer.port}/")]
        with (
            service(log, "process", *pooled),
            service(log, "notify", *pooled, "--webhook", webhook.url) as notify,
        ):
            wait_for(lambda: "watching topics" in log.read_text(), log.read_text)
            spawn(
                "replay",
                write("NVRM: Xid (PCI:0000:3b:00): 95, Uncontained: FBHUB. RST: Yes", "My dmesg.txt"),
            )
            (event,) = wait_for(lambda: webhook.received, log.read_text)
            notify.send_signal(signal.SIGTERM)
            assert notify.wait(60) == 0
    assert (event["data"]["cluster"], event["data"]["severity"]) == ("replay-my-dmesg", "critical")
    assert "WARNING" not in log.read_text()


def test_replay_never_mixes_or_repeats_recordings(deployment, write):
    first, second = write(Scenario(3).csv(), "first.csv"), write(Scenario(4).csv(), "second.csv")
    assert "Published" in spawn("replay", first, "--cluster", "one").stdout
    whole = deployment.read(deployment.kafka.telemetry_topic("one"))

    assert "nothing was sent" in spawn("replay", first, "--cluster", "one").stdout
    assert "another recording" in spawn("replay", second, "--cluster", "one", expect=2).stderr

    deployment.send("cut-short", [(record.timestamp, record.value) for record in whole[:7]])
    spawn("replay", first, "--cluster", "cut-short")
    resumed = deployment.read(deployment.kafka.telemetry_topic("cut-short"))
    assert [(r.timestamp, r.value) for r in resumed] == [(r.timestamp, r.value) for r in whole]

    deployment.send("live", [], {"message.timestamp.type": "LogAppendTime"})
    assert "not made for replays" in spawn("replay", first, "--cluster", "live", expect=2).stderr


def test_draining_with_no_clusters_ends(deployment):
    spawn("process", "--drain")
    assert run_json("incidents") == {"incidents": []}


@pytest.mark.parametrize("command", ["replay", "process"])
def test_a_broker_that_is_down_is_named_in_one_line(command, write, tmp_path):
    (port,) = services.free_ports(1)
    rest = [write(XID_LOG)] if command == "replay" else ["--database", f"sqlite:///{tmp_path}/test.db"]
    (line,) = spawn(command, "--kafka", f"127.0.0.1:{port}", *rest, expect=2).stderr.splitlines()
    assert f"Kafka at 127.0.0.1:{port}" in line


@pytest.mark.parametrize("minutes", [2, 20], ids=["shorter", "longer"])
def test_a_topic_that_was_made_anew_is_read_from_its_start(deployment, minutes):
    deployment.send("lab", records(Scenario(10))[:-1])
    spawn("process", "--drain")

    async def delete():
        admin = AIOKafkaAdminClient(**client_options(deployment.kafka))
        await admin.start()
        await admin.delete_topics([topic := deployment.kafka.telemetry_topic("lab")])
        while topic in await admin.list_topics():
            await asyncio.sleep(0.1)
        await admin.close()

    asyncio.run(delete())
    later = records(Scenario(minutes, node="n2").xid(0.1, 79))
    deployment.send("lab", [(time_ms + 3_600_000, message) for time_ms, message in later])
    assert "made anew" in spawn("process", "--drain").stderr
    assert [each["xids"][0]["count"] for each in run_json("incidents", "--kind", "xid")["incidents"]] == [1]
    assert deployment.sql("SELECT next_offset FROM snapshots") == [(len(later),)]


def test_a_crash_in_one_clusters_pipeline_holds_up_no_other(deployment, monkeypatch, caplog):
    log, feed = records(Scenario(2, 1, 30)), ClusterRunner.feed
    for cluster in ("a", "b", "bb", "c"):
        deployment.send(cluster, log)
    claim = SqlStore.claim
    monkeypatch.setattr(SqlStore, "claim", lambda self, name: {}[name] if name == "bb" else claim(self, name))
    monkeypatch.setattr(
        ClusterRunner, "feed", lambda self, *record: 1 / 0 if self.cluster == "b" else feed(self, *record)
    )

    def others_are_done():
        offsets = deployment.sql("SELECT next_offset FROM clusters ORDER BY name")
        return offsets == [(len(log),), (0,), (len(log),)] and "ZeroDivisionError" in caplog.text

    async def work(store):
        settings, stop = WorkerSettings(deployment.kafka.anomaly_topic, commit_every_s=1), asyncio.Event()
        working = asyncio.create_task(
            Worker(deployment.kafka, settings, DetectionSettings(), store).run(stop)
        )
        try:
            await asyncio.to_thread(wait_for, lambda: working.done() or others_are_done(), "the others")
        finally:
            stop.set()
            await working

    with closing(Database(deployment.url)) as database:
        database.migrate()
        asyncio.run(work(SqlStore(database, Prices(PriceSettings()))))
    assert all(f"telemetry.{name} can't be processed" in caplog.text for name in ("b", "bb"))
    deployment.assert_undisturbed("c", log)
