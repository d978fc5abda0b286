"""Faults that an earlier incident, a silence, a cordon or a person's action could hide."""

from dataclasses import replace

import pytest

from tests.support import fault_kinds as kinds
from tests.support.messages import open_alerts, pages
from tests.support.oracle import assert_heard


def give_each_node_a_team(world, system):
    for name in world.nodes:
        world.start_job(f"train-{name}", f"team-{name}", name)
    system.run(minutes=20)


def acknowledge_all(system):
    ids = list(open_alerts(system.platform))
    assert ids
    for id in ids:
        system.handle(id, "acknowledged")


def is_paging(system):
    return "triggered" in system.pager.alerts.values()


@pytest.mark.parametrize("action", ["false_positive", "resolved", "acknowledged"])
def test_a_drill_that_a_person_dealt_with_hides_no_real_fault_two_days_later(start, action):
    world, system = start(2)
    give_each_node_a_team(world, system)
    world.fail("n1", 1, kinds.DRILL)
    system.run(minutes=5)
    system.handle(system.incidents("xid")[0]["id"], action)
    system.run(hours=48)
    assert not is_paging(system)

    errors = world.fail("n1", 1, kinds.UNCORRECTABLE)
    system.run(minutes=3)
    lost = world.fail("n1", 1, kinds.LOST)
    system.run(minutes=10)
    assert_heard(system, errors, lost)
    assert is_paging(system)


def test_a_card_that_awaits_the_vendor_pages_when_it_falls_off_the_bus(start):
    world, system = start(2)
    give_each_node_a_team(world, system)
    remap = world.fail("n1", 1, kinds.XID_64)
    system.run(minutes=30)
    world.reboot("n1")
    system.run(minutes=30)
    world.start_job("finetune", "speech", "n1")
    system.run(hours=24)

    lost = world.fail("n1", 1, kinds.XID_79)
    system.run(minutes=10)
    assert_heard(system, remap, lost)


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_hardware_fault_is_no_part_of_an_applications_alert(start, node):
    world, system = start(3)
    for name in world.nodes:
        world.start_job("serve", "search", name)
    system.run(minutes=20)
    for name in ("n1", "n2"):
        world.fail(name, 1, kinds.XID_31)
        system.run(minutes=1)
    system.run(minutes=10)
    assert (len(pages(system.owners)), system.platform) == (1, [])

    lost = world.fail(node, 1, kinds.XID_79)
    system.run(minutes=10)
    assert_heard(system, lost)
    assert is_paging(system)


@pytest.mark.parametrize("apart_s", [0, 20])
def test_one_teams_silence_hides_no_other_teams_dead_gpus(start, apart_s):
    world, system = start(8)
    give_each_node_a_team(world, system)
    system.silence(4 * 3600, workload="train-n1")
    faults = []
    for name in world.nodes:
        faults.append(world.fail(name, 1, kinds.XID_79))
        system.run(apart_s)
    system.run(minutes=15)
    assert_heard(system, *faults[1:])
    assert is_paging(system)


def test_faults_that_trickle_in_after_a_fleet_wide_one_are_new_alerts(start):
    world, system = start(21, gpus=2)
    give_each_node_a_team(world, system)
    faults = []
    for number, name in enumerate(world.nodes, 1):
        faults.append(world.fail(name, 1, kinds.XID_79))
        system.run(minutes=1 if number < 5 else 9)
    assert_heard(system, *faults)
    # No ten minutes hold more than two of the sixteen later ones.
    assert len(system.pager.pages) >= 1 + 16 // 2


def test_three_causes_of_throttling_are_never_one_fault(start):
    world, system = start(9)
    give_each_node_a_team(world, system)
    causes = [kinds.LOCKED_CLOCK] * 3 + [kinds.POWER_BRAKE] * 3 + [kinds.POWER_CAP] * 3
    faults = []
    for name, cause, until_next_min in zip(world.nodes, causes, (2, 2, 2, 2, 4, 4, 4, 4, 0), strict=True):
        faults.append(world.fail(name, 1, cause))
        system.run(minutes=until_next_min)
    system.run(minutes=25)
    assert_heard(system, *faults)
    for message in system.platform:
        assert len({each.kind for each in faults if message.mentions(each.node)}) == 1, str(message)


