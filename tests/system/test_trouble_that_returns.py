"""Trouble that comes and goes is one incident."""

from collections import Counter

from tests.support.messages import pages


def test_a_host_whose_rows_come_and_go_for_a_day(start):
    world, system = start(2, gpus=1, kubernetes=False)
    world.start_job("train", "vision", "n1")
    system.run(minutes=20)
    for _ in range(30):
        world.drop_rows("n1", 8 * 60)
        system.run(minutes=48)

    incidents = system.incidents("node_silent")
    assert len(incidents) == 1
    assert incidents[0]["occurrences"] == 30
    assert 1 <= sum(each.is_news for each in system.platform) <= 2


def test_a_serving_fleet_with_no_class_that_idles_on_and_off(start):
    world, system = start(3, gpus=1)
    pods = [world.start_job(f"serve-{name}", "search", name) for name in world.nodes]
    system.run(minutes=20)
    for _ in range(8):
        for state, minutes in (("idle", 40), ("working", 10)):
            for pod in pods:
                world.set_job(pod, state)
            # Sparse samples would lengthen the wait of a GPU that works in bursts.
            world.watch(minutes * 60)
            system.run(minutes=minutes)

    once_each = Counter(pod.run for pod in pods)
    assert Counter(each["run"] for each in system.incidents("idle_holding")) == once_each
    alerts = [each.data for each in pages(system.owners) if each.data["kind"] == "idle_holding"]
    assert Counter(each["run"] for each in alerts) <= once_each
