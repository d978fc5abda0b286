"""Faults that only AMD's driver and exporter report."""

from collections.abc import Iterator
from functools import partial

from schemas.events import LoggedFaultKind
from schemas.health import MARKED_UNHEALTHY
from warpvane.simulator.faults.case import Case, Variant, stall, variant
from warpvane.simulator.faults.health import health_state
from warpvane.simulator.hardware import MI300X, Kit
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import reboot
from warpvane.simulator.workloads.training import start_training


def _fatal(kinds: tuple[LoggedFaultKind, ...], case: Case) -> Script:
    group, run, gpu = case.group, start_training(case.group), case.group.one_gpu()
    yield from case.wait(2400, run)
    case.begin(run.workload, gpus=gpu)
    if "hardware_error" in kinds:
        case.gpus["ecc_uncorrected"][gpu] += 1
        case.gpus["recovery_action"][gpu] = MARKED_UNHEALTHY
    stall(run, gpu)
    for kind in kinds:
        case.world.log_fault(group.nodes[0], kind, gpu)
        yield 20
    run.end(1)
    yield group.minutes(10, 25)
    yield from reboot(group, group.nodes[0])
    case.end()


def variants() -> Iterator[Variant]:
    on_amd = partial(variant, kit=Kit(MI300X, "amd_exporter"))
    counters = ("memory_errors", "needs_recovery")
    yield on_amd("logged_fault", "uncorrectable error", partial(_fatal, ("hardware_error",)), counters)
    yield on_amd("logged_fault", "bad pages", partial(_fatal, ("hardware_error", "bad_pages")), counters)
    yield on_amd("logged_fault", "failed reset", partial(_fatal, ("ring_timeout", "reset_failed")))
    unhealthy = partial(health_state, "recovery_action", MARKED_UNHEALTHY, False, True)
    yield on_amd("needs_recovery", "marked unhealthy", unhealthy)
