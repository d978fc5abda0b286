"""Xids, memory errors, and GPUs and nodes that go missing."""

from collections.abc import Iterator
from functools import partial

from schemas.cluster import Problem, ProblemKind
from warpvane.simulator.faults.case import Case, Variant, stall, variant
from warpvane.simulator.gpus import Slots
from warpvane.simulator.hardware import Kit
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import reboot
from warpvane.simulator.workloads.training import start_training
from warpvane.simulator.world import has_nvlink, is_nvidias, on_kubernetes

_GSP_TIMEOUT = (
    "Timeout after 6s of waiting for RPC response from GPU0 GSP! Expected function 76 (GSP_RM_CONTROL)"
)
_RESET = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
_TEXTS = {
    45: "Ch 00000008",
    48: "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at partition 6",
    62: "0000c7a1 00002b30 00000000",
    63: "Row Remapper: New row marked for remapping, reset gpu to activate.",
    64: "Row Remapper Error: (0x0000000233334400) - All reserved rows for bank are remapped",
    74: "NVLink: fatal error detected on link 4(0x0, 0x0, 0x10000, 0x0, 0x0, 0x0, 0x0)",
    79: "GPU has fallen off the bus.",
    95: "Uncontained: FBHUB. RST: Yes, D-RST: No",
    119: _GSP_TIMEOUT,
    154: _RESET,
}


def _log(case: Case, gpu: Slots, *codes: int, lines: int = 1) -> None:
    for code in codes:
        case.world.log_xid(int(gpu[0]), code, _TEXTS[code], lines)


def _lose(case: Case, slots: Slots, kind: ProblemKind) -> None:
    (node,) = case.world.nodes_of(slots)
    node.unreadable |= set((slots - node.first_slot).tolist())
    if kind == "driver_hung":
        node.problems = (Problem(kind, "an NVML call doesn't return"),)
    else:
        # The exporter only stops listing a GPU, whatever the reason.
        seen_as = kind if node.kit.has_processes else "gpu_lost"
        node.problems = tuple(
            Problem(seen_as, f"GPU {index} doesn't answer", node.ids[index])
            for index in sorted(node.unreadable)
        )
    node.changed = True


def _repair(case: Case, broken: Slots) -> Script:
    for node in case.world.nodes_of(broken):
        yield from reboot(case.group, node)
    case.end()


def _lost_gpu(code: int | None, problem: ProblemKind, case: Case) -> Script:
    """The job's other ranks wait for it until the collective times out."""
    group, run = case.group, start_training(case.group)
    yield from case.wait(3000, run)
    lost = group.nodes[0].slots if problem == "driver_hung" else group.one_gpu()
    case.begin(run.workload, gpus=lost)
    if code:
        _log(case, lost, code, 154)
    _lose(case, lost, problem)
    stall(run, lost)
    if code:
        (node,) = case.world.nodes_of(lost)
        case.world.kubernetes.advertise(node, len(node.slots) - 1)
    yield case.rng.choice((600, 1800))
    run.end(1)
    yield group.minutes(2, 10)
    yield from _repair(case, lost)


def _fatal_xid(codes: tuple[int, ...], case: Case) -> Script:
    group, gpus, run = case.group, case.gpus, start_training(case.group)
    yield from case.wait(2400, run)
    gpu = group.one_gpu()
    case.begin(run.workload, gpus=gpu)
    _log(case, gpu, *codes)
    gpus["recovery_action"][gpu] = 1
    if 48 in codes or 95 in codes:
        gpus["ecc_uncorrected"][gpu] += case.rng.randint(1, 4)
        gpus["remapped_rows_uncorrected"][gpu] += 63 in codes
        gpus["remap_pending"][gpu], gpus["remap_failed"][gpu] = 63 in codes, 64 in codes
    if 74 in codes:
        gpus["nvlinks_up"][gpu] -= 1
        gpus["nvlink_recoveries"][gpu] += 3
    stall(run, gpu)
    for _ in range(case.rng.randint(1, 4)):
        yield 20
        _log(case, gpu, 45, lines=case.rng.choice((8, 40, 20_000)))
    run.end(1)
    yield group.minutes(10, 25)
    yield from _repair(case, gpu)
    gpus["remap_failed"][gpu] = 0


def _switch_error(case: Case) -> Script:
    run = start_training(case.group)
    yield from case.wait(2400, run)
    case.begin(run.workload, nodes=case.group.nodes)
    case.world.log_xid(int(run.slots[0]), 20034, "Fatal, Link 28 LTSSM Fault Up", kind="sxid")
    stall(run)
    yield 600
    run.end(1)
    yield from _repair(case, run.slots)


def _job_on_each_node(case: Case) -> list[Run]:
    return [start_training(case.group.part(node.slots)) for node in case.group.nodes]


def _bad_driver(case: Case) -> Script:
    runs = _job_on_each_node(case)
    yield from case.wait(2400)
    case.begin(nodes=case.group.nodes)
    for run in runs:
        gpu = run.group.one_gpu()
        _log(case, gpu, 119)
        stall(run, gpu)
        yield case.rng.uniform(0, 20)
    yield 600
    for run in runs:
        run.end(1)
    for node in case.group.nodes:
        case.world.timeline.spawn(reboot(case.group, node))
    yield 1600
    case.end()


