"""What "not a problem" keeps quiet, and what it must not."""

import tomllib
from contextlib import closing

import pytest
from msgspec.structs import replace
from sqlalchemy import text

from collectors.bindings.processes import job_binding
from schemas.events import Bindings
from schemas.incidents import CAME_BACK, GpuRef, Severity
from sinks.incidents.extent import extent_of, why_never_quiet
from sinks.incidents.handling import handle
from sinks.incidents.learning import undo_lesson
from sinks.incidents.lessons import find_lessons, why_quieted
from sinks.incidents.listed_lessons import permanent_override
from sinks.incidents.search import find_incident
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.alerting import Fleet, story
from tests.support.commands import refusal, run_json
from tests.support.database_check import play, stored_events, stored_incidents
from tests.support.every_trouble import every_trouble, rewritten
from tests.support.scenarios import IDLE, Scenario, records
from warpvane.settings.all import load_settings

LEAK = {
    "kind": "memory_leak",
    "blame": "application",
    "workload": "train",
    "cause": "cache",
    "facts": {"growth_mib_per_hour": 1000},
}
FASTER = {"facts": {"growth_mib_per_hour": 1600}}
TWO_GPUS = GpuRef("gpu-7", 3), GpuRef("gpu-7", 4)


@pytest.fixture
def taught(one_database, tmp_path, monkeypatch, webhook):
    """A fleet in which Ann has marked a leak of ml/train, whose run is called `first`."""
    database = one_database
    with closing(Fleet(database, f"sqlite:///{database.name}", monkeypatch)) as fleet:
        fleet.configure(webhook_url=webhook.url, storm_alerts=0, remind_warning_every_s=0)
        fleet.open("first", **LEAK)
        fleet.tick()
        fleet.command(
            "incidents", "false-positive", fleet.incidents["first"].id, "--by", "ann", "--note", "a cache"
        )
        fleet.tick()
        webhook.received.clear()
        yield fleet


def alerted(fleet, webhook):
    fleet.tick()
    sent = [each["data"]["subject"] for each in webhook.received if not each["data"]["resolved_at"]]
    webhook.received.clear()
    return sent


def explained(fleet, name):
    return " ".join(fleet.command("incidents", "explain", fleet.incidents[name].id).split())


def test_only_the_same_trouble_no_worse_stays_quiet(taught, webhook):
    quiet = {
        "next run": {},
        "a little faster": {"facts": {"growth_mib_per_hour": 1400}},
        "moved": {"pool": "b"},
    }
    loud = {
        "critical": {"severity": Severity.CRITICAL},
        "faster": FASTER,
        "more GPUs": {"gpus": TWO_GPUS},
        "a larger job": {"blocked_gpus": 9},
        "another cause": {"cause": "tensors"},
        "another user": {"user": "bob"},
        "a symptom": {"symptoms": ("crash_loop",)},
        "another kind": {"kind": "memory_spike"},
        "another workload": {"workload": "eval"},
        "another namespace": {"namespace": "speech"},
        "hardware": {"blame": "hardware"},
        "a hardware member": {"faults": (taught.fault(link="symptom", severity=Severity.WARNING),)},
    }
    for name, fields in (quiet | loud).items():
        taught.open(name, **LEAK | fields)
    assert alerted(taught, webhook) == list(loud)
    taught.resolve(*quiet)
    taught.tick()
    assert webhook.received == []
    assert "ann called the same trouble not a problem (lesson 1" in explained(taught, "next run")


@pytest.mark.parametrize("name", ["first", "second"])
def test_trouble_that_gets_worse_while_it_is_quiet_alerts_then(taught, webhook, name):
    taught.open("second", **LEAK)
    taught.change(name, new_revision=False, facts={"growth_mib_per_hour": 1100})
    assert alerted(taught, webhook) == []
    taught.change(name, new_revision=False, **FASTER)
    assert alerted(taught, webhook) == [name]
    taught.change(name, facts=LEAK["facts"])
    taught.resolve(name)
    taught.tick()
    assert story(webhook) == [("resolved", "train")]
    told = {"first": "reopened", "second": "no longer quiet: its growth_mib_per_hour is 1,600"}
    assert told[name] in explained(taught, name)
    revisions = [o.data.revision for o in stored_events(taught.database, "prod") if o.data.subject == name]
    assert revisions == sorted(set(revisions))


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_return_that_is_worse_than_its_lesson_has_no_quiet_hours(taught, webhook, name):
    taught.open("second", **LEAK)
    taught.resolve(name)
    taught.reopen(name, muted=CAME_BACK)
    assert alerted(taught, webhook) == []
    taught.change(name, new_revision=False, **FASTER)
    assert alerted(taught, webhook) == [name]
    taught.command("lessons", "undo", 1)
    alerted(taught, webhook)
    taught.change(name)
    assert find_incident(taught.database, taught.incidents[name].id).is_alert
    taught.resolve(name)
    taught.tick()
    assert story(webhook) == [("resolved", "train")]
    # This time it has been reported before.
    taught.reopen(name, muted=CAME_BACK)
    assert alerted(taught, webhook) == []


