"""The oracle must complain of each way in which a channel can be let down, or its silence proves nothing."""

from tests.support import fault_kinds as kinds
from tests.support.oracle import Oracle


def test_a_lone_fault_of_each_kind_is_named_and_any_less_is_a_violation(start):
    every = [each for each in vars(kinds).values() if isinstance(each, kinds.Kind) and each.severity]
    world, system = start(len(every))
    for name, kind in zip(world.nodes, every, strict=True):
        if kind is not kinds.UNUSED_NODE_DOWN:
            world.start_job(f"train-{name}", "vision", name)
    for name, kind in zip(world.nodes, every, strict=True):
        system.run(minutes=25)
        fault = world.crash(name) if "node_silent" in kind.detectors else world.fail(name, 1, kind)
    system.run(minutes=25)
    messages = system.platform
    oracle = Oracle(world, messages)
    assert not oracle.violations, oracle.report()
    assert [each.kind for each in oracle.due_s] == every

    def sorts(messages):
        return [each.sort for each in Oracle(world, messages).violations]

    def with_fields(**fields):
        return [each._replace(data=each.data | {"faults": []} | fields) for each in messages]

    assert sorts([]) == sorts(with_fields(action="Wait.")) == ["never named"] * len(every)
    assert sorts(with_fields(cause="", summary="")) == sorts(with_fields(nodes=[])) == sorts([])
    assert len(sorts(with_fields(gpus=[]))) == sum(each.gpu is not None for each in world.faults)
    late = [each._replace(received_s=each.received_s + 120) for each in messages]
    assert sorts(late) == ["named late"] * sum(each.severity == "critical" for each in every)
    alert, now_s = next(each for each in messages if each.names(fault)), world.now_s - 60
    ended = alert.data | {"resolved_at": system.moment(-60).isoformat(), "resolution": "recovered"}
    end = alert._replace(received_s=now_s, reason="resolved", changed_s=now_s, data=ended)
    assert sorts([*messages, end]) == ["resolved while faulty"]
