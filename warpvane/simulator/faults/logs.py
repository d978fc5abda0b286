"""Faults that have no Xid, and that only a log or the collector's own checks show."""

from collections.abc import Iterator
from functools import partial

from schemas.cluster import Problem
from schemas.events import LoggedFaultKind
from warpvane.simulator.faults.case import Case, Variant, stall, variant
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import reboot
from warpvane.simulator.workloads.training import start_training
from warpvane.simulator.world import has_nvlink, is_nvidias


def _fatal_pcie_error(case: Case) -> Script:
    """The GPU goes on giving readings, and the job hangs."""
    (node,), run, gpu = case.group.nodes, start_training(case.group), case.group.one_gpu()
    yield from case.wait(2400, run)
    case.begin(run.workload, gpus=gpu)
    case.world.log_fault(node, "pcie_fatal", gpu)
    stall(run, gpu)
    yield 600
    run.end(1)
    yield from reboot(case.group, node)
    case.end()


def _failed_start(case: Case) -> Script:
    """Each program that opens the GPU tries again, the collector included."""
    (node,), run, gpu = case.group.nodes, start_training(case.group), case.group.one_gpu()
    yield from case.wait(2400, run)
    run.end()
    case.begin(gpus=gpu)
    index = int(gpu[0]) - node.first_slot
    node.unreadable, node.changed = {index}, True
    node.problems = (Problem("gpu_lost", f"GPU {index} is no longer listed", node.ids[index]),)
    for _ in range(case.rng.randint(5, 12)):
        case.world.log_fault(node, "init_failed", gpu)
        yield case.rng.uniform(20, 120)
    yield from reboot(case.group, node)
    case.end()


def _no_new_jobs(kind: LoggedFaultKind, case: Case) -> Script:
    """The job that is running goes on as if nothing were wrong."""
    (node,), run = case.group.nodes, start_training(case.group)
    yield from case.wait(3000, run)
    case.begin(run.workload, nodes=[node])
    for _ in range(case.rng.randint(2, 5)):
        case.world.log_fault(node, kind)
        yield 300
    run.end()
    yield from reboot(case.group, node)
    if kind == "fabric_manager_down":
        case.world.log_fault(node, kind, over=True)
    case.end()


def variants() -> Iterator[Variant]:
    logged = partial(variant, "logged_fault")
    yield logged("fatal PCIe error", _fatal_pcie_error)
    yield logged("RmInitAdapter", _failed_start, ("gpu_lost",), suits=is_nvidias)
    yield logged("driver mismatch", partial(_no_new_jobs, "version_mismatch"), suits=is_nvidias)
    yield logged("NVLink discovery", partial(_no_new_jobs, "nvlink_discovery"), suits=has_nvlink)
    yield logged("dead Fabric Manager", partial(_no_new_jobs, "fabric_manager_down"), suits=has_nvlink)
