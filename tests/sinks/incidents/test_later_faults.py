"""No earlier message, person's action, silence or route keeps a later fault from people."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from schemas.incidents import GpuRef, Severity
from tests.support.alerting import channel, route, story
from tests.support.commands import run_json
from tests.support.database_check import stored_events
from tests.support.receivers import ROUTING_KEY

QUIET = {"muted": "it has only just come back"}
HANG = {"link": "symptom", "kind": "hang", "blame": "application", "cause": None}


@pytest.fixture
def notifications(fleet, webhook):
    """What the webhook has got since the last call."""
    fleet.configure(webhook_url=webhook.url)

    def notifications(seconds=0):
        fleet.tick(seconds)
        types = [what for what, _ in story(webhook)]
        webhook.received.clear()
        return types

    return notifications


def shown(id):
    return run_json("incidents", "explain", id)["incident"]


def test_each_raised_fault_is_one_update_and_nothing_else_is(fleet, notifications):
    fleet.open_fault("a")
    assert notifications() == ["opened"]
    member = fleet.fault("gpu-8", link="same_fault", gpus=(GpuRef("gpu-8", 0), GpuRef("gpu-8", 1)))
    for fault in (fleet.fault(index=4), fleet.fault(index=None), member):
        fleet.add_faults("a", fault)
        assert notifications() == ["changed"]
    first, *others, _ = fleet.incidents["a"].faults
    fleet.change("a", faults=(first, *others, replace(member, gpus=member.gpus[:1])))
    fleet.add_faults("a", fleet.fault(index=5, severity=Severity.INFO), fleet.fault(index=6, raised_at=None))
    assert notifications() == []
    fleet.change("a", faults=(replace(first, raised_at=fleet.now), *others))
    assert notifications() == ["changed"]


@pytest.mark.parametrize("action", [None, "ack", "resolve", "false-positive"])
def test_an_incident_of_the_last_release_gains_its_entries_in_silence(fleet, notifications, action):
    old = [fleet.fault(raised_at=None), fleet.fault("gpu-8", link="same_fault", raised_at=None)]
    id = fleet.open("a")
    if action:
        fleet.command("incidents", action, id)
    notifications()
    fleet.add_faults("a", *old, last_seen_at=fleet.now)
    assert notifications() == []
    assert bool(shown(id)["handling"]) == bool(action)


@pytest.mark.parametrize(
    ("after_s", "fields", "pages"),
    [
        (60, {"link": "symptom", "kind": "gpu_lost"}, 1),
        (300, {**HANG, "node": None, "index": None, "workload": "train"}, 1),
        (9_000, {"node": "gpu-8", "link": "same_fault", "raised_at": None}, 1),
        (700, {"link": "symptom", "kind": "gpu_lost"}, 2),
        (60, {"link": "symptom", "kind": "gpu_lost", "index": 4}, 2),
        (60, {**HANG, "node": None, "index": None, "workload": "other"}, 2),
        (60, {"index": 4}, 2),
        (60, {"node": "gpu-8", "link": "same_fault"}, 2),
    ],
)
def test_an_acknowledgement_covers_only_what_was_to_be_expected(fleet, pagerduty, after_s, fields, pages):
    fleet.configure(channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY))
    id = fleet.open_fault("a", fleet.fault(workload="train"))
    fleet.command("incidents", "ack", id)
    fleet.tick()
    fleet.skip(after_s)
    fleet.add_faults("a", fleet.fault(**fields))
    fleet.tick()
    assert (len(pagerduty.judge.pages), bool(shown(id)["handling"])) == (pages, pages == 1)


def test_a_fault_that_is_stored_just_before_an_acknowledgement_is_still_named(fleet, notifications):
    id = fleet.open_fault("a")
    fleet.add_faults("a", fleet.fault(index=4), new_revision=False)
    fleet.command("incidents", "ack", id)
    notifications()
    fleet.change("a")
    assert notifications() == ["changed"]


@pytest.mark.parametrize("action", ["resolve", "false-positive"])
def test_what_a_person_closed_reopens_for_a_fault_a_member_and_a_return(fleet, notifications, action):
    id = fleet.open_fault("a")
    for happen in (
        lambda: fleet.add_faults("a", fleet.fault(index=4)),
        lambda: fleet.add_faults("a", fleet.fault("gpu-8", link="same_fault", raised_at=None)),
        lambda: fleet.change("a", occurrences=2),
        lambda: (fleet.resolve("a"), fleet.reopen("a")),
    ):
        fleet.command("incidents", action, id)
        fleet.change("a", summary="Nothing new.")
        assert notifications()[-1] == "resolved"
        happen()
        assert (notifications(), shown(id)["handling"]) == (["changed"], None)
    revisions = [each.data.revision for each in stored_events(fleet.database, "prod")]
    assert revisions == sorted(set(revisions))


@pytest.mark.parametrize("action", [None, "ack", "resolve", "false-positive"])
def test_a_quiet_return_notifies_nobody_until_it_is_unmuted(fleet, notifications, action):
    id = fleet.open_fault("a")
    if action:
        fleet.command("incidents", action, id)
    fleet.resolve("a")
    assert notifications()[-1] == "resolved"
    fleet.reopen("a", **QUIET)
    assert notifications() + notifications(20_000) == []
    assert shown(id)["resolution"] == ("false_positive" if action == "false-positive" else None)
    fleet.resolve("a")
    fleet.reopen("a", **QUIET)
    assert notifications() == []
    fleet.change("a", muted=None)
    assert notifications() + notifications(3_601) == ["changed", "reminder"]


def test_an_end_that_is_late_arrives_although_the_trouble_has_quietly_returned(fleet, pagerduty):
    fleet.configure(channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY))
    id = fleet.open_fault("a")
    fleet.tick()
    fleet.resolve("a")
    fleet.reopen("a", **QUIET)
    fleet.skip(700)
    fleet.settle()
    assert pagerduty.judge.alerts == {id: "resolved"}


@pytest.mark.parametrize("new_revision", [True, False])
def test_there_are_no_reminders_while_the_trouble_is_away(fleet, notifications, new_revision):
    fleet.open_fault("a")
    notifications()
    fleet.change("a", new_revision, occurrences=2, cleared_at=fleet.now)
    assert notifications() + notifications(4_000) == []
    fleet.change("a", occurrences=3, cleared_at=None)
    assert notifications() == ["reminder"]


def test_silences_hide_an_alert_only_while_they_match_every_fault(fleet, notifications):
    fleet.command("silence", "--workload", "mine", "--blame", "hardware")
    fleet.command("silence", "--node", "gpu-8")
    fleet.open_fault("a", fleet.fault(workload="mine"), fleet.fault("gpu-8", link="same_fault"))
    assert notifications() + notifications(1) == []
    fleet.add_faults("a", fleet.fault("gpu-9", link="same_fault", workload="theirs"))
    assert notifications() == ["changed"]


def test_an_applications_own_trouble_must_be_matched_and_an_ended_fault_need_not(fleet, notifications):
    fleet.command("silence", "--node", "gpu-8")
    member = fleet.fault("gpu-8", link="same_fault")
    fleet.open_fault("ended", fleet.fault(resolved_at=fleet.now), member)
    assert notifications() == []
    fleet.open("leak", blame="application", faults=(member,))
    assert notifications() == ["opened"]


def test_a_silence_of_an_incident_covers_no_later_fault(fleet, notifications):
    id = fleet.open_fault("a", fleet.fault(), fleet.fault("gpu-8", link="same_fault"))
    assert "matches 1 open alert" in fleet.command("silence", "--incident", id, "--for", "1d")
    fleet.add_faults("a", fleet.fault("gpu-9", link="same_fault", raised_at=None))
    assert notifications() + notifications(4_000) == []
    assert len(run_json("incidents", "explain", id)["silences"]) == 1
    fleet.add_faults("a", fleet.fault(index=4, started_at=fleet.now - timedelta(days=1)))
    assert notifications() == ["changed"]
    assert run_json("incidents", "explain", id)["partly_silenced"]


@pytest.mark.parametrize("to", [[], "owner"])
def test_one_faults_route_cannot_swallow_another(fleet, webhook, slack, to):
    team = channel("vision", "slack", slack.url, teams="vision")
    fleet.configure(
        team, route(to, team="vision", blame="hardware", group_wait_s=600), webhook_url=webhook.url
    )
    fleet.open_fault("a", fleet.fault(team="vision"), fleet.fault(**HANG, team="speech"))
    fleet.tick()
    assert webhook.received == []
    fleet.add_faults("a", fleet.fault("gpu-8", link="same_fault", team="speech"))
    fleet.tick()
    assert [each["node"] for each in webhook.received[0]["data"]["faults"]][-1] == "gpu-8"
