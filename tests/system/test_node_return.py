"""A node's way out of service and back, as its history and the platform's channel tell it."""

from dataclasses import replace

import pytest

from schemas.clock import MINUTE_MS
from sinks.nodes.records import find_nodes, node_history
from sinks.nodes.repairs import record_step
from stream_jobs.pipeline.fleet import allocations
from stream_jobs.pipeline.fleet import state as fleet_state
from tests.support import fault_kinds as kinds
from tests.support.messages import open_alerts
from tests.support.system import CLUSTER

RETURNED = "n1 was returned to service with its fault. "


def states(system):
    return [each.state for each in node_history(system.database, CLUSTER, "n1")]


def state(system):
    return find_nodes(system.database, node="n1")[0].state


def news_since(system, since_s):
    return [each for each in system.platform if each.is_news and each.received_s >= since_s]


NEEDS_RESET = replace(kinds.XID_119, effect=None)


def break_node(start, kind, cordoned=False, **more):
    world, system = start(2, gpus=2)
    world.start_job("train", "vision", "n1")
    system.run(minutes=2)
    if cordoned:
        world.cordon("n1")
    world.fail("n1", 1, kind, **more)
    system.run(seconds=kind.hold_s + 90)
    return world, system


def uncordon(world, system, seconds=60):
    world.uncordon("n1")
    at_s = world.now_s
    system.run(seconds=seconds)
    return news_since(system, at_s)