def test_an_acknowledged_gpu_is_named_again_for_each_job_that_it_kills(start):
    world, system = start(2)
    give_each_node_a_team(world, system)
    fault = world.fail("n1", 1, kinds.XID_48)
    system.run(minutes=10)
    acknowledge_all(system)
    unheard = []
    for team in ("vision", "speech", "search", "ads", "robots"):
        system.run(minutes=20)
        known = len(system.platform)
        job = world.start_job(f"{team}-train", team, "n1")
        system.run(30)
        if not any(each.is_news and each.names(fault) for each in system.platform[known:]):
            unheard.append(team)
        world.end_job(job)
    assert unheard == []


@pytest.mark.parametrize("kind", [kinds.XID_79, kinds.LOST, kinds.UNCORRECTABLE], ids=lambda kind: kind.name)
def test_an_acknowledgement_of_two_gpus_does_not_cover_a_third(start, kind):
    world, system = start(2)
    give_each_node_a_team(world, system)
    faults = [world.fail("n1", gpu, kind) for gpu in (0, 1)]
    system.run(minutes=2)
    acknowledge_all(system)
    system.run(30)

    faults.append(world.fail("n1", 2, kind))
    system.run(minutes=5)
    assert_heard(system, *faults)
    assert is_paging(system)


def test_an_acknowledged_driver_fault_does_not_cover_a_card_that_needs_the_vendor(start):
    world, system = start(6)
    give_each_node_a_team(world, system)
    for name in world.nodes:
        world.fail(name, 1, kinds.XID_119)
    system.run(minutes=10)
    acknowledge_all(system)
    system.run(minutes=10)

    remap = world.fail("n4", 1, kinds.XID_64)
    system.run(minutes=5)
    assert_heard(system, remap)
    assert is_paging(system)


def test_a_reboot_that_leaves_the_gpu_missing_resolves_nothing(start):
    world, system = start(2)
    give_each_node_a_team(world, system)
    lost = world.fail("n1", 1, kinds.XID_79, survives_reboot=True)
    system.run(minutes=10)
    world.cordon("n1")
    world.reboot("n1")
    system.run(hours=1)
    assert_heard(system, lost)
    assert is_paging(system)

    world.reboot("n1", repair=True)
    system.run(hours=1)
    assert set(system.pager.alerts.values()) == {"resolved"}


def test_a_fault_on_a_cordoned_node_pages_once_the_node_is_back_in_service(start):
    world, system = start(2)
    world.cordon("n1")
    system.run(minutes=20)
    # The new job meets no bad memory yet, so the driver logs no second line.
    fault = world.fail("n1", 1, replace(kinds.XID_48, effect=None))
    system.run(minutes=10)
    assert system.platform == []

    world.uncordon("n1")
    world.start_job("train", "vision", "n1")
    system.run(minutes=10)
    assert_heard(system, fault)
    assert is_paging(system)


def test_what_a_new_nodes_running_collector_saw_in_an_outage_is_no_history(start):
    world, system = start(2)
    give_each_node_a_team(world, system)
    world.join("n3", spooling=True)
    world.start_job("train", "vision", "n3")
    system.run(minutes=5)
    fault = world.fail("n3", 1, kinds.XID_48)
    system.run(minutes=30)

    world.reconnect("n3")
    system.run(minutes=5)
    assert_heard(system, fault)
    assert is_paging(system)


def test_a_second_leftover_process_on_a_node_is_told_to_its_own_team(start):
    world, system = start(2)
    for gpu, team in enumerate(("vision", "speech", "search")):
        world.start_job(f"{team}-train", team, "n1", gpus=[gpu])
    system.run(minutes=20)
    for gpu in range(3):
        known = len(system.owners)
        world.leave_process("n1", gpu)
        system.run(minutes=30)
        told = [each.data for each in system.owners[known:] if each.is_news]
        assert gpu in [
            ref["index"] for data in told if data["kind"] == "memory_left_behind" for ref in data["gpus"]
        ]
