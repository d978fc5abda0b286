"""Who is notified of what: routes, groups, reminders, silences, shadow mode and the digest."""

import json
from contextlib import ExitStack
from datetime import timedelta

import pytest

from schemas.incidents import Severity
from sinks.database import tables
from tests.support.alerting import channel, route, story
from tests.support.commands import refusal, run_json
from tests.support.database_check import rows
from tests.support.receivers import receiver
from tests.support.scenarios import H100

APPLICATION = {"kind": "idle_holding", "blame": "application"}


@pytest.fixture
def hooks():
    with ExitStack() as stack:
        yield [stack.enter_context(receiver()) for _ in range(3)]


def notified_of(hook):
    return [name for _, name in story(hook)]


def test_hardware_goes_to_the_platform_and_a_workloads_own_faults_to_its_owner(fleet, hooks):
    ops, vision, labs = hooks
    fleet.configure(
        channel("ops", "webhook", ops.url),
        channel("vision", "webhook", vision.url, teams="vision"),
        channel("labs", "webhook", labs.url, namespaces=["lab-*"]),
    )
    fleet.open("hot", team="vision")
    fleet.open("idle", team="vision", **APPLICATION)
    fleet.open("notebook", namespace="lab-7", **APPLICATION)
    fleet.open("orphan", **APPLICATION)
    fleet.tick()
    assert list(map(notified_of, hooks)) == [["hot", "orphan"], ["idle"], ["notebook"]]


@pytest.mark.parametrize(
    ("condition", "fields"),
    [
        ({"kind": "x*"}, {"kind": "xid"}),
        ({"severity": "critical"}, {"severity": Severity.CRITICAL}),
        ({"namespace": ["a", "b"]}, {"namespace": "b", **APPLICATION}),
        ({"cause": "warm_*"}, {"kind": "rule", "cause": "warm_memory"}),
        ({"team": "*"}, {"team": "speech", **APPLICATION}),
        ({"blame": ["driver"], "cluster": "prod"}, {"blame": "driver"}),
    ],
)
def test_the_first_route_that_matches_wins_and_the_rest_go_the_default_way(fleet, hooks, condition, fields):
    channels = [channel(name, "webhook", hook.url) for name, hook in zip("abc", hooks, strict=True)]
    fleet.configure(*channels, route([], cluster="dev"), route("b", **condition), route("c", **condition))
    fleet.open("matched", **fields)
    fleet.open("other")
    fleet.tick()
    assert list(map(notified_of, hooks)) == [["other"], ["matched"], []]


def test_an_escalation_reaches_a_new_channel_and_only_those_who_were_notified_get_the_end(fleet, hooks):
    chat, pager, _ = hooks
    fleet.configure(
        channel("chat", "webhook", chat.url),
        channel("pager", "webhook", pager.url),
        route("pager", severity="critical"),
    )
    fleet.open("mild", "bad")
    fleet.open("note", severity=Severity.INFO)
    fleet.tick()
    fleet.change("bad", severity=Severity.CRITICAL)
    fleet.resolve("mild", "bad", "note")
    fleet.tick()
    assert story(pager) == [("changed", "bad"), ("resolved", "bad")]
    assert [what for what, name in story(chat) if name == "bad"] == ["opened", "changed", "resolved"]
    assert "note" not in notified_of(chat)


def test_a_group_waits_and_goes_as_one_message(fleet, webhook):
    fleet.configure(route("platform", group_by="team", group_wait_s=120), webhook_url=webhook.url)
    fleet.open("a", "b", team="vision")
    fleet.tick()
    fleet.open("c", team="vision")
    fleet.open("alone", team="speech")
    fleet.tick()
    fleet.tick(100)
    assert story(webhook) == []
    fleet.tick(30)
    assert sorted(story(webhook)) == [("changed", "alone"), ("summary.opened", 3)]


