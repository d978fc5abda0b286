"""`notify` against HTTP stand-ins, on both databases."""

import json
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from sinks import tables
from sinks.outbox import Outbox
from tests.support.commands import COMMAND, spawn
from tests.support.receivers import SECRET
from tests.support.scenarios import IDLE, WAITING, Scenario, records
from tests.support.services import free_ports
from tests.support.stored import play, rows

ONE_FAULT = records(Scenario(40).set(0, 20, [1], sm_clock_mhz=1500, power_w=520))


@pytest.fixture
def notify(database_url, monkeypatch):
    monkeypatch.setenv("WARPVANE_DATABASE_URL", database_url)
    monkeypatch.setenv("WARPVANE_NOTIFY_PUBLISH_ANOMALIES", "false")

    def notify(*flags, expect=0):
        done = spawn("notify", "--drain", *flags, expect=expect)
        assert SECRET not in done.stdout + done.stderr
        return done.stderr

    return notify


def story(webhook):
    return [
        (event["type"].rpartition(".")[2], event["data"]["kind"], event["data"]["severity"])
        for event in webhook.received
    ]


def test_people_hear_of_alerts_and_their_ends_but_not_of_notes_or_symptoms(database, notify, webhook):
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
    assert [headers["webhook-id"] for headers in webhook.headers] == [
        event["id"] for event in webhook.received
    ]


def test_a_fault_that_spreads_or_stalls_a_job_is_an_update_but_not_one_for_each_node(
    database, notify, webhook
):
    fleet = [Scenario(30, 1, 30, node=f"n{n}").held_by(f"job{n}-1").xid(5 + n / 2, 119) for n in range(12)]
    play(database, records(fleet[0].set(15, **WAITING), *fleet[1:]))
    notify("--webhook", webhook.url)
    assert len({event["subject"] for event in webhook.received}) == 1
    told = [(len(event["data"]["nodes"]), event["data"]["symptoms"]) for event in webhook.received]
    assert told == [(1, []), (5, []), (12, ["hang"])]


def test_passing_failures_lose_nothing_and_keep_the_order(database, notify, webhook):
    play(database, ONE_FAULT)
    webhook.script += [(500, {}, f"no route for {SECRET}"), (429, {"retry-after": "1"}, "")]
    notify("--webhook", webhook.url)
    assert story(webhook) == [("opened", "throttling", "warning"), ("resolved", "throttling", "warning")]
    assert webhook.attempts[:3] == [webhook.received[0]] * 3


def test_a_long_retry_after_is_kept_for_the_next_run(database, notify, webhook):
    play(database, ONE_FAULT)
    webhook.script.append((429, {"retry-after": "600"}, ""))
    for _ in range(2):
        assert "2 events waiting" in notify("--webhook", webhook.url, expect=1)
    assert rows(database, tables.deliveries)[0].not_before > datetime.now(UTC) + timedelta(seconds=300)
    assert Outbox(database).take("webhook", 30) is None


def test_a_refusal_is_final_and_visible(database, notify, slack):
    play(database, ONE_FAULT)
    slack.script.append((410, {}, "channel_is_archived"))
    assert "slack refused 1 event" in notify("--slack", slack.url, expect=1)
    outcomes = [(row.state, row.last_error) for row in rows(database, tables.deliveries)]
    assert outcomes == [("refused", "HTTP 410 channel_is_archived"), ("sent", None)]


def test_a_dead_channel_holds_up_no_other_and_catches_up_later(database, notify, slack):
    play(database, ONE_FAULT)
    (port,) = free_ports(1)
    said = notify("--slack", slack.url, "--webhook", f"http://127.0.0.1:{port}/{SECRET}", expect=1)
    assert "webhook is failing, and has 2 events waiting" in said
    assert len(slack.received) == 2
    assert [row.state for row in rows(database, tables.deliveries) if row.channel == "webhook"] == [
        "pending"
    ] * 2


def test_two_senders_send_nothing_twice(database, notify, webhook):
    jobs = (Scenario(1, 1, node=f"n{number}").held_by(f"job{number}-1") for number in range(40))
    play(database, records(*(job.xid(0.5, 31) for job in jobs)))
    both = [subprocess.Popen([*COMMAND, "notify", "--drain", "--webhook", webhook.url]) for _ in range(2)]
    assert [process.wait(120) for process in both] == [0, 0]
    assert len({event["id"] for event in webhook.received}) == len(webhook.received) == 40


def test_a_sender_that_died_gives_way_when_its_lease_ends(database):
    play(database, ONE_FAULT)
    outbox = Outbox(database)
    outbox.route(["webhook"], [])
    first, again = outbox.take("webhook", lease_s=0), outbox.take("webhook", lease_s=600)
    assert (again.body, again.attempts, outbox.take("webhook", 600)) == (first.body, 2, None)


def test_a_workloads_name_stays_text_in_slack(database, notify, slack):
    play(database, records(Scenario(35, 1).set(**IDLE).held_by("<!channel> *bold* " + "&<>" * 2000 + "-1")))
    notify("--slack", slack.url)
    (message,) = slack.received
    assert "&lt;!channel&gt; *bold*" in message["text"]
    assert "<" not in json.dumps(message)
    assert "an hour while it lasts" in json.dumps(message["blocks"])


def test_an_event_that_always_fails_does_not_starve_the_others(database):
    play(database, records(*(Scenario(1, 1, node=node).xid(0.5, 79) for node in "ab")))
    outbox = Outbox(database)
    outbox.route(["webhook"], [])
    first = outbox.take("webhook", 600)
    outbox.postpone(first, 0, "HTTP 500")
    assert outbox.take("webhook", 600).event.subject != first.event.subject


def test_alerts_link_to_the_page_that_the_setting_names(database, notify, webhook, monkeypatch):
    monkeypatch.setenv("WARPVANE_NOTIFY_DETECTORS_URL", "https://wiki.example/detectors")
    play(database, ONE_FAULT)
    notify("--webhook", webhook.url)
    assert {event["docsurl"] for event in webhook.received} == {"https://wiki.example/detectors#throttling"}