def test_a_member_that_gets_worse_makes_its_quiet_alert_alert(taught, webhook):
    alert = taught.open("second", **LEAK)
    member = taught.open("third", **LEAK, caused_by=alert, link="same_fault", gpus=(), blocked_gpus=0)
    entry = {
        "incident_id": member,
        "kind": "memory_leak",
        "blame": "application",
        "severity": Severity.WARNING,
    }
    taught.add_faults("second", taught.fault(link="same_fault", **entry))
    assert alerted(taught, webhook) == []
    taught.change("third", new_revision=False, **FASTER)
    assert alerted(taught, webhook) == ["second"]


def test_a_hang_that_outlasts_the_marked_pause_alerts(taught, webhook):
    hang = LEAK | {"kind": "hang", "facts": {}}
    pause = taught.open("pause", **hang)
    taught.tick()
    handle(taught.database, [pause], "false_positive", "ann", "")
    taught.skip(1200)
    taught.change("pause", new_revision=False)
    taught.resolve("pause")
    taught.open("stuck", **hang)
    taught.skip(1500)
    taught.change("stuck", new_revision=False)
    assert alerted(taught, webhook) == ["pause"]
    taught.skip(600)
    taught.change("stuck", new_revision=False)
    assert alerted(taught, webhook) == ["stuck"]


def test_a_lesson_runs_out_after_30_days(taught, webhook):
    taught.skip(30 * 86_400 - 600)
    taught.open("second", **LEAK)
    assert alerted(taught, webhook) == []
    taught.skip(600)
    taught.change("second", new_revision=False)
    assert alerted(taught, webhook) == ["second"]
    assert "lesson 1 ran out" in explained(taught, "second")
    assert run_json("lessons")["lessons"] == []


def test_lessons_are_listed_and_undone(taught, webhook):
    id = taught.open("second", **LEAK)
    taught.resolve("first")
    taught.reopen("first")
    assert alerted(taught, webhook) == []
    (lesson,) = run_json("lessons")["lessons"]
    assert (lesson["created_by"], lesson["note"], lesson["quieted"]) == ("ann", "a cache", [id])
    assert lesson["limits"] == {"growth_mib_per_hour": 1500}
    page = taught.command("lessons")
    assert "memory_leak on ml/train in cluster prod is quiet until" in page
    assert tomllib.loads(page.partition("settings:")[2]) == tomllib.loads(lesson["override"])
    assert "2 incidents that it kept quiet alert now" in taught.command("lessons", "undo", 1, "--by", "bo")
    assert sorted(alerted(taught, webhook)) == ["first", "second"]
    assert "no longer quiet: bo undid lesson 1" in explained(taught, "second")
    assert "Nothing to do" in taught.command("lessons", "undo", 1)
    assert "no lesson 2" in refusal("lessons", "undo", 2)
    assert "was undone by bo" in taught.command("lessons", "--all")
    taught.resolve("second")


def test_undoing_the_mark_undoes_its_lesson(taught, webhook):
    taught.open("second", **LEAK)
    taught.command("incidents", "undo-false-positive", taught.incidents["first"].id)
    assert sorted(alerted(taught, webhook)) == ["first", "second"]
    assert find_lessons(taught.database) == []


def test_an_alert_that_was_already_sent_is_followed_to_its_end(taught, webhook):
    first, _ = (taught.open(name, **LEAK | {"workload": "eval"}) for name in "ab")
    assert alerted(taught, webhook) == ["a", "b"]
    handle(taught.database, [first], "false_positive", "ann", "")
    taught.change("b")
    assert find_incident(taught.database, taught.incidents["b"].id).is_alert


def test_a_lesson_from_one_projects_operator_holds_only_in_its_pool(taught, webhook):
    own = LEAK | {"workload": "eval"}
    handle(
        taught.database,
        [taught.open("a", **own, pool="ours")],
        "false_positive",
        "bo",
        "",
        only_its_pool=True,
    )
    alerted(taught, webhook)
    for pool in ("ours", "theirs"):
        taught.open(pool, **own, pool=pool)
    assert alerted(taught, webhook) == ["theirs"]


