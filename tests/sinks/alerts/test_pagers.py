"""A pager must ring once for what is new, and never for what is over, silenced or already in hand."""

import pytest

from schemas.incidents import Severity
from tests.support.alerting import DOWN, channel, route
from tests.support.receivers import ROUTING_KEY

CRITICAL = {"severity": Severity.CRITICAL}
REFUSED = (400, {}, "")
STORM = [f"job{number}" for number in range(12)]


@pytest.fixture
def pager(fleet, pagerduty):
    def configure(*more):
        fleet.configure(channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY), *more)

    configure()
    pagerduty.judge.configure = configure
    return pagerduty.judge


@pytest.mark.parametrize("routes", [(), (route("pager", remind_every_s=0),)], ids=["usual", "no reminders"])
def test_a_refused_page_arrives_soon_after_the_pager_is_mended(fleet, pager, pagerduty, routes):
    pager.configure(*routes)
    pagerduty.outage, id = REFUSED, fleet.open("a", **CRITICAL)
    for seconds in (0, 61, 301, 301):
        fleet.tick(seconds)
    assert (pager.alerts, len(pagerduty.attempts)) == ({}, 3)
    pagerduty.outage = None
    for _ in range(2):
        fleet.tick(301)
    assert (pager.alerts, len(pagerduty.received)) == ({id: "triggered"}, 1)


def test_a_fault_in_a_refused_update_still_reaches_the_pager_once(fleet, pager, pagerduty):
    id = fleet.open_fault("a")
    fleet.tick()
    pagerduty.script.append(REFUSED)
    fleet.add_faults("a", fleet.fault(index=5))
    for seconds in (0, 301, 301):
        fleet.tick(seconds)
    _, later = pager.pages
    assert "GPU 5" in later["payload"]["summary"]
    assert [each["event_action"] for each in pagerduty.received] == ["trigger", "resolve", "trigger"]
    fleet.resolve("a")
    fleet.tick()
    assert pager.alerts == {id: "resolved"}


def test_a_message_that_a_working_pager_keeps_refusing_waits_for_its_reminder(fleet, pager, pagerduty):
    bad = fleet.open("bad", **CRITICAL)
    pagerduty.judge = lambda body, request: REFUSED if body["dedup_key"] == bad else pager(body, request)
    fleet.tick()
    fleet.open("good")
    refusals = []
    for seconds in (0, 301, 301, 301, 3_000):
        fleet.tick(seconds)
        refusals.append(len(pagerduty.attempts) - len(pagerduty.received))
    assert refusals == [1, 2, 2, 2, 3]


def test_acknowledging_a_summary_reaches_the_pager(fleet, pager):
    fleet.open(*STORM)
    fleet.settle()
    (key,) = pager.alerts
    fleet.command("incidents", "ack", key[:8])
    fleet.settle()
    assert pager.alerts == {key: "acknowledged"}


@pytest.mark.parametrize("outage", [None, DOWN], ids=["of notify", "of the pager"])
def test_what_was_acknowledged_in_an_outage_does_not_page(fleet, pager, pagerduty, outage):
    pagerduty.outage, id = outage, fleet.open("a")
    if outage:
        fleet.tick()
    fleet.command("incidents", "ack", id)
    fleet.tick(900)
    pagerduty.outage = None
    fleet.settle()
    assert pager.pages == []


def test_late_updates_add_to_their_alerts(fleet, pager, pagerduty):
    fleet.open("a", "b")
    fleet.tick()
    for name in "ab":
        fleet.change(name, blocked_gpus=64)
    fleet.skip(720)
    fleet.settle()
    assert (len(pager.pages), len(pagerduty.received)) == (2, 4)


@pytest.mark.parametrize("meanwhile", ["resolve", "false-positive", "ack", "silence"])
def test_what_is_dealt_with_while_its_group_waits_does_not_page(fleet, pager, meanwhile):
    pager.configure(route("pager", group_wait_s=300))
    id = fleet.open("a")
    fleet.tick()
    fleet.command(*("silence", "--incident") if meanwhile == "silence" else ("incidents", meanwhile), id)
    fleet.tick(301)
    assert pager.pages == []