def test_reminders_go_on_until_someone_acknowledges_and_resume_if_it_gets_worse(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    id = fleet.open("a")
    for seconds in (0, 14_000, 500):
        fleet.tick(seconds)
        fleet.change("a", new_revision=False, lost_gpu_hours={H100: 10.0})
    assert story(webhook) == [("opened", "a"), ("reminder", "a")]
    assert webhook.received[1]["data"]["wasted_usd"] == 68.8

    assert "Acknowledged by ana" in fleet.command("incidents", "ack", id[:6], "--by", "ana")
    fleet.tick()
    fleet.tick(50_000)
    assert [event["data"]["handling"]["by"] for event in webhook.received[2:]] == ["ana"]

    fleet.change("a", severity=Severity.CRITICAL)
    fleet.tick()
    fleet.tick(3_601)
    assert story(webhook)[3:] == [("changed", "a"), ("reminder", "a")]
    assert len({event["id"] for event in webhook.received}) == 5


def test_a_silence_holds_back_what_it_matches_until_it_ends(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.open("told")
    fleet.tick()
    said = fleet.command("silence", "--node", "gpu-7", "--for", "5h", "--reason", "new fans", "--by", "ana")
    assert "It matches 1 open alert." in said
    id = fleet.open("lasting", "brief")
    fleet.open("spread", nodes=("gpu-7", "gpu-8"))
    fleet.tick()
    fleet.resolve("brief", "told", "spread")
    fleet.tick()
    fleet.tick(17_000)
    assert notified_of(webhook) == ["told", "spread", "told", "spread"]
    assert "by ana (silence 1)" in fleet.command("incidents", "explain", id)
    fleet.tick(1_001)
    assert story(webhook)[4:] == [("changed", "lasting")]


def test_what_got_worse_in_a_silence_is_sent_when_someone_ends_it(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    id = fleet.open("a")
    fleet.tick()
    fleet.command("silence", "--incident", id[:5], "--for", "1d")
    fleet.change("a", severity=Severity.CRITICAL)
    fleet.tick()
    fleet.tick(20_000)
    assert len(webhook.received) == 1
    assert "ended by bo" in fleet.command("silence", "end", 1, "--by", "bo")
    fleet.tick(1)
    assert [event["data"]["severity"] for event in webhook.received] == ["warning", "critical"]
    assert fleet.command("silence") == "No silences.\n"
    assert run_json("silence", "list", "--all")["silences"][0]["matcher"] == {"id": [id]}


def test_a_silence_can_be_planned(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.command("silence", "--team", "*", "--from", (fleet.now + timedelta(hours=1)).isoformat())
    for name in ("before", "during", "after"):
        fleet.open(name, team="vision", **APPLICATION)
        fleet.tick()
        fleet.resolve(name)
        fleet.tick()
        fleet.skip(6_000)
    assert set(notified_of(webhook)) == {"before", "after"}


def test_a_wrong_silence_is_refused(fleet):
    for arguments, cause in {
        "--for 2h": "say what to silence",
        "--kind throtling": "throttling",
        "--node a --for soon": "like 30m",
        "--node a --for 99999w": "within 366 days",
        "--node a --until 2h": "use --for",
        "--node a --until 2020-01-01": "must end after it starts",
        "--severity info": "warning",
        "--incident ffff": "no incident",
        "--node a,b": "repeat the flag",
        "end 9": "no silence 9",
    }.items():
        assert cause in refusal("silence", *arguments.split())
    assert rows(fleet.database, tables.silences) == []


def test_shadow_mode_stores_what_it_would_send_and_owes_only_what_is_still_open(fleet, webhook):
    fleet.configure(webhook_url=webhook.url, shadow=True)
    id = fleet.open("over", "lasting")
    fleet.tick()
    fleet.resolve("over")
    fleet.tick()
    assert webhook.attempts == []
    assert "resolved: recovered; sent to webhook (shadow)" in fleet.command("incidents", "explain", id)
    fleet.configure(webhook_url=webhook.url)
    fleet.tick()
    assert story(webhook) == [("changed", "lasting")]


def test_the_digest_has_each_days_costliest_waste_for_each_reader(fleet, hooks, slack):
    ops, vision, pager = hooks
    fleet.configure(
        channel("ops", "webhook", ops.url),
        channel("vision", "webhook", vision.url, teams="vision"),
        channel("quiet", "webhook", pager.url, digest=False),
        slack_webhook_url=slack.url,
        digest_at=f"{fleet.now + timedelta(hours=10):%H:%M}",
        timezone="Asia/Tokyo",
    )
    note = {"severity": Severity.INFO, **APPLICATION}
    fleet.open("small", team="vision", **note)
    fleet.open("large", lost_gpu_hours={H100: 50.0}, **note)
    fleet.open("old", started_at=fleet.now - timedelta(hours=92), lost_gpu_hours={H100: 40.0}, **note)
    fleet.open("symptom", caused_by="abc", **note)
    fleet.command("incidents", "false-positive", fleet.open("wrong", **note))
    fleet.tick()
    assert ops.received == []
    for seconds in (3_600, 60, 60):
        fleet.tick(seconds)
    (digest,), (own,) = ops.received, vision.received
    costs = {each["workload"]: round(each["wasted_usd"]) for each in digest["data"]["incidents"]}
    assert list(costs.items()) == [("large", 344), ("old", 69), ("small", 7)]
    assert (own["type"], len(own["data"]["incidents"]), pager.received) == ("warpvane.digest", 1, [])
    assert "about $344.00" in json.dumps(slack.received)


def test_wrong_channels_and_routes_are_refused_by_name(fleet, write):
    hook = channel("ops", "webhook", "http://127.0.0.1:9/s3cr3t")
    for cause, declared in {
        "did you mean ops?": [hook, route("opps")],
        "no channel's name": [hook, route("http://127.0.0.1:9/s3cr3t")],
        "team: Expected `array` of length >= 1": [hook, route([], team=[])],
        "did you mean namespace?": [hook, route("ops", namespaces="a")],
        "did you mean teams?": [channel("a", "slack", "http://127.0.0.1:9", team="a")],
        "there is no kind 'xids'": [hook, route("ops", kind="xids")],
        "two channels are named ops": [hook, hook],
        "needs token or token_file": [channel("bot", "slack_bot", channel="#a")],
        "takes no secret": [channel("a", "slack", "http://127.0.0.1:9", secret="s3cr3t")],
        "24 to 64 bytes": [channel("a", "webhook", "http://127.0.0.1:9", secret="s3cr3t")],
        "32 letters and digits": [channel("a", "pagerduty", "http://127.0.0.1:9", routing_key="s3cr3t")],
        "url_file can't be read": [channel("a", "slack", url_file="s3cr3t")],
        "url_file must be an http": [channel("a", "slack", url_file=str(write("s3cr3t")))],
    }.items():
        fleet.configure(*declared)
        said = refusal("notify", "--drain")
        assert cause in said
        assert "s3cr3t" not in said