def test_nothing_is_learned_from_hardware_or_from_unnamed_work(taught):
    ids = [taught.open_fault("xid"), taught.open("slow"), taught.open("unnamed", **LEAK | {"workload": None})]
    ids.append(taught.open("notice", **LEAK | {"severity": Severity.INFO}))
    assert all(
        "Nothing is learned" in each.message
        for each in handle(taught.database, ids, "false_positive", "bo", "")
    )
    assert len(find_lessons(taught.database)) == 1


def test_a_notebooks_new_pod_stays_quiet_across_workers_and_its_dead_gpu_does_not(database):
    notebook = Scenario(125, 1, 30).set(5, **IDLE).held_by("notebook-1", 0, 40).held_by("notebook-2", 40, 80)
    log = records(notebook.held_by("notebook-3", 80).xid(120, 79))

    def play_until(minute):
        play(database, log[: len(log) * minute // 125], checkpoint=True)
        return [find_incident(database, each.id) for each in stored_incidents(database)]

    (first,) = play_until(38)
    handle(database, [first.id], "false_positive", "ann", "")
    second = play_until(75)[1]
    assert (second.run, second.severity, second.quieted_by) == ("notebook-2", Severity.WARNING, 1)
    assert why_quieted(database, second.id) == second.muted
    third = play_until(115)[2]
    loud = {each.data.id for each in stored_events(database) if each.data.is_alert}
    assert (loud, third.quieted_by) == ({first.id}, 1)
    with database.transaction(write=False) as connection:
        joined = "SELECT l.created_by FROM report_incidents i JOIN report_lessons l ON l.id = i.quieted_by"
        assert connection.scalars(text(joined)).all() == ["ann", "ann"]
    assert undo_lesson(database, 1, "bo").alerting == [third.id]
    handle(database, [third.id], "false_positive", "ann", "")
    assert [each.is_alert for each in play_until(125) if each.kind == "xid"] == [True]


def with_overrides(write, incidents):
    return load_settings(
        write("".join(map(permanent_override, incidents)), "overrides.toml"), {}, {}
    ).detection


def with_users(_, event):
    """Half of the nodes run Slurm's jobs, and the others pods."""
    if not isinstance(event, Bindings):
        return event
    if event.node in ("idle", "hang", "shift", "loop", "offender"):
        jobs = [(job_binding(each.run, "physics", "ada", each.workload), each) for each in event.bindings]
        return replace(event, bindings=tuple(replace(job, gpus=each.gpus) for job, each in jobs))
    return replace(event, bindings=tuple(replace(each, user="bo@example.com") for each in event.bindings))


def test_each_kind_that_teaches_has_an_override_that_works_and_spares_the_hardware(write):
    def alerts(settings):
        return [each for each in MemoryRun("test", settings).run(log).incidents() if each.alerted_at]

    nodes = ["offender", "slow", "idle", "leak", "left", "hang", "straggler", "shift", "outlier", "loop"]
    nodes += ["stuck-0", "lagging-0", "lagging-1"]
    log = rewritten(records(*(each for each in every_trouble() if each.node in nodes)), with_users)
    before = alerts(DetectionSettings())
    teaching = [each for each in before if not why_never_quiet(each)]
    assert {"idle_holding", "memory_leak", "hang", "imbalance"} <= {each.kind for each in teaching}
    assert {each.user for each in teaching} == {"ada", "bo@example.com"}
    for each in teaching:
        extent = extent_of(each, [])
        assert extent.excess_over(extent) is None
        assert bool(extent.limits()) == (each.kind not in ("idle_holding", "xid")), each.kind
    after = {each.id for each in alerts(with_overrides(write, teaching))}
    assert after.isdisjoint(each.id for each in teaching)
    assert after >= {each.id for each in before if each.blame in ("hardware", "driver")}


def test_the_override_of_a_rule_names_that_rule(write):
    rule = '[[detection.rules]]\nname = "hot-job"\nwhen = "power_w > 600"\nblame = "application"\n'

    def alerts(toml):
        found = Scenario(8, 1, 30).incidents(load_settings(write(toml, "rules.toml"), {}, {}).detection)
        return [each for each in found if each.alerted_at]

    (marked,) = alerts(rule)
    assert alerts(rule + permanent_override(marked)) == []


def test_the_override_of_an_applications_xid_fits_an_odd_name_and_spares_other_codes(write):
    def scenario(name):
        return Scenario(30, 2, 30).held_by(f"{name}-1").xid(2, 13, pid=7).xid(25, 79, gpu=1)

    odd = 'a*"[b]\\ \N{ROCKET}'
    marked = next(each for each in scenario(odd).incidents() if each.blame == "application")
    settings = with_overrides(write, [marked])
    for name, codes in {odd: [79], odd.replace("*", "x"): [13, 79]}.items():
        assert [each.xids[0].code for each in scenario(name).incidents(settings) if each.alerted_at] == codes
