"""One fleet that has every kind of incident."""

import numpy as np
from msgspec.structs import replace

from detectors.rules.settings import Rule
from schemas.cluster import ClusterNode, ClusterState, Pod
from schemas.events import Binding, Bindings, LoggedFault
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import IDLE, WAITING, Scenario, at_minute
from tests.support.servers import STUCK, Replica, Served

MINUTES, BLIND_FROM = 150, 135

_RULE = Rule(
    name="warm", when="memory_temperature_c > max(baseline(memory_temperature_c), peers(temperature_c)) + 10"
)
SETTINGS = DetectionSettings(rules=(_RULE,))


def every_trouble():
    """Each fault is still there at `BLIND_FROM`, and none has begun by minute 60."""

    def node(name, gpus=4):
        return Scenario(MINUTES, gpus, 60, seed=len(name), node=name).held_by(f"{name}-1")

    def rerun(scenario, starts):
        scenario.held_by(None)
        for number, start in enumerate(starts):
            scenario.held_by(None, start - 1).held_by(f"{scenario.node}-{number}", start)
        return scenario

    def replica(pod, start=0, **levels):
        served = Served(MINUTES, pod, every_s=60).set(start, **levels)
        return Replica(MINUTES, pod, served, every_s=60, node=pod)

    left = node("left", 2).held_by(None, 100).set(100, **IDLE)
    left.left_mib = np.array([0, 30_000])
    offender = rerun(node("offender", 2), [1]).held_by("a-1", 61).held_by("b-1", 80).held_by("c-1", 100)
    listed = ClusterNode(name="unlisted", state="ready", advertised={"nvidia.com/gpu": 1})
    names = dict.fromkeys(("name", "uid", "workload", "run"), "big")
    stuck = Pod(**names, state="waiting", requests={"nvidia.com/gpu": 8}, created_ms=at_minute(70))
    unlisted = node("unlisted", 2)
    for minute in range(70, MINUTES, 5):
        unlisted.event(minute, ClusterState(0, 1, (listed, stuck)))
    return [
        node("ecc").set(ecc_uncorrected=0).set(70, gpus=[1], ecc_uncorrected=1),
        node("manager", 2).event(70, LoggedFault("manager", "fabric_manager_down")),
        node("link").set(nvlinks_up=18).set(70, gpus=[2], nvlinks_up=12),
        node("fabric").set(fabric_state=3).set(70, fabric_state=2),
        node("recovery").set(recovery_action=0).set(70, gpus=[1], recovery_action=1),
        node("lost").without_row(70, MINUTES + 1, [3]),
        node("silent").silent(70, MINUTES + 1),
        unlisted,
        node("warm").set(memory_temperature_c=70).set(70, gpus=[1], memory_temperature_c=84),
        node("hot").set(70, gpus=[0], temperature_c=89),
        node("slow").set(90, gpus=[1], sm_clock_mhz=1400, power_w=450),
        offender.xid(65, 31, 1).xid(85, 31, 1).xid(105, 31, 1),
        node("idle", 2).set(70, **IDLE),
        node("low", 1).set(61, sm_activity_pct=5),
        node("leak").set(61, gpus=[2], memory_used_mib=lambda m: 46_000 + 200 * (m - 61)),
        node("spike").set(120, gpus=[3], memory_used_mib=79_000),
        left,
        node("hang").set(100, **WAITING).set(100, gpus=[1], **IDLE),
        node("straggler").set(100, gpus=[0], utilization_pct=50),
        node("shift", 2).set(80, utilization_pct=50),
        replica("stuck-0", 100, **STUCK),
        replica("lagging-0", 100, output=300),
        replica("lagging-1", 70, cache=0.97, preemptions=0.5),
        rerun(node("outlier", 2), [3, 13, 23, 33, 43, 53]),
        rerun(node("loop", 2).set(61, **IDLE), [1, *range(100, MINUTES, 4)]),
        node("shared", 2).set(gpus=[1], **IDLE, memory_used_mib=0).set(0, 70, [0], utilization_pct=60),
    ]


def rewritten(log, change):
    return [
        each._replace(message=replace(each.message, event=change(each.time_ms, each.message.event)))
        for each in log
    ]


def with_sharers(_, event):
    if isinstance(event, Bindings) and event.node == "shared":
        return replace(
            event, bindings=tuple(Binding(run, ("GPU-shared-0",), run, shares=(0.5,)) for run in "xy")
        )
    return event