def _quiet_memory_error(metric: str, case: Case) -> Script:
    """Only the counters show the error."""
    group, gpus, run = case.group, case.gpus, start_training(case.group)
    lasts_s, gpu = group.minutes(25, 40), group.one_gpu()
    yield from case.wait(lasts_s + 600, run)
    if metric == "ecc_corrected":
        per_minute = 10 ** case.rng.uniform(2.5, 5)
        case.begin(run.workload, per_minute, "corrected errors a minute", gpu)
        gpus.counts_per_s[metric][gpu] = per_minute / 60
    else:
        case.begin(run.workload, gpus=gpu)
        gpus[metric][gpu] += 1
        gpus["remapped_rows_corrected"][gpu] += metric == "remap_pending"
    yield lasts_s
    run.end()
    gpus.counts_per_s["ecc_corrected"][gpu] = 0
    yield from _repair(case, gpu)
    gpus["remap_failed"][gpu] = 0


def _dead_nodes(whole_group: bool, case: Case) -> Script:
    group, kubernetes = case.group, case.world.kubernetes
    runs, lasts_s = _job_on_each_node(case) if whole_group else [start_training(group)], group.minutes(20, 40)
    yield from case.wait(lasts_s + 600, runs[0])
    dead = group.nodes if whole_group else [case.rng.choice(group.nodes)]
    case.begin(None if whole_group else runs[0].workload, nodes=dead)
    for node in dead:
        node.up = False
    for run in runs:
        stall(run)
    yield 45
    for node in dead:
        kubernetes.change_node(node, state="not_ready")
    yield 555
    for run in runs:
        run.end(1)
    yield lasts_s - 600
    for node in dead:
        node.boot()
        kubernetes.change_node(node, state="ready")
    case.end()


def _dead_collector(case: Case) -> Script:
    """The job runs on, and Kubernetes sees nothing wrong."""
    (node,), run, lasts_s = case.group.nodes, start_training(case.group), case.group.minutes(20, 40)
    yield from case.wait(lasts_s)
    case.begin(run.workload, nodes=[node])
    node.up = False
    yield lasts_s
    node.up = True
    node.restart_collector()
    case.end()
    yield case.group.minutes(10, 30)
    run.end()


def _unadvertised(all_gpus: bool, case: Case) -> Script:
    group, kubernetes = case.group, case.world.kubernetes
    (node,), lasts_s = group.nodes, group.minutes(35, 50)
    run = start_training(group.part(group.slots[:2]))
    yield from case.wait(lasts_s)
    missing = len(node.slots) if all_gpus else case.rng.randint(1, 2)
    case.begin(None, missing, "GPUs not offered", nodes=[node])
    kubernetes.advertise(node, len(node.slots) - missing)
    yield lasts_s
    kubernetes.advertise(node, len(node.slots))
    case.end()
    run.end()


def reports(metric: str, kit: Kit) -> bool:
    return metric in kit.metrics


def variants() -> Iterator[Variant]:
    xid = partial(variant, "xid", suits=is_nvidias)
    yield xid("79, off the bus", partial(_lost_gpu, 79, "gpu_lost"), ("gpu_lost",), nodes=(1, 2, 4))
    yield xid("119, GSP timeout", partial(_lost_gpu, 119, "gpu_hung"), ("gpu_lost",), nodes=(1, 2))
    yield xid("95, uncontained", partial(_fatal_xid, (95, 154)), ("memory_errors",))
    yield xid("74, NVLink", partial(_fatal_xid, (74,)), ("link_errors",), suits=has_nvlink)
    yield xid("62, halted controller", partial(_fatal_xid, (62,)))
    yield xid("SXid 20034", _switch_error, ("link_errors",), suits=has_nvlink)
    yield xid("119, fleet-wide", _bad_driver, nodes=(5, 6))

    memory = partial(variant, "memory_errors")
    remaps = partial(reports, "remap_failed")
    yield memory("uncorrectable, Xid 48", partial(_fatal_xid, (48, 63)), ("xid",), suits=remaps)
    yield memory("failed remap, Xid 64", partial(_fatal_xid, (48, 64)), ("xid",), suits=remaps)
    for name, metric in (
        ("corrected storm", "ecc_corrected"),
        ("uncorrectable, no Xid", "ecc_uncorrected"),
        ("pending remap, no Xid", "remap_pending"),
        ("failed remap, no Xid", "remap_failed"),
    ):
        yield memory(name, partial(_quiet_memory_error, metric), suits=partial(reports, metric))

    lost = partial(variant, "gpu_lost")
    yield lost("gone with no Xid", partial(_lost_gpu, None, "gpu_lost"), nodes=(1, 2))
    yield lost("unreadable", partial(_lost_gpu, None, "gpu_unreadable"))
    yield lost("hung driver", partial(_lost_gpu, None, "driver_hung"), suits=lambda kit: kit.has_processes)

    silent = partial(variant, "node_silent")
    yield silent("dead node", partial(_dead_nodes, False))
    yield silent("dead node of a larger job", partial(_dead_nodes, False), nodes=(2, 3))
    yield silent("dead collector", _dead_collector)
    yield silent("dead rack, fleet-wide", partial(_dead_nodes, True), nodes=(5, 6))

    for name, all_gpus in (("all", True), ("some", False)):
        yield variant("gpus_unadvertised", name, partial(_unadvertised, all_gpus), needs=on_kubernetes)
