"""One cause is still one page, however much it takes down."""

from tests.support import fault_kinds as kinds
from tests.support.messages import pages
from tests.support.oracle import assert_heard


def assert_one_page(system):
    assert [str(each) for each in pages(system.platform + system.owners)[1:]] == []
    assert [each.reason for each in system.platform if each.reason in ("alert", "summary")] == ["alert"]
    assert len(system.pager.alerts) == len(system.pager.pages) == 1


def test_a_gpu_that_falls_off_the_bus_under_a_32_node_job(start):
    world, system = start(32, gpus=8)
    world.start_job("pretrain", "vision", *world.nodes)
    system.run(minutes=20)
    fault = world.fail("n17", 5, kinds.XID_79)
    world.watch(900)
    system.run(minutes=45)

    assert {"xid", "gpu_lost", "hang"} <= {each["kind"] for each in system.incidents()}
    assert_one_page(system)
    assert_heard(system, fault)


def test_a_driver_roll_out_that_breaks_200_nodes_in_eight_minutes(start):
    world, system = start(200, gpus=2)
    for number, name in enumerate(world.nodes):
        world.start_job(f"train-{number}", f"team-{number % 10}", name)
    system.run(minutes=5)
    faults = []
    for name in world.nodes:
        faults.append(world.fail(name, 1, kinds.XID_119))
        system.run(2.4)
    world.watch(420)
    system.run(minutes=10)

    assert_one_page(system)
    assert sum(each.reason == "update" for each in system.platform) <= 48
    assert_heard(system, *faults)
