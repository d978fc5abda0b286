"""Faults that only a GPU's health fields show."""

from collections.abc import Iterator
from functools import partial

from schemas.health import RESET, FabricState
from warpvane.simulator.faults.case import Case, Variant, stall, variant
from warpvane.simulator.faults.devices import reports
from warpvane.simulator.gpus import Slots
from warpvane.simulator.hardware import H100, T4, Kit
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import reboot
from warpvane.simulator.workloads.training import start_training
from warpvane.simulator.world import is_nvidias

_ON_A_FABRIC = Kit(H100, "gpm")
_REBOOT = 2
_CONTAINED = "Contained: SM (0x1). RST: No, D-RST: No"


def _end_with_reboot(case: Case, slots: Slots) -> Script:
    (node,) = case.world.nodes_of(slots)
    yield from reboot(case.group, node)
    case.end()


def health_state(metric: str, value: int, whole_node: bool, stops_job: bool, case: Case) -> Script:
    """No Xid comes with it."""
    group, run, lasts_s = case.group, start_training(case.group), case.group.minutes(15, 30)
    yield from case.wait(lasts_s + 1200, run)
    slots = group.slots if whole_node else group.one_gpu()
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
    group, run, lasts_s = case.group, start_training(case.group), case.group.minutes(15, 30)
    yield from case.wait(lasts_s + 1200, run)
    run.end()
    yield 60
    case.begin(gpus=group.slots)
    case.gpus["fabric_state"][group.slots] = state
    yield lasts_s
    yield from _end_with_reboot(case, group.slots)


def _not_reset_since(case: Case) -> Script:
    """The error is older than the collector."""
    group, gpu = case.group, case.group.one_gpu()
    case.begin(gpus=gpu)
    case.gpus["ecc_uncorrected"][gpu] = case.rng.randint(1, 4)
    yield group.minutes(25, 40)
    yield from _end_with_reboot(case, gpu)


def _contained(case: Case) -> Script:
    group, run = case.group, start_training(case.group)
    yield from case.wait(600, run)
    gpu = group.one_gpu()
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
    group, gpu = case.group, case.group.one_gpu()
    case.gpus["ecc_corrected"][gpu] = 9.6e9
    run, lasts_s = start_training(group), group.minutes(25, 40)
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
    yield fabric("unhealthy route", partial(health_state, "fabric_health_mask", 0x19A, True, True))
    yield fabric("degraded bandwidth", partial(health_state, "fabric_health_mask", 0x1A9, False, False))

    recovery = partial(
        variant, "needs_recovery", suits=lambda kit: is_nvidias(kit) and reports("recovery_action", kit)
    )
    yield recovery("reset, no Xid", partial(health_state, "recovery_action", RESET, False, True))
    yield recovery("reboot, no Xid", partial(health_state, "recovery_action", _REBOOT, True, True))

    memory = partial(variant, "memory_errors")
    has_counts = partial(reports, "ecc_uncorrected")
    yield memory(
        "pending page retirement",
        partial(health_state, "retirement_pending", 1, False, False),
        kit=Kit(T4, "nvml"),
    )
    yield memory("uncorrectable, before the first sample", _not_reset_since, suits=has_counts)
    yield memory("corrected storm, past 32 bits", _storm_past_32_bits, suits=has_counts)
    yield variant("xid", "94, contained", _contained, kit=_ON_A_FABRIC)
