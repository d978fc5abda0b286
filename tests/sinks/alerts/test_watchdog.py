"""The watchdog alerts on a dead or slow worker, a quiet cluster and a failing channel."""

import time

import pytest

from tests.support.alerting import DOWN
from tests.support.commands import service
from tests.support.receivers import receiver
from tests.support.scenarios import Scenario, heartbeat, records
from tests.support.services import wait_for
from tests.support.watchdog import received_events, report_lag


def test_a_worker_that_is_behind_is_distinguished_from_a_quiet_cluster(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for age_s, lag_records in ((5, 100), (400, 90_000), (500, 0), (5, 0)):
        for _ in range(2):
            fleet.skip(61)
            report_lag(fleet, age_s, lag_records)
            fleet.tick()
            fleet.tick()
    assert received_events(webhook) == [
        (what, kind, "east") for kind in ("worker_behind", "cluster_quiet") for what in ("opened", "resolved")
    ]
    assert "7 min behind on east, with 90,000 records" in webhook.received[0]["data"]["summary"]


def test_dead_workers_are_one_alert_and_get_a_minute_to_come_back(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for name in ("east", "west"):
        report_lag(fleet, 0, 0, name)
    for seconds in (3_600, 50):
        fleet.tick(seconds)
    assert webhook.received == []
    for seconds in (11, 0, 1_000):
        fleet.tick(seconds)
    assert received_events(webhook) == [("opened", "worker_behind", "(all)")]
    assert "No worker is reading east and west" in webhook.received[0]["data"]["summary"]


def test_a_cluster_that_keeps_going_quiet_is_one_incident_that_notifies_each_time(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for age_s in (500, 0, 500):
        report_lag(fleet, age_s, 0)
        for seconds in (0, 61, 0):
            fleet.tick(seconds)
    assert [each[0] for each in received_events(webhook)] == ["opened", "resolved", "changed"]
    assert [(each["subject"], each["data"]["occurrences"]) for each in webhook.received[::2]] == [
        (webhook.received[0]["subject"], count) for count in (1, 2)
    ]


def test_resolving_its_alert_retires_a_cluster(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    report_lag(fleet, 500, 0)
    for seconds in (0, 61, 0):
        fleet.tick(seconds)
    fleet.command("incidents", "resolve", webhook.received[0]["subject"])
    for seconds in (0, 1_000, 61, 0):
        fleet.tick(seconds)
    assert received_events(webhook) == [
        ("opened", "cluster_quiet", "east"),
        ("resolved", "cluster_quiet", "east"),
    ]


@pytest.mark.parametrize(
    ("action", "is_a_worker_alive", "alerts"),
    [("resolve", False, 2), ("resolve", True, 1), ("false-positive", False, 1)],
    ids=["the worker stays dead", "the topic was deleted", "it is meant to be so"],
)
def test_resolving_an_unread_clusters_alert_hides_no_dead_worker(
    fleet, webhook, action, is_a_worker_alive, alerts
):
    def alerts_after(*waits_s):
        for seconds in waits_s:
            fleet.skip(seconds)
            if is_a_worker_alive:
                report_lag(fleet, 0, 0, "west")
            fleet.tick()
        return received_events(webhook).count(("opened", "worker_behind", "east"))

    fleet.configure(webhook_url=webhook.url)
    report_lag(fleet, 0, 0)
    assert alerts_after(400, 61, 0) == 1
    fleet.command("incidents", action, webhook.received[0]["subject"])
    # A worker that has just been restarted has time to catch up.
    assert alerts_after(0, 200, 0) == 1
    assert alerts_after(101, 61, 0) == alerts


def test_a_channel_that_keeps_failing_is_reported_on_another(fleet, webhook, slack):
    fleet.configure(webhook_url=webhook.url, slack_webhook_url=slack.url)
    slack.outage = DOWN
    fleet.open("a")
    for seconds in (0, 601, 0):
        fleet.tick(seconds)
    slack.outage = None
    fleet.settle()
    fleet.tick()
    assert [each[:2] for each in received_events(webhook)[1:]] == [
        ("opened", "channel_failing"),
        ("resolved", "channel_failing"),
    ]
    assert len(slack.received) == 1


def test_running_services_notice_silence_and_a_dead_worker_but_not_a_replays_end(
    deployment, webhook, tmp_path, monkeypatch
):
    log, beats = tmp_path / "services.log", iter(range(100_000))

    def send_heartbeat():
        deployment.send(
            "live",
            [heartbeat("n1", time.time_ns() // 10**6, next(beats))],
            {"message.timestamp.type": "LogAppendTime"},
        )

    def has_received(*expected):
        return lambda: expected in received_events(webhook)

    deployment.send("replayed", records(Scenario(1, 1)))
    send_heartbeat()
    with receiver() as monitor:
        for name, value in {"QUIET_AFTER_S": 2, "BEHIND_AFTER_S": 4, "HEARTBEAT_URL": monitor.url}.items():
            monkeypatch.setenv(f"WARPVANE_NOTIFY_{name}", str(value))
        with service(log, "process") as worker, service(log, "notify", "--webhook", webhook.url):
            wait_for(has_received("opened", "cluster_quiet", "live"), log.read_text)
            wait_for(
                lambda: send_heartbeat() or has_received("resolved", "cluster_quiet", "live")(), log.read_text
            )
            webhook.received.clear()
            worker.kill()
            wait_for(has_received("opened", "worker_behind", "live"), log.read_text)
            assert monitor.received
    assert deployment.sql("SELECT DISTINCT cluster FROM incidents") == [("live",)]
    assert "s3cr3t" not in log.read_text()