@pytest.mark.parametrize(
    ("kind", "meanwhile"),
    [
        (kinds.XID_79, None),
        (kinds.XID_79, "muted"),
        (kinds.XID_79, "acknowledged"),
        (kinds.XID_64, "resolved"),
        (kinds.UNCORRECTABLE, "resolved"),
        (kinds.PCIE_REPLAYS, "acknowledged"),
        (kinds.LOST, "muted"),
        (kinds.LOST, "resolved"),
        (kinds.REMAP_FAILED, "acknowledged"),
        (kinds.REMAP_PENDING, "resolved"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_node_that_is_returned_with_its_fault_alerts_at_once(start, kind, meanwhile):
    world, system = break_node(start, kind, cordoned=meanwhile == "muted")
    world.cordon("n1")
    world.end_job(world.nodes["n1"].jobs[0])
    system.run(minutes=1)
    for id in open_alerts(system.platform) if meanwhile in ("acknowledged", "resolved") else ():
        system.handle(id, meanwhile)
    system.run(minutes=1)
    assert state(system) == "in_repair"

    news = uncordon(world, system, 60 if kind.severity == "critical" else 100)
    assert news
    assert all(each.data["summary"].startswith(RETURNED) for each in news)
    assert news[0].data["handling"] is None
    assert ("triggered" in system.pager.alerts.values()) == (kind.severity == "critical")
    assert state(system) == ("failed" if kind.severity == "critical" else "suspect")


@pytest.mark.parametrize("is_muted", [False, True])
def test_a_reset_that_a_person_reports_while_the_node_is_out_pages_nobody(start, is_muted):
    world, system = break_node(start, NEEDS_RESET, cordoned=is_muted)
    world.cordon("n1")
    world.end_job(world.nodes["n1"].jobs[0])
    system.run(seconds=30)
    system.handle(system.incidents("xid")[0]["id"], "resolved")
    assert state(system) == "checking"
    assert (uncordon(world, system, 150), state(system)) == ([], "in_service")

    world.fail("n1", 1, NEEDS_RESET)
    system.run(seconds=30)
    assert (len(open_alerts(system.platform)), state(system)) == (1, "failed")


def test_a_return_with_no_word_of_a_reset_claims_only_that_none_was_seen(start):
    world, system = break_node(start, NEEDS_RESET)
    (id,) = open_alerts(system.platform)
    system.handle(id, "resolved")
    world.cordon("n1")
    system.run(seconds=30)
    (alert,) = uncordon(world, system)
    assert alert.data["summary"].startswith("n1 was returned to service, and no repair has been seen. ")
    assert state(system) == "failed"
    system.handle(id, "resolved")
    assert state(system) == "in_service"


@pytest.mark.parametrize("is_reset", [False, True])
@pytest.mark.parametrize("reading", ["ecc_uncorrected", "remap_pending"])
def test_readings_that_a_reset_clears_decide_whatever_a_person_says(start, reading, is_reset):
    world, system = break_node(start, replace(kinds.XID_48, effect=None, readings={reading: 1}))
    world.cordon("n1")
    system.run(seconds=45)
    if is_reset:
        world.mend(world.faults[0])
    else:
        system.handle(system.incidents("xid")[0]["id"], "resolved")
    news = uncordon(world, system, 400 if is_reset else 90)
    if is_reset:
        assert (news, open_alerts(system.platform), state(system)) == ([], {}, "in_service")
    else:
        assert news[-1].data["summary"].startswith(RETURNED)
        assert state(system) == "failed"


def test_a_node_of_a_fleet_wide_alert_is_named_when_it_returns(start):
    world, system = start(6, gpus=1)
    system.run(minutes=1)
    for name in sorted(world.nodes, reverse=True):
        world.fail(name, 0, kinds.XID_64)
    system.run(minutes=2)
    (id,) = open_alerts(system.platform)
    world.cordon("n1")
    system.handle(id, "acknowledged")
    system.run(seconds=30)
    (alert,) = uncordon(world, system)
    assert (alert.id, alert.data["handling"]) == (id, None)
    assert alert.data["summary"].startswith(RETURNED)


def test_a_fault_that_another_follows_during_the_repair_still_alerts(start):
    world, system = break_node(start, kinds.XID_64)
    world.cordon("n1")
    world.reboot("n1")
    system.run(minutes=3)
    world.fail("n1", 1, NEEDS_RESET)
    system.run(seconds=30)
    for each in system.incidents("xid"):
        system.handle(each["id"], "resolved")
    assert state(system) == "in_repair"
    assert uncordon(world, system)[0].data["summary"].startswith(RETURNED)


def test_a_repaired_node_goes_round_and_pages_nobody_even_if_it_is_uncordoned_as_it_boots(start):
    world, system = break_node(start, kinds.XID_79)
    world.cordon("n1")
    cordoned_s = world.now_s
    system.run(seconds=30)
    world.reboot("n1")
    system.run(seconds=121)
    uncordon(world, system, 400)
    assert news_since(system, cordoned_s) == []
    assert state(system) == "in_service"


def test_the_history_is_the_same_across_restarts_and_names_the_incidents(start):
    world, system = break_node(start, kinds.XID_79)
    world.cordon("n1")
    system.run(seconds=30)
    system.outage("worker", 10)
    world.reboot("n1")
    system.run(minutes=6)
    system.restart_without_snapshot()
    system.run(minutes=3)
    assert uncordon(world, system) == []
    history, xid = node_history(system.database, CLUSTER, "n1"), system.incidents("xid")[0]["id"]
    assert [(each.state, each.out_of_service, each.source) for each in history] == [
        ("in_service", False, "scheduler"),
        ("failed", False, "incident"),
        ("failed", False, "incident"),
        ("in_repair", True, "scheduler"),
        ("checking", True, "incident"),
        ("in_service", False, "scheduler"),
    ]
    assert xid in history[1].incident_ids
    assert history[-1].incident_ids == history[-2].incident_ids != ()


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_gpu_that_stays_away_keeps_its_node_in_repair_and_its_alert_open(start, is_forgotten, monkeypatch):
    if is_forgotten:
        # After a day, a missing GPU is in no window.
        monkeypatch.setattr(allocations, "_DROPPED_MS", MINUTE_MS)
    world, system = break_node(start, kinds.LOST, cordoned=not is_forgotten, survives_reboot=True)
    world.cordon("n1")
    world.reboot("n1")
    system.run(minutes=12 if is_forgotten else 4)
    assert state(system) == "in_repair"
    assert system.incidents("gpu_lost")[0]["resolved_at"] is None
    assert uncordon(world, system)[0].data["summary"].startswith(RETURNED)


def test_a_false_positive_counts_for_nothing_until_it_is_undone(start):
    world, system = break_node(start, kinds.XID_79)
    (id,) = open_alerts(system.platform)
    system.handle(id, "false_positive")
    last = node_history(system.database, CLUSTER, "n1")[-1]
    assert (last.state, last.source, last.by) == ("in_service", "person", "ana")
    world.end_job(world.nodes["n1"].jobs[0])
    world.cordon("n1")
    system.run(minutes=1)
    assert uncordon(world, system) == []
    assert state(system) == "in_service"
    system.handle(id, "false_positive_undone")
    assert state(system) == "failed"


def test_a_persons_uncordon_ends_automations_hold(start):
    world, system = break_node(start, kinds.XID_79)

    def record(step):
        return record_step(system.database, CLUSTER, "n1", step, by="repair", reason=step)

    assert not record("in_repair")
    assert record("draining")
    assert record("draining")
    world.cordon("n1")
    system.run(minutes=1)
    assert record("kept_out")
    assert find_nodes(system.database, states=["failed"])[0].is_kept_out
    assert uncordon(world, system)
    assert not record("checking")
    assert states(system)[-3:] == ["draining", "failed", "failed"]
    assert find_nodes(system.database, node="n1")[0].out_since is None


def test_a_bare_host_follows_its_faults(start):
    world, system = start(2, gpus=2, kubernetes=False)
    world.fail("n1", 1, replace(kinds.XID_48, effect=None))
    system.run(minutes=1)
    world.reboot("n1")
    system.run(minutes=4)
    assert states(system)[-2:] == ["failed", "in_service"]


def test_a_node_that_is_switched_off_for_repair_keeps_its_alert(start, monkeypatch):
    monkeypatch.setattr(fleet_state, "NODE_GONE_MS", 5 * MINUTE_MS)
    world, system = break_node(start, kinds.XID_64)
    world.cordon("n1")
    off_s, world.nodes["n1"].up = world.now_s, False
    world.watch(900)
    system.run(minutes=15)
    assert (state(system), len(open_alerts(system.platform))) == ("in_repair", 1)
    assert news_since(system, off_s) == []
