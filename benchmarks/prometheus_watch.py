"""Measures `watch --prometheus` beside a real server that scrapes a made-up fleet, and times its alerts."""

import argparse
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen

from benchmarks.speed.loopback import serve
from benchmarks.speed.meters import cpu_s, memory_mib, show
from detectors.hardware.node_silent import NodeSilentSettings
from detectors.hardware.throttling import ThrottlingSettings
from tests.support.commands import service
from tests.support.scraping import PROGRAMS, TRAINING, XID, Exporters, scraping
from tests.support.services import scratch_folder, wait_for

_GPUS_A_NODE, _SCRAPE_S = 8, 30
# With these, a page has 20 fields for each GPU, about as many as the exporter's default list.
_LEVELS = TRAINING | {
    "DCGM_FI_PROF_SM_ACTIVE": 0.9,
    "DCGM_FI_DEV_MEM_COPY_UTIL": 40,
    "DCGM_FI_DEV_MEMORY_TEMP": 62,
    "DCGM_FI_DEV_ENFORCED_POWER_LIMIT": 700,
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": 0,
    "DCGM_FI_PROF_PCIE_TX_BYTES": 2e8,
    "DCGM_FI_PROF_PCIE_RX_BYTES": 9e8,
    "DCGM_FI_DEV_PCIE_LINK_WIDTH": 16,
    "DCGM_FI_DEV_PCIE_LINK_GEN": 5,
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": 0,
    "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL": 0,
    "DCGM_FI_DEV_ROW_REMAP_PENDING": 0,
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": 0,
}
_OVERHEATED = {
    "DCGM_FI_DEV_SM_CLOCK": 1200,
    "DCGM_FI_DEV_POWER_USAGE": 480,
    "DCGM_FI_DEV_GPU_TEMP": 88,
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": 0x20,
}
_PENDING_S = {
    "xid": 0,
    "node_silent": NodeSilentSettings().hold_s,
    "throttling": ThrottlingSettings().hold_s,
}


@contextmanager
def watching(url: str, folder: Path, webhook: str) -> Iterator[Popen[bytes]]:
    """Gives the process once it has reached the present."""
    flags = "--prometheus", url, "--webhook", f"http://{webhook}", "--port", 0
    log = folder / f"{time.time_ns()}.log"
    with service(log, "watch", *flags, "--database", f"sqlite:///{folder}/warpvane.db") as process:
        wait_for(lambda: ": following" in log.read_text(), log.read_text, 900)
        yield process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=5000)
    parser.add_argument("--minutes", type=float, default=10, help="For how long to measure.")
    parser.add_argument("--server", choices=PROGRAMS, default=PROGRAMS[0])
    options = parser.parse_args()
    os.environ["WARPVANE_PROMETHEUS_HISTORY_DAYS"] = "0"
    nodes = [f"n{n}" for n in range(options.gpus // _GPUS_A_NODE)]
    exporters, arrived_s = Exporters(nodes, _GPUS_A_NODE, _LEVELS), dict[str, float]()

    def receive(_: str, body: bytes) -> str:
        arrived_s.setdefault(json.loads(body)["data"]["kind"], time.monotonic())
        return ""

    with (
        scraping(options.server, exporters, _SCRAPE_S) as server,
        serve(receive) as webhook,
        scratch_folder() as folder,
    ):
        with watching(server.url, folder, webhook) as process:
            time.sleep(3 * _SCRAPE_S)
            began_s, before_s = time.monotonic(), cpu_s(process.pid)
            exporters.changed[nodes[0], 1] = {XID: 48}
            exporters.changed[nodes[1], 2] = _OVERHEATED
            exporters.down.add(nodes[2])
            time.sleep(options.minutes * 60)
            cores = (cpu_s(process.pid) - before_s) / (time.monotonic() - began_s)
            peak_mib = memory_mib(process.pid)
        killed_s = time.monotonic()
        with watching(server.url, folder, webhook) as process:
            restart = (
                f"{time.monotonic() - killed_s:.0f} s, {cpu_s(process.pid):.0f} CPU-s, "
                f"{memory_mib(process.pid):.0f} MiB"
            )
    took_s = {kind: arrived_s.get(kind, float("inf")) - began_s for kind in _PENDING_S | arrived_s}
    show(
        f"{options.gpus:,} GPUs in {options.server}",
        ("Alert", "Pending period", "From the fault to the webhook"),
        ((kind, f"{_PENDING_S.get(kind, '?')} s", f"{each_s:.0f} s") for kind, each_s in took_s.items()),
    )
    print(f"\nBack at the present after a kill: {restart}")
    print(f"While following: {cores:.3f} cores, and at most {peak_mib:.0f} MiB")


if __name__ == "__main__":
    main()
