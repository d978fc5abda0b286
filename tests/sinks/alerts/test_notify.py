"""`notify` against HTTP stand-ins, on both databases."""

import json
import re
import subprocess
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from sinks.database import tables
from tests.support.commands import COMMAND, run, service
from tests.support.database_check import play, rows
from tests.support.receivers import HANG, SECRET
from tests.support.scenarios import IDLE, WAITING, Scenario, records
from tests.support.services import free_ports, wait_for

ONE_FAULT = records(Scenario(40).set(0, 20, [1], sm_clock_mhz=1500, power_w=520))


@pytest.fixture
def notify(database_url, monkeypatch, caplog):
    monkeypatch.setenv("WARPVANE_DATABASE_URL", database_url)
    monkeypatch.setenv("WARPVANE_NOTIFY_PUBLISH_ANOMALIES", "false")

    def notify(*flags, expect=0):
        done = run("notify", "--drain", *flags)
        assert done.returncode == expect, done.stderr
        assert SECRET not in done.stdout + done.stderr + caplog.text
        return done.stderr

    return notify


def story(webhook):
    return [
        (event["type"].rpartition(".")[2], event["data"]["kind"], event["data"]["severity"])
        for event in webhook.received
    ]


def test_people_are_notified_of_alerts_and_their_ends_but_not_of_notes_or_symptoms(database, notify, webhook):
    napping = Scenario(60, 1, node="a").held_by("nap-1").set(0, 15, **IDLE)
    forgotten = Scenario(60, 1, node="b").held_by("forgot-1").set(0, 35, **IDLE)
    broken = Scenario(60, node="c").xid(40, 31).xid(40.01, 48).xid(40.02, 63).set(41, **IDLE).xid(55, 64)
    play(database, records(napping, forgotten, broken))
    notify("--webhook", webhook.url)
    assert story(webhook) == [
        ("changed", "idle_holding", "warning"),
        ("resolved", "idle_holding", "warning"),
        ("changed", "xid", "critical"),
        ("changed", "xid", "critical"),
    ]
    assert ["vendor" in event["data"]["action"] for event in webhook.received[2:]] == [False, True]
    assert [request.headers["webhook-id"] for request in webhook.requests] == [
        event["id"] for event in webhook.received
    ]


def test_a_fault_that_spreads_or_stalls_a_job_is_one_alert_whose_updates_name_each_node(
    database, notify, webhook
):
    fleet = [Scenario(30, 1, 30, node=f"n{n}").held_by(f"job{n}-1").xid(5 + n / 2, 119) for n in range(12)]
    play(database, records(fleet[0].set(15, **WAITING), *fleet[1:]))
    notify("--webhook", webhook.url)
    assert len({event["subject"] for event in webhook.received}) == 1
    sent = [
        (len({each["node"] for each in event["data"]["faults"]}), event["data"]["symptoms"])
        for event in webhook.received
    ]
    assert sent == [*((nodes, []) for nodes in range(1, 13)), (12, ["hang"])]


def test_passing_failures_lose_nothing_and_keep_the_order(database, notify, webhook, monkeypatch):
    play(database, ONE_FAULT)
    monkeypatch.setenv("WARPVANE_NOTIFY_TIMEOUT_S", "1")
    webhook.script += [(500, {}, f"no route for {SECRET}"), (429, {"retry-after": "1"}, ""), HANG]
    notify("--webhook", webhook.url)
    assert story(webhook) == [("opened", "throttling", "warning"), ("resolved", "throttling", "warning")]
    assert webhook.attempts[:4] == [webhook.received[0]] * 4


def test_a_long_retry_after_is_kept_for_the_next_run(database, notify, webhook):
    play(database, ONE_FAULT)
    webhook.script.append((429, {"retry-after": "600"}, ""))
    for _ in range(2):
        assert "2 events waiting" in notify("--webhook", webhook.url, expect=1)
    assert rows(database, tables.channels)[0].not_before > datetime.now(UTC) + timedelta(seconds=300)
    assert len(webhook.attempts) == 1


def test_a_refusal_is_final_and_visible(database, notify, slack):
    play(database, ONE_FAULT)
    slack.script.append((410, {}, "channel_is_archived"))
    assert "slack refused 1 event" in notify("--slack", slack.url, expect=1)
    outcomes = [(row.state, row.last_error) for row in rows(database, tables.deliveries)]
    assert outcomes == [("refused", "HTTP 410 channel_is_archived"), ("dropped", None)]


def test_a_dead_channel_holds_up_no_other_and_catches_up_later(database, notify, slack):
    play(database, ONE_FAULT)
    (port,) = free_ports(1)
    said = notify("--slack", slack.url, "--webhook", f"http://127.0.0.1:{port}/{SECRET}", expect=1)
    assert "webhook is failing, and has 2 events waiting" in said
    assert len(slack.received) == 2
    assert [row.state for row in rows(database, tables.deliveries) if row.channel == "webhook"] == [
        "pending"
    ] * 2


def test_two_senders_send_nothing_twice(database, notify, webhook, monkeypatch):
    monkeypatch.setenv("WARPVANE_NOTIFY_STORM_ALERTS", "0")
    jobs = (Scenario(1, 1, node=f"n{number}").held_by(f"job{number}-1") for number in range(40))
    play(database, records(*(job.xid(0.5, 31) for job in jobs)))
    both = [subprocess.Popen([*COMMAND, "notify", "--drain", "--webhook", webhook.url]) for _ in range(2)]
    assert [process.wait(120) for process in both] == [0, 0]
    assert len({event["id"] for event in webhook.received}) == len(webhook.received) == 40


def test_a_sender_that_is_killed_in_mid_send_loses_nothing(database, notify, webhook, tmp_path, monkeypatch):
    play(database, ONE_FAULT)
    monkeypatch.setenv("WARPVANE_NOTIFY_TIMEOUT_S", "2")
    webhook.outage = HANG
    with service(tmp_path / "log", "notify", "--webhook", webhook.url):
        wait_for(lambda: webhook.attempts, "the first try")
    webhook.outage = None
    notify("--webhook", webhook.url)
    assert story(webhook) == [("opened", "throttling", "warning"), ("resolved", "throttling", "warning")]
    assert webhook.attempts[0] == webhook.received[0]


def test_a_workloads_name_stays_text_in_slack(database, notify, slack):
    play(database, records(Scenario(35, 1).set(**IDLE).held_by("<!channel> *bold* " + "&<>" * 2000 + "-1")))
    notify("--slack", slack.url)
    (message,) = slack.received
    assert "&lt;!channel&gt; *bold*" in message["text"]
    assert re.findall("<[^>]*>?", json.dumps(message)) == [
        "<http://127.0.0.1:8470/docs/detectors#idle_holding|Runbook>"
    ]
    assert "an hour while it lasts" in json.dumps(message["blocks"])


def test_an_event_that_always_fails_does_not_starve_the_others(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    webhook.judge = lambda event, _: (500 if event["data"]["workload"] == "poison" else 200, {}, "")
    fleet.open("poison", "sound")
    fleet.settle()
    assert [event["data"]["workload"] for event in webhook.received] == ["sound"]


def test_retry_after_may_be_a_date_and_holds_for_the_whole_channel(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    webhook.script.append(
        (429, {"retry-after": format_datetime(fleet.now + timedelta(seconds=200), True)}, "")
    )
    fleet.open("a", "b")
    fleet.settle()
    assert len(webhook.attempts) == 1
    fleet.tick(130)
    assert len(webhook.received) == 2