@pytest.mark.parametrize("held", [False, True], ids=["before it is routed", "while it is held"])
def test_a_warning_that_turns_critical_leaves_the_storm_at_once(fleet, pager, pagerduty, held):
    id = fleet.open(*STORM)
    if held:
        fleet.tick()
    fleet.change("job0", **CRITICAL)
    fleet.tick()
    assert (list(pager.alerts), pagerduty.received[-1]["payload"]["severity"]) == ([id], "critical")


def test_a_crowd_of_reminders_holds_up_no_new_alert(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    for name in STORM:
        fleet.open(name, **CRITICAL)
        fleet.tick(40)
    fleet.tick(4_000)
    fleet.open("new", **CRITICAL)
    fleet.tick()
    assert webhook.received[-1]["data"]["workload"] == "new"
    fleet.tick(16)
    assert [event["type"] for event in webhook.received[13:]] == ["warpvane.summary.reminder"]


def test_an_acknowledged_warning_that_turns_critical_pages_again(fleet, pager):
    id = fleet.open("a")
    fleet.command("incidents", "ack", id)
    fleet.change("a", blocked_gpus=64)
    fleet.tick()
    assert pager.alerts == {id: "acknowledged"}
    fleet.change("a", **CRITICAL)
    fleet.tick()
    assert [each["payload"]["severity"] for each in pager.pages] == ["warning", "critical"]


@pytest.mark.parametrize("is_acknowledged", [False, True])
def test_a_warning_that_soon_turns_critical_pages_as_critical(fleet, pager, is_acknowledged):
    id = fleet.open("a")
    fleet.tick()
    if is_acknowledged:
        pager.acknowledge(id)
    for blocked_gpus in (8, 64):
        fleet.change("a", blocked_gpus=blocked_gpus, **CRITICAL)
        fleet.tick()
    assert [each["payload"]["severity"] for each in pager.pages] == ["warning", "critical"]


@pytest.mark.parametrize(
    ("after_s", "fields", "pages"),
    [
        (300, {"index": 5}, 2),
        (20, {"index": 5}, 1),
        (300, {"index": 5, "severity": Severity.WARNING}, 1),
        (300, {"kind": "gpu_lost", "link": "symptom"}, 1),
        (300, {"node": "gpu-8", "link": "same_fault"}, 1),
    ],
    ids=["another GPU fails", "the same burst", "a warning", "its symptom", "its cause spreads"],
)
def test_an_acknowledgement_that_only_the_pager_knows_hides_no_other_critical_fault(
    fleet, pager, after_s, fields, pages
):
    id = fleet.open_fault("a")
    fleet.tick()
    pager.acknowledge(id)
    fleet.skip(after_s)
    fleet.add_faults("a", fleet.fault(**fields))
    fleet.tick()
    assert len(pager.pages) == pages


def test_a_pager_whose_answers_get_lost_is_paged_with_one_summary(fleet, pager, pagerduty):
    pagerduty.judge = lambda body, request: pager(body, request) and (504, {}, "")
    fleet.open("a", "b")
    for _ in range(4):
        fleet.settle()
        fleet.skip(600)
    assert len(pager.pages) == 3


def test_an_alertmanager_that_stops_taking_what_is_open_is_reported(fleet, webhook, pagerduty):
    pagerduty.judge = lambda body, request: (200, {}, "")
    fleet.configure(channel("am", "alertmanager", pagerduty.url), webhook_url=webhook.url)
    fleet.open("a")
    fleet.tick()
    pagerduty.outage = (401, {}, "")
    # A restart sends again at once.
    fleet.configure(channel("am", "alertmanager", pagerduty.url), webhook_url=webhook.url)
    for seconds in (0, 601, 0):
        fleet.tick(seconds)
    assert "Channel am has failed for 10 min (HTTP 401)" in webhook.received[-1]["data"]["summary"]
