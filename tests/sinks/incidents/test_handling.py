"""`incidents ack`, `resolve` and `false-positive`, while the pipeline goes on with the incident."""

import getpass
from datetime import datetime

from schemas.incidents import Severity
from tests.support.alerting import story
from tests.support.commands import refusal, run_json
from tests.support.database_check import play, stored_events
from tests.support.scenarios import Scenario, records


def events(fleet):
    return [
        (each.type.rpartition(".")[2], each.data.revision) for each in stored_events(fleet.database, "prod")
    ]


def test_each_action_is_a_revision_with_who_and_when(fleet, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    id, before = fleet.open("a"), fleet.now
    handling = run_json("incidents", "ack", id, "--note", "on\nit")["incidents"][0]["handling"]
    assert (handling["by"], handling["note"]) == (getpass.getuser(), "on it")
    assert before <= datetime.fromisoformat(handling["at"]) <= fleet.now
    assert "Nothing to do" in fleet.command("incidents", "ack", id)
    fleet.change("a", cause="heat")
    fleet.resolve("a")
    assert "over already" in fleet.command("incidents", "resolve", id)
    fleet.command("incidents", "false-positive", id, "--by", "bo")
    assert events(fleet) == [("opened", 1), ("changed", 2), ("changed", 3), ("resolved", 4), ("resolved", 5)]
    page = fleet.command("incidents", "explain", id)
    assert all(
        text in page for text in (f"acknowledged by {getpass.getuser()}: on it", "false positive by bo")
    )


def test_one_wrong_id_changes_nothing(fleet):
    id = fleet.open("a")
    assert "no incident's id" in refusal("incidents", "resolve", id, "zzz")
    assert "limit is 500" in refusal("incidents", "ack", id, "--note", "x" * 501)
    assert events(fleet) == [("opened", 1)]


def test_a_resolved_incident_reopens_only_if_it_is_still_costing_half_an_hour_later(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.open("fixed", "unfixed", "wrong")
    fleet.tick()
    for name, action in {"fixed": "resolve", "unfixed": "resolve", "wrong": "false-positive"}.items():
        fleet.command("incidents", action, fleet.incidents[name].id)
        fleet.change(name, cause="heat")
    fleet.tick()
    assert run_json("incidents", "--open")["incidents"] == []
    fleet.skip(1_800)
    fleet.change("fixed", new_revision=False, losing_gpus={})
    fleet.change("unfixed", new_revision=False)
    fleet.change("wrong", new_revision=False)
    fleet.tick()
    fleet.change("wrong", severity=Severity.CRITICAL)
    fleet.resolve("fixed", "unfixed")
    fleet.tick()
    assert story(webhook)[6:] == [("changed", "unfixed"), ("changed", "wrong"), ("resolved", "unfixed")]
    for name in fleet.incidents:
        own = [
            each.data.revision for each in stored_events(fleet.database, "prod") if each.data.workload == name
        ]
        assert own == sorted(set(own))


def test_the_real_pipeline_goes_on_under_a_closed_incident_and_a_new_xid_reopens_it(database, database_url):
    log = records(Scenario(20, 2, 30).xid(2, 79).xid(15, 79))
    minute = len(log) // 20
    play(database, log[: 5 * minute])
    (first,) = run_json("incidents", "--kind", "xid", "--database", database_url)["incidents"]
    run_json("incidents", "resolve", first["id"], "--database", database_url)
    for end, expected in ((12 * minute, []), (len(log), [first["id"]])):
        play(database, log[:end])
        found = run_json("incidents", "--open", "--kind", "xid", "--database", database_url)["incidents"]
        assert [each["id"] for each in found] == expected
