"""PCIe, NVLink and InfiniBand. A bad link slows every rank alike."""

from collections.abc import Iterator
from functools import partial

from warpvane.simulator.faults.case import Case, Variant, variant
from warpvane.simulator.faults.devices import reports
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.workloads.training import start_training

# The least and most errors a minute. DCGM allows 31 PCIe replays, and 6,000 NVLink CRC errors.
_RATES = {"pcie_replays": (60, 6000), "nvlink_crc_errors": (7000, 300_000)}


def _gpu_link(metric: str, case: Case) -> Script:
    group, gpus, run = case.group, case.gpus, start_training(case.group)
    lasts_s, gpu = group.minutes(25, 45), group.one_gpu()
    yield from case.wait(lasts_s, run)
    before = gpus[metric][gpu]
    if metric in _RATES:
        least, most = _RATES[metric]
        per_minute = least * (most / least) ** case.rng.random()
        case.begin(run.workload, per_minute, f"{metric} a minute", gpu)
        gpus.counts_per_s[metric][gpu] = per_minute / MINUTE_S
        if metric == "nvlink_crc_errors":
            gpus.counts_per_s["nvlink_replays"][gpu] = per_minute / MINUTE_S / 10
    else:
        case.begin(run.workload, gpus=gpu)
        gpus[metric][gpu] = case.rng.choice((8, 4, 1) if metric == "pcie_width" else before - (1, 2))
    gpus.duty[run.slots] = case.rng.uniform(0.85, 0.98)
    yield lasts_s
    run.end()
    for per_s in gpus.counts_per_s.values():
        per_s[gpu] = 0
    if metric not in _RATES:
        gpus[metric][gpu] = before
    case.end()


def _port(how: str, case: Case) -> Script:
    group, run, lasts_s = case.group, start_training(case.group), case.group.minutes(25, 45)
    yield from case.wait(lasts_s, run)
    node = case.rng.choice(group.nodes)
    port, until_s = case.rng.choice(node.ports), group.now_s + lasts_s
    case.begin(run.workload, nodes=[node])
    case.gpus.duty[run.slots] = case.rng.uniform(0.75, 0.95)
    errors_per_minute = round(10 ** case.rng.uniform(1.5, 3))
    while group.now_s < until_s:
        if how == "errors":
            port.counters["symbol_error"] += errors_per_minute
            port.counters["port_rcv_errors"] += errors_per_minute // 3
            yield MINUTE_S
            continue
        port.state = "down"
        port.counters["link_downed"] += 1
        yield lasts_s if how == "down" else case.rng.uniform(10, 40)
        port.state = "active"
        yield 0 if how == "down" else group.minutes(1, 4)
    run.end()
    case.end()


def variants() -> Iterator[Variant]:
    for name, metric in (
        ("PCIe replays", "pcie_replays"),
        ("narrowed PCIe link", "pcie_width"),
        ("NVLink CRC errors", "nvlink_crc_errors"),
        ("NVLink down", "nvlinks_up"),
    ):
        yield variant("link_errors", name, partial(_gpu_link, metric), suits=partial(reports, metric))
    for how in ("errors", "flaps", "down"):
        yield variant(
            "link_errors",
            f"InfiniBand {how}",
            partial(_port, how),
            nodes=(2,),
            suits=lambda kit: kit.has_agent and kit.model.nvlinks > 0,
        )
