"""After an outage or in a storm, people get one summary, and every pager still ends up right."""

import json
import random

import jsonschema
import pytest

from schemas import json_schema
from schemas.incidents import Severity
from sinks.database import tables
from tests.support.alerting import DOWN, channel, story
from tests.support.commands import run_json
from tests.support.database_check import rows
from tests.support.receivers import ROUTING_KEY


def names(count, prefix="job"):
    return [f"{prefix}{number}" for number in range(count)]


@pytest.fixture
def everyone(fleet, webhook, slack, pagerduty):
    def configure(**settings):
        pager = channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY)
        fleet.configure(pager, webhook_url=webhook.url, slack_webhook_url=slack.url, **settings)

    configure()
    return configure


def test_a_storm_is_one_summary_with_one_reminder_and_one_end(everyone, fleet, webhook, slack, pagerduty):
    fleet.open(*names(120))
    fleet.open("fire", severity=Severity.CRITICAL)
    fleet.tick()
    assert story(webhook) == [("opened", "fire")]
    fleet.resolve("fire", *names(20))
    fleet.settle()
    fleet.tick(15_000)
    fleet.resolve(*names(120)[20:])
    fleet.settle()
    summaries = [event for event in webhook.received if "summary" in event["type"]]
    assert story(webhook)[2:] == [
        ("summary.opened", 120),
        ("summary.reminder", 100),
        ("summary.resolved", 120),
    ]
    assert summaries[0]["data"]["summary"] == (
        "120 alerts in prod (120 for throttling): 100 still open, stopping or slowing 800 GPUs, "
        "at about $1,376.00 an hour."
    )
    for event in summaries:
        jsonschema.validate(event, json.loads((json_schema.FOLDER / "summary.schema.json").read_text()))
    assert len(slack.received) == 5
    assert list(pagerduty.judge.alerts.values()) == ["resolved"] * 2


