"""Healthy states that look like faults in a GPU's health fields."""

from schemas.health import FabricState
from warpvane.simulator.gpus import HEALTHY_FABRIC_MASK
from warpvane.simulator.hardware import H100, L40S, MIG_KIT, Kit
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import jobs
from warpvane.simulator.workloads.sharing import mig_node
from warpvane.simulator.world import GpuGroup, Scenario, on_kubernetes


def _describe(group: GpuGroup, about: str) -> None:
    group.world.truth.about |= {node.name: about for node in group.nodes}


def _fabric_that_settles(group: GpuGroup) -> Script:
    _describe(group, "its fabric takes minutes to start, and now and then recovers a route")
    gpus = group.world.gpus
    gpus["fabric_state"][group.slots] = FabricState.IN_PROGRESS
    yield group.minutes(1, 3.5)
    gpus["fabric_state"][group.slots] = FabricState.JOINED
    group.world.timeline.spawn(jobs(group))
    while True:
        yield group.minutes(40, 400)
        gpus["fabric_health_mask"][group.slots] = 0x1A6
        yield group.minutes(0.5, 2)
        gpus["fabric_health_mask"][group.slots] = HEALTHY_FABRIC_MASK


def _narrow_link(group: GpuGroup) -> Script:
    _describe(group, "its cards have 8 of their 16 PCIe lanes, as in a cloud")
    group.world.gpus["pcie_width"][group.slots] = 8
    yield from jobs(group)


def _mig_turned_on(group: GpuGroup) -> Script:
    _describe(group, "MIG is turned on, after which NVML says that its NVLinks are down")
    yield group.minutes(10, 30)
    group.world.gpus["nvlinks_up"][group.slots] = 0
    yield from mig_node(group)


LOOK_ALIKES = (
    (Scenario("fabric that settles", _fabric_that_settles, kit=Kit(H100, "gpm")), 0.5),
    (Scenario("eight lanes", _narrow_link, kit=Kit(L40S, "nvml")), 0.5),
    (Scenario("MIG turned on", _mig_turned_on, kit=MIG_KIT, needs=on_kubernetes, own_pool=True), 0.5),
)
