"""Shared GPUs that are contended while others are free."""

import pytest

from schemas.cluster import ClusterNode, ClusterState
from schemas.events import Binding, Bindings
from tests.support.scenarios import IDLE, Scenario, judge


class Shared(Scenario):
    """Four workloads on GPU 0, and nobody on the others."""

    def events(self):
        sharers = tuple(Binding(f"t{n}", ("GPU-n1-0",), f"tenant-{n}", shares=(0.25,)) for n in range(4))
        return [
            each._replace(event=Bindings("n1", sharers)) if isinstance(each.event, Bindings) else each
            for each in super().events()
        ]


def shared(gpus=2):
    return Shared(40, gpus, 30).set(gpus=range(1, gpus), **IDLE, memory_used_mib=0)


def test_sharers_that_queue_beside_a_free_gpu_are_a_hotspot():
    assert shared().alerts() == [("hotspot", [0])]


NO_HOTSPOTS = {
    "nothing is free": lambda: shared(1),
    "packed but not contended": lambda: shared().set(gpus=[0], utilization_pct=60),
    "MIG": lambda: shared().event(
        0, ClusterState(0, 1, (ClusterNode(name="n1", state="ready", sharing="mig"),))
    ),
    "whole GPUs, bin-packed": lambda: Scenario(40, 4, 30).held_by(None, gpus=[2, 3]).set(gpus=[2, 3], **IDLE),
}


@pytest.mark.parametrize("name", NO_HOTSPOTS)
def test_plain_packing_is_none(name):
    assert judge(NO_HOTSPOTS[name]()).incidents() == []
