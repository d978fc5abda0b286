"""Takes a simulated machine's fault through a real scheduler, whose watcher's reports join the log."""

from sinks.nodes.records import node_history
from tests.support import fault_kinds as kinds
from tests.support.messages import open_alerts
from tests.support.system import CLUSTER, running
from tests.support.world import World


def go_round(database, name, *, listed, close, end_work, reopen):
    """The node has work at first. Each step returns once the watcher's objects, from `listed`, show it.

    It is returned once with its fault, and then repaired. Returns its history from the fault on.
    """
    world = World(1, gpus=2)
    world.join(name)
    world.telemetry.listed = listed()
    with running(world, database) as system:

        def after(step, seconds=30):
            step()
            world.telemetry.listed, since_s = listed(), world.now_s
            world.telemetry.restate(name)
            world.watch()
            system.run(seconds)
            return [each for each in system.platform if each.is_news and each.received_s >= since_s]

        system.run(60)
        world.fail(name, 1, kinds.XID_79)
        system.run(150)
        (id,) = open_alerts(system.platform)
        system.handle(id, "resolved")
        assert after(close) + after(end_work) == []
        (alert,) = after(reopen)
        assert alert.id == id
        assert alert.data["summary"].startswith(f"{name} was returned to service with its fault. ")
        assert after(close) + after(lambda: world.reboot(name), 360) + after(reopen) == []
        assert open_alerts(system.platform) == {}
    history = node_history(database, CLUSTER, name)[2:]
    assert [each.state for each in history] == [
        *("failed", "draining", "in_repair", "failed"),
        *("in_repair", "checking", "in_service"),
    ]
    return history
