"""Faults that only a GPU's own account of its health shows, and the sound states that look like them."""

from collections.abc import Iterator
from functools import partial

from schemas.health import RESET, FabricState
from warpvane.simulator.faults.case import Case, Variant, stall, variant
from warpvane.simulator.faults.devices import reports
from warpvane.simulator.gpus import HEALTHY_FABRIC_MASK, Slots
from warpvane.simulator.hardware import H100, L40S, MIG_KIT, T4, Kit
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import jobs, reboot
from warpvane.simulator.workloads.sharing import mig_node
from warpvane.simulator.workloads.training import start_training
from warpvane.simulator.world import Lane, Story, on_kubernetes

_ON_A_FABRIC = Kit(H100, "gpm")
_REBOOT = 2
_CONTAINED = "Contained: SM (0x1). RST: No, D-RST: No"


def _end_with_reboot(case: Case, slots: Slots) -> Script:
    (node,) = case.world.nodes_of(slots)
    yield from reboot(case.lane, node)
    case.end()


def _state(metric: str, value: int, whole_node: bool, stops_job: bool, case: Case) -> Script:
    """No Xid comes with it."""
    lane, run, lasts_s = case.lane, start_training(case.lane), case.lane.minutes(15, 30)
    yield from case.wait(lasts_s + 1200, run)
    slots = lane.slots if whole_node else lane.one_gpu()
    case.begin(run.workload, gpus=slots)
    case.gpus[metric][slots] = value
    if stops_job:
        stall(run, slots)
        yield 60
        run.end(1)
    yield lasts_s
    if not stops_job:
        run.end()
    yield from _end_with_reboot(case, slots)


def _never_joins(state: FabricState, case: Case) -> Script:
    """The driver is loaded anew between two jobs, and Fabric Manager doesn't come back with it."""
    lane, run, lasts_s = case.lane, start_training(case.lane), case.lane.minutes(15, 30)
    yield from case.wait(lasts_s + 1200, run)
    run.end()
    yield 60
    case.begin(gpus=lane.slots)
    case.gpus["fabric_state"][lane.slots] = state
    yield lasts_s
    yield from _end_with_reboot(case, lane.slots)


def _not_reset_since(case: Case) -> Script:
    """The error is older than the collector."""
    lane, gpu = case.lane, case.lane.one_gpu()
    case.begin(gpus=gpu)
    case.gpus["ecc_uncorrected"][gpu] = case.rng.randint(1, 4)
    yield lane.minutes(25, 40)
    yield from _end_with_reboot(case, gpu)


def _contained(case: Case) -> Script:
    lane, run = case.lane, start_training(case.lane)
    yield from case.wait(600, run)
    gpu = lane.one_gpu()
    case.begin(run.workload, gpus=gpu)
    case.world.log_xid(int(gpu[0]), 94, _CONTAINED)
    case.gpus["ecc_uncorrected"][gpu] += 2
    stall(run, gpu)
    yield 60
    run.end(1)
    yield 600
    case.end()


def _storm_past_32_bits(case: Case) -> Script:
    """A GB200 was reported with 9.6 billion corrected errors, and 17,700 more each second."""
    lane, gpu = case.lane, case.lane.one_gpu()
    case.gpus["ecc_corrected"][gpu] = 9.6e9
    run, lasts_s = start_training(lane), lane.minutes(25, 40)
    yield from case.wait(lasts_s + 600, run)
    case.begin(run.workload, 17_700 * 60, "corrected errors a minute", gpu)
    case.gpus.counts_per_s["ecc_corrected"][gpu] = 17_700
    yield lasts_s
    run.end()
    case.gpus.counts_per_s["ecc_corrected"][gpu] = 0
    yield from _end_with_reboot(case, gpu)


def variants() -> Iterator[Variant]:
    fabric = partial(variant, "fabric_errors", kit=_ON_A_FABRIC)
    yield fabric("stuck in progress", partial(_never_joins, FabricState.IN_PROGRESS))
    yield fabric("registration failed", partial(_never_joins, FabricState.FAILED))
    yield fabric("unhealthy route", partial(_state, "fabric_health_mask", 0x19A, True, True))
    yield fabric("degraded bandwidth", partial(_state, "fabric_health_mask", 0x1A9, False, False))

    recovery = partial(variant, "needs_recovery", suits=partial(reports, "recovery_action"))
    yield recovery("reset, no Xid", partial(_state, "recovery_action", RESET, False, True))
    yield recovery("reboot, no Xid", partial(_state, "recovery_action", _REBOOT, True, True))

    memory = partial(variant, "memory_errors")
    has_counts = partial(reports, "ecc_uncorrected")
    yield memory(
        "pending page retirement", partial(_state, "retirement_pending", 1, False, False), kit=Kit(T4, "nvml")
    )
    yield memory("uncorrectable, before the first sample", _not_reset_since, suits=has_counts)
    yield memory("corrected storm, past 32 bits", _storm_past_32_bits, suits=has_counts)
    yield variant("xid", "94, contained", _contained, kit=_ON_A_FABRIC)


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
    (Story("fabric that settles", _fabric_that_settles, kit=_ON_A_FABRIC), 0.5),
    (Story("eight lanes", _eight_lanes, kit=Kit(L40S, "nvml")), 0.5),
    (Story("MIG turned on", _mig_turned_on, kit=MIG_KIT, needs=on_kubernetes, own_pool=True), 0.5),
)
