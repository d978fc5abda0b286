"""Healthy states that look like faults in a GPU's health fields."""

from schemas.health import FabricState
from warpvane.simulator.gpus import HEALTHY_FABRIC_MASK
from warpvane.simulator.hardware import H100, L40S, MIG_KIT, Kit
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import jobs
from warpvane.simulator.workloads.sharing import mig_node
from warpvane.simulator.world import Lane, Story, on_kubernetes


def _say(lane: Lane, about: str) -> None:
    lane.world.truth.about |= {node.name: about for node in lane.nodes}


def _fabric_that_settles(lane: Lane) -> Script:
    _say(lane, "its fabric takes minutes to start, and now and then recovers a route")
    gpus = lane.world.gpus
    gpus["fabric_state"][lane.slots] = FabricState.IN_PROGRESS
    yield lane.minutes(1, 3.5)
    gpus["fabric_state"][lane.slots] = FabricState.JOINED
    lane.world.timeline.spawn(jobs(lane))
    while True:
        yield lane.minutes(40, 400)
        gpus["fabric_health_mask"][lane.slots] = 0x1A6
        yield lane.minutes(0.5, 2)
        gpus["fabric_health_mask"][lane.slots] = HEALTHY_FABRIC_MASK


def _eight_lanes(lane: Lane) -> Script:
    _say(lane, "its cards have 8 of their 16 PCIe lanes, as in a cloud")
    lane.world.gpus["pcie_width"][lane.slots] = 8
    yield from jobs(lane)


def _mig_turned_on(lane: Lane) -> Script:
    _say(lane, "MIG is turned on, after which NVML says that its NVLinks are down")
    yield lane.minutes(10, 30)
    lane.world.gpus["nvlinks_up"][lane.slots] = 0
    yield from mig_node(lane)


LOOK_ALIKES = (
    (Story("fabric that settles", _fabric_that_settles, kit=Kit(H100, "gpm")), 0.5),
    (Story("eight lanes", _eight_lanes, kit=Kit(L40S, "nvml")), 0.5),
    (Story("MIG turned on", _mig_turned_on, kit=MIG_KIT, needs=on_kubernetes, own_pool=True), 0.5),
)
