"""A second person's action is kept, and undoing a false positive undoes all that marking it did."""

import re

from sqlalchemy import text

from schemas.incidents import Severity
from sinks.alerts.transaction import alert_transaction
from sinks.incidents.handling import handle
from sinks.incidents.search import find_incident
from sinks.incidents.wall_clock import new_incident, write
from stream_jobs.team_totals.shares import share_of
from tests.support.alerting import channel, story
from tests.support.scenarios import H100


def act(fleet, id, action, by="ana", note=""):
    fleet.skip(1)
    (outcome,) = handle(fleet.database, [id], action, by, note)
    return outcome


def sql(fleet, query):
    with fleet.database.transaction(write=False) as connection:
        return [tuple(row) for row in connection.execute(text(query))]


def test_a_second_person_is_recorded_and_told_who_was_first(fleet):
    id = fleet.open("a")
    for command in ("ack", "resolve", "false-positive"):
        fleet.command("incidents", command, id, "--by", "ana", "--note", "first")
        ended_at = find_incident(fleet.database, id).resolved_at
        fleet.skip(60)
        said = fleet.command("incidents", command, id, "--by", "bo", "--note", "second")
        assert re.search("Already .* by ana", said)
        assert find_incident(fleet.database, id).resolved_at == ended_at
    people = sql(fleet, "SELECT handled_by, note FROM report_timeline WHERE revision > 1 ORDER BY revision")
    assert people == [("ana", "first"), ("bo", "second")] * 3
    assert fleet.command("incidents", "explain", id).count("by bo: second") == 3
    assert "your note was not saved" in fleet.command("incidents", "ack", id, "--note", "late")
    assert find_incident(fleet.database, id).resolution == "false_positive"


def test_an_undone_false_positive_is_open_counted_and_sent_again(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    id = fleet.open("a")
    fleet.tick()
    act(fleet, id, "false_positive")
    fleet.change("a", lost_gpu_hours={H100: 5.0})
    fleet.tick()
    assert sql(fleet, "SELECT adds_up FROM incident_gpus") == [(False,)]
    said = fleet.command("incidents", "undo-false-positive", id, "--by", "bo", "--note", "it was real")
    fleet.tick()
    now = find_incident(fleet.database, id)
    assert "open again" in said
    assert (now.resolution, now.handling, now.lost_gpu_hours) == (None, None, {H100: 5.0})
    assert sql(fleet, "SELECT adds_up FROM incident_gpus") == [(True,)]
    assert sql(fleet, "SELECT wasted_usd FROM report_incidents") == [(now.wasted_usd,)]
    last = "FROM report_timeline ORDER BY revision DESC LIMIT 1"
    assert sql(fleet, f"SELECT handled, handled_by, note {last}") == [
        ("false_positive_undone", "bo", "it was real")
    ]
    totals = share_of(sql(fleet, f"SELECT CAST(event AS text) {last}")[0][0].encode()).adds
    assert (totals.open_incidents, totals.usd_per_hour) == (1, now.usd_per_hour)
    assert now.usd_per_hour > 0
    assert "false positive undone by bo: it was real" in fleet.command("incidents", "explain", id)
    assert "not marked" in fleet.command("incidents", "undo-false-positive", id)
    fleet.resolve("a")
    fleet.tick()
    assert [kind for kind, _ in story(webhook)] == ["opened", "resolved", "changed", "resolved"]
    revisions = [each["data"]["revision"] for each in webhook.received]
    assert revisions == sorted(set(revisions))


def test_undoing_gives_what_would_have_been_without_the_mark(fleet):
    def end_run(name):
        fleet.change(
            name, resolved_at=fleet.now, resolution="run_ended", losing_gpus={}, lost_gpu_hours={H100: 3.0}
        )

    def person(action):
        return lambda name: act(fleet, fleet.incidents[name].id, action, note="mine")

    # What happens before the mark, and while it stands.
    cases = {
        "acknowledged": ([person("acknowledged")], [lambda name: fleet.change(name, cause="heat")]),
        "resolved": ([person("resolved")], []),
        "recovered": ([fleet.resolve], []),
        "recovers": ([person("acknowledged")], [fleet.resolve]),
        "ended": ([end_run], []),
        "ends": ([], [end_run]),
        "returns": (
            [person("acknowledged"), fleet.resolve],
            [lambda name: fleet.reopen(name, muted="quiet")],
        ),
    }
    for name, (before, during) in cases.items():
        marked, twin = fleet.open(name), fleet.open(f"{name}-twin")
        for steps, action in ((before, "false_positive"), (during, "false_positive_undone")):
            for step in steps:
                step(name), step(f"{name}-twin")
            assert act(fleet, marked, action, "bo").changed
        got, expected = (
            (o.resolution, bool(o.resolved_at), o.handling and o.handling.note, o.wasted_usd, o.usd_per_hour)
            for o in (find_incident(fleet.database, id) for id in (marked, twin))
        )
        assert got == expected, name
    # The pipeline must still find each as it left it, which every commit checks.
    fleet.open("last")


def test_a_pager_gets_the_alert_back_with_its_acknowledgement(fleet, webhook):
    fleet.configure(channel("platform", "pagerduty", webhook.url, routing_key="a" * 32))
    id = fleet.open("a", severity=Severity.CRITICAL)
    for action in ("acknowledged", "false_positive", "false_positive_undone"):
        fleet.tick()
        act(fleet, id, action)
    fleet.settle()
    sent = [each["event_action"] for each in webhook.received]
    assert sent == ["trigger", "acknowledge", "resolve", "trigger", "acknowledge"]


def test_a_cluster_is_watched_again_unless_another_incident_has_taken_over(fleet):
    def raised(id):
        about = {"cluster": "prod", "kind": "cluster_quiet", "subject": "prod", "facts": {"prod": 900}}
        with alert_transaction(fleet.database) as transaction:
            write(
                transaction,
                [
                    new_incident(
                        transaction.now, id=id, severity=Severity.CRITICAL, summary="s", action="a", **about
                    )
                ],
            )
        return id

    fleet.open("a")
    first = raised("aa01")
    act(fleet, first, "false_positive")
    assert sql(fleet, "SELECT live FROM clusters") == [(None,)]
    assert act(fleet, first, "false_positive_undone").incident.resolved_at is None
    assert sql(fleet, "SELECT live FROM clusters") == [(True,)]
    act(fleet, first, "false_positive")
    raised("aa02")
    assert act(fleet, first, "false_positive_undone").incident.resolution == "manual"