def test_a_storm_that_builds_slowly_gives_a_summary_every_five_minutes(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for name in names(36):
        fleet.open(name)
        fleet.tick(10)
    fleet.tick(300)
    sent = story(webhook)
    assert sent[:10] == [("opened", name) for name in names(10)]
    assert [what for what, _ in sent[10:]] == ["summary.opened"] * 2
    assert sum(size for _, size in sent[10:]) == 26
    fleet.skip(600)
    fleet.open("calm")
    fleet.tick()
    assert story(webhook)[-1] == ("opened", "calm")


def test_a_summarys_id_acknowledges_all_of_it_and_a_member_that_gets_worse_is_sent(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.open(*names(12))
    fleet.settle()
    assert len(run_json("incidents", "ack", webhook.received[0]["subject"])["incidents"]) == 12
    fleet.tick()
    fleet.tick(50_000)
    fleet.change("job3", severity=Severity.CRITICAL)
    fleet.tick()
    assert story(webhook) == [("summary.opened", 12), ("changed", "job3")]


def test_after_an_outage_of_notify_there_is_one_summary(everyone, fleet, webhook, slack, pagerduty):
    fleet.open("before")
    fleet.tick()
    fleet.open("brief", "a", "b")
    fleet.resolve("before", "brief")
    fleet.skip(3_600)
    fleet.open("fresh")
    fleet.settle()
    assert story(webhook)[1:] == [("opened", "fresh"), ("resolved", "before"), ("summary.opened", 3)]
    assert (
        "4 alerts in prod (4 for throttling) couldn't be sent in time: 2 still open"
        in slack.received[2]["text"]
    )
    assert len(slack.received) == 3
    assert list(pagerduty.judge.alerts.values()) == ["resolved", "triggered", "triggered"]


def test_nobody_is_paged_for_what_came_and_went_in_an_outage(everyone, fleet, webhook, pagerduty):
    fleet.open("brief")
    fleet.resolve("brief")
    fleet.skip(700)
    fleet.settle()
    assert (story(webhook), pagerduty.attempts) == ([("summary.opened", 1)], [])


def test_a_lone_alert_that_is_late_and_still_true_is_sent_as_it_stands(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.open("a")
    fleet.change("a", severity=Severity.CRITICAL)
    fleet.skip(700)
    fleet.settle()
    assert [event["data"]["severity"] for event in webhook.received] == ["critical"]


def test_a_channel_that_was_down_for_hours_gets_one_summary(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    webhook.outage = DOWN
    for name in names(8):
        fleet.open(name)
        fleet.settle()
        fleet.tick(900)
    fleet.resolve("job0")
    fleet.tick(700)
    fleet.tick(16)
    webhook.outage = None
    fleet.settle()
    assert story(webhook) == [("summary.opened", 8)]
    assert webhook.received[0]["data"]["open_count"] == 7


def test_a_program_can_ask_for_every_alert_singly(fleet, webhook):
    fleet.configure(channel("bridge", "webhook", webhook.url, summaries=False))
    fleet.open(*names(15))
    fleet.tick(3_600)
    assert story(webhook) == [("opened", name) for name in names(15)]


def _open_to(webhook):
    """What a reader of the webhook would take to be open, and all that it has heard of."""
    singly, summaries, notified_of = set(), {}, set()
    for event in webhook.received:
        key, data = event["subject"], event["data"]
        if event["type"].endswith(".resolved"):
            assert key in singly or key in summaries, f"{key} ended, and was never announced"
            singly.discard(key)
            summaries.pop(key, None)
        elif event["type"] == "warpvane.summary.opened" and data["open_count"]:
            summaries[key] = set(data["incident_ids"])
        elif "kind" in data:
            singly.add(key)
        notified_of.update(data.get("incident_ids", [key]))
    return singly, summaries, notified_of


@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_every_channel_ends_up_knowing_what_is_open(
    everyone, fleet, webhook, pagerduty, seed
):
    everyone(storm_alerts=3)
    chance = random.Random(seed)
    for step in range(50):
        going = [name for name, each in fleet.incidents.items() if not each.resolved_at]
        match chance.choice("ooorreahsdttttTT"):
            case "o":
                fleet.open(*names(chance.choice([1, 1, 2, 5]), f"s{step}-"))
            case "r" if going:
                fleet.resolve(*chance.sample(going, chance.randint(1, len(going))))
            case "e" if going:
                fleet.change(chance.choice(going), severity=Severity.CRITICAL)
            case "a" | "h" as letter if going:
                id = fleet.incidents[chance.choice(going)].id
                fleet.command("incidents", "ack" if letter == "a" else "resolve", id)
            case "s":
                fleet.command("silence", "--workload", f"*-{chance.randrange(2)}", "--for", "15m")
            case "d":
                chosen = chance.choice([webhook, pagerduty])
                chosen.outage = None if chosen.outage else DOWN
            case "t":
                fleet.tick(chance.choice([0, 20, 70]))
            case "T":
                fleet.tick(chance.choice([700, 4_000]))
    webhook.outage = pagerduty.outage = None

    def come_to_rest():
        for seconds in (0, 901, 301):
            fleet.skip(seconds)
            fleet.settle()
        assert {row.state for row in rows(fleet.database, tables.deliveries)} <= {"sent", "folded", "dropped"}

    come_to_rest()
    still_open = run_json("incidents", "--open")["incidents"]
    loud = {each["id"] for each in still_open if not each["handling"]}
    singly, summaries, _ = _open_to(webhook)
    assert loud <= singly.union(*summaries.values())
    assert singly <= {each["id"] for each in still_open}
    paging = [
        each for each in pagerduty.judge.pages if pagerduty.judge.alerts[each["dedup_key"]] != "resolved"
    ]
    assert all(id in json.dumps(paging) for id in loud)

    fleet.resolve(*[name for name, each in fleet.incidents.items() if not each.resolved_at])
    come_to_rest()
    assert _open_to(webhook)[:2] == (set(), {})
    assert set(pagerduty.judge.alerts.values()) <= {"resolved"}
