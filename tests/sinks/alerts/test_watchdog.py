"""Someone watches the watcher."""

import time

from sqlalchemy import insert, update

from schemas.clock import to_ms
from sinks.database import tables
from tests.support.alerting import DOWN
from tests.support.commands import service
from tests.support.receivers import receiver
from tests.support.scenarios import Scenario, heartbeat, records
from tests.support.services import wait_for


def told(webhook):
    return [
        (each["type"].rpartition(".")[2], each["data"]["kind"], each["data"]["cluster"])
        for each in webhook.received
    ]


def report(fleet, data_age_s, lag_records, name="east"):
    """As a worker that is alive would."""
    values = {
        "last_time_ms": to_ms(fleet.now) - 1000 * data_age_s,
        "lag_records": lag_records,
        "polled_at": fleet.now,
    }
    with fleet.database.transaction() as connection:
        if not connection.execute(
            update(tables.clusters).where(tables.clusters.c.name == name).values(values)
        ).rowcount:
            row = {"name": name, "epoch": 1, "next_offset": 1, "undecodable_messages": 0, "live": True}
            row["stored_at"] = fleet.now
            connection.execute(insert(tables.clusters).values(row | values | {"own_settings": ""}))


def test_a_worker_that_is_behind_is_told_from_a_quiet_cluster(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for age_s, lag_records in ((5, 100), (400, 90_000), (500, 0), (5, 0)):
        for _ in range(2):
            fleet.skip(61)
            report(fleet, age_s, lag_records)
            fleet.tick()
            fleet.tick()
    assert told(webhook) == [
        (what, kind, "east") for kind in ("worker_behind", "cluster_quiet") for what in ("opened", "resolved")
    ]
    assert "7 min behind on east, with 90,000 records" in webhook.received[0]["data"]["summary"]


def test_dead_workers_are_one_alert_and_get_a_minute_to_come_back(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for name in ("east", "west"):
        report(fleet, 0, 0, name)
    for seconds in (3_600, 50):
        fleet.tick(seconds)
    assert webhook.received == []
    for seconds in (11, 0, 1_000):
        fleet.tick(seconds)
    assert told(webhook) == [("opened", "worker_behind", "(all)")]
    assert "No worker is reading east and west" in webhook.received[0]["data"]["summary"]


def test_a_cluster_that_keeps_going_quiet_is_one_incident_that_is_told_each_time(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for age_s in (500, 0, 500):
        report(fleet, age_s, 0)
        for seconds in (0, 61, 0):
            fleet.tick(seconds)
    assert [each[0] for each in told(webhook)] == ["opened", "resolved", "changed"]
    assert [(each["subject"], each["data"]["occurrences"]) for each in webhook.received[::2]] == [
        (webhook.received[0]["subject"], count) for count in (1, 2)
    ]


def test_resolving_its_alert_retires_a_cluster(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    report(fleet, 500, 0)
    for seconds in (0, 61, 0):
        fleet.tick(seconds)
    fleet.command("incidents", "resolve", webhook.received[0]["subject"])
    for seconds in (0, 1_000, 61, 0):
        fleet.tick(seconds)
    assert told(webhook) == [("opened", "cluster_quiet", "east"), ("resolved", "cluster_quiet", "east")]


def test_a_channel_that_keeps_failing_is_reported_on_another(fleet, webhook, slack):
    fleet.configure(webhook_url=webhook.url, slack_webhook_url=slack.url)
    slack.outage = DOWN
    fleet.open("a")
    for seconds in (0, 601, 0):
        fleet.tick(seconds)
    slack.outage = None
    fleet.settle()
    fleet.tick()
    assert [each[:2] for each in told(webhook)[1:]] == [
        ("opened", "channel_failing"),
        ("resolved", "channel_failing"),
    ]
    assert len(slack.received) == 1


def test_running_services_notice_silence_and_a_dead_worker_but_not_a_replays_end(
    deployment, webhook, tmp_path, monkeypatch
):
    log, beats = tmp_path / "services.log", iter(range(100_000))

    def speak():
        deployment.send(
            "live",
            [heartbeat("n1", time.time_ns() // 10**6, next(beats))],
            {"message.timestamp.type": "LogAppendTime"},
        )

    def has_told(*expected):
        return lambda: expected in told(webhook)

    deployment.send("replayed", records(Scenario(1, 1)))
    speak()
    with receiver() as monitor:
        for name, value in {"QUIET_AFTER_S": 2, "BEHIND_AFTER_S": 4, "HEARTBEAT_URL": monitor.url}.items():
            monkeypatch.setenv(f"WARPVANE_NOTIFY_{name}", str(value))
        with service(log, "process") as worker, service(log, "notify", "--webhook", webhook.url):
            wait_for(has_told("opened", "cluster_quiet", "live"), log.read_text)
            wait_for(lambda: speak() or has_told("resolved", "cluster_quiet", "live")(), log.read_text)
            webhook.received.clear()
            worker.kill()
            wait_for(has_told("opened", "worker_behind", "live"), log.read_text)
            assert monitor.received
    assert deployment.sql("SELECT DISTINCT cluster FROM incidents") == [("live",)]
    assert "s3cr3t" not in log.read_text()
