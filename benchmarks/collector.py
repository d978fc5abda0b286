"""The node collector's memory and CPU for 8 simulated GPUs, publishing to a real Kafka broker.

Run it with `make bench-collector`. It needs Linux, and what the tests need for Kafka and Kubernetes.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

from confluent_kafka import Consumer, TopicPartition

from tests.support.commands import COMMAND
from tests.support.kubernetes import kubernetes_cluster
from tests.support.node import FakeKubelet, FakeNode, build_driver, dcgm_row, exporter, gpu_uuid
from tests.support.services import kafka_broker, scratch_folder, wait_for

GPUS, INTERVAL_S, WINDOW_S = 8, 10, 30
TARGET_MIB, TARGET_CPU_PCT = 80, 1
TARGET_GROWTH_MIB = 0.5
FLOOR = f"""
import time, pynvml
from collectors.gpus.nvml_device import NvmlGpu
pynvml.nvmlInit()
gpus = [NvmlGpu(index, "") for index in range({GPUS})]
while [gpu.read() for gpu in gpus]:
    time.sleep({INTERVAL_S})
"""
# The exporter's default counters.
EXPORTED = """SM_CLOCK MEM_CLOCK MEMORY_TEMP GPU_TEMP POWER_USAGE PCIE_REPLAY_COUNTER GPU_UTIL MEM_COPY_UTIL
ENC_UTIL DEC_UTIL FB_FREE FB_USED FB_RESERVED UNCORRECTABLE_REMAPPED_ROWS CORRECTABLE_REMAPPED_ROWS
ROW_REMAP_FAILURE NVLINK_BANDWIDTH_TOTAL VGPU_LICENSE_STATUS DCGM_FI_PROF_GR_ENGINE_ACTIVE
DCGM_FI_PROF_PIPE_TENSOR_ACTIVE DCGM_FI_PROF_DRAM_ACTIVE DCGM_FI_PROF_PCIE_TX_BYTES
DCGM_FI_PROF_PCIE_RX_BYTES"""


def process_tree(pid):
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *map(int, children.split())]


def cpu_s(pid):
    """User and system time, from each process's own CPU clock, as clock_getcpuclockid names it."""
    return sum(time.clock_gettime(~member << 3 | 2) for member in process_tree(pid))


def memory_mib(pid):
    """PSS as it would be with nothing else on the node.

    The kernel's own figure splits a library's pages with every process that maps it, this one included.
    """
    private_kib, shared_kib = 0, Counter()
    for member in process_tree(pid):
        own = Counter()
        for mapping in re.split(r"(?m)^(?=[0-9a-f]+-)", Path(f"/proc/{member}/smaps").read_text())[1:]:
            sizes = {name: int(kib) for name, kib in re.findall(r"(?m)^(Rss|Anonymous): +(\d+)", mapping)}
            private_kib += sizes["Anonymous"]
            own[tuple(mapping.split()[2:5])] += sizes["Rss"] - sizes["Anonymous"]
        shared_kib |= own
    return (private_kib + shared_kib.total()) / 1024


def kernel_pss_mib(pid):
    rollups = (Path(f"/proc/{member}/smaps_rollup").read_text() for member in process_tree(pid))
    return sum(int(re.search(r"Pss: +(\d+)", rollup)[1]) for rollup in rollups) / 1024


def busy_node(stack, driver):
    node = FakeNode(stack.enter_context(scratch_folder()), driver, GPUS)
    node.kernel_log.unlink()
    os.mkfifo(node.kernel_log)
    node.process(100, "torchrun")
    for gpu in range(GPUS):
        node.process(200 + gpu, "python", parent=100)
        node.set(gpu, pid0=200 + gpu)
        for name in (
            "state",
            "rate",
            "counters/link_downed",
            "counters/symbol_error",
            "counters/port_xmit_data",
        ):
            node.write(f"sys/class/infiniband/mlx5_{gpu}/ports/1/{name}", "1\n")
    for name in ("stat", "meminfo", "pressure"):
        (node.folder / "proc" / name).symlink_to(f"/proc/{name}")
    return node


def join_kubernetes(stack, node, cluster):
    """Returns its kubelet, and the variables that a DaemonSet's pod would have."""
    kubelet = stack.enter_context(FakeKubelet().serving(node.socket))
    kubelet.allocatable = [gpu_uuid(gpu) for gpu in range(GPUS)]
    kubelet.pods = {("ml", f"rank-{id[-1]}"): ("nvidia.com/gpu", [id]) for id in kubelet.allocatable}
    node.write("account/token", "admin-token")
    node.write("account/ca.crt", (cluster.folder / "ca.crt").read_text())
    return kubelet, {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(cluster.port),
        "WARPVANE_COLLECT_SERVICE_ACCOUNT_DIR": str(node.folder / "account"),
    }


@contextmanager
def running(command, node, interval_s=INTERVAL_S, **variables):
    environment = os.environ | node.environment(interval_s, watchdog_s=30) | variables
    with (node.folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        yield process.pid
        # A collector that is blind or can't send would be cheap for the wrong reason.
        log = (node.folder / "log").read_text()
        assert process.poll() is None, log
        assert "WARNING" not in log, log
    finally:
        process.terminate()
        process.wait()


def collect(kafka, cluster_name, *flags):
    return [*COMMAND, "collect", "--kafka", kafka.address, "--cluster", cluster_name, *flags]


def published(kafka, cluster_name):
    consumer = Consumer({"bootstrap.servers": kafka.address, "group.id": "benchmark"})
    try:
        return consumer.get_watermark_offsets(TopicPartition(f"warpvane.telemetry.{cluster_name}", 0), 30)[1]
    finally:
        consumer.close()


def footprint(kafka, cluster, driver, seconds):
    """All at once, so that each meets the same machine."""
    page = "".join(
        dcgm_row(name, 1, gpu, modelName="NVIDIA H100 80GB HBM3", namespace="ml", pod=f"rank-{gpu}")
        for name in EXPORTED.split()
        for gpu in range(GPUS)
    )
    with ExitStack() as stack:
        nodes = [busy_node(stack, driver) for _ in range(4)]
        _, variables = join_kubernetes(stack, nodes[2], cluster)
        url = stack.enter_context(exporter(page)).url
        setups = {
            "Floor: the NVML calls alone": running([sys.executable, "-c", FLOOR], nodes[0]),
            "NVML, plain server": running(collect(kafka, "plain"), nodes[1]),
            "NVML, Kubernetes": running(collect(kafka, "kubernetes"), nodes[2], **variables),
            "dcgm-exporter": running(collect(kafka, "exporter", "--dcgm-url", url), nodes[3]),
        }
        pids = {name: stack.enter_context(setup) for name, setup in setups.items()}
        time.sleep(3 * INTERVAL_S)
        started_s, before = time.monotonic(), {name: cpu_s(pid) for name, pid in pids.items()}
        time.sleep(seconds)
        elapsed_s = time.monotonic() - started_s
        cpus = {name: 100 * (cpu_s(pid) - before[name]) / elapsed_s for name, pid in pids.items()}
        rows = {name: (memory_mib(pid), kernel_pss_mib(pid), cpus[name]) for name, pid in pids.items()}
        for name in ("plain", "kubernetes", "exporter"):
            assert published(kafka, name) >= seconds // WINDOW_S, f"{name} didn't publish"
    floor_mib, _, floor_pct = next(iter(rows.values()))
    print(f"{'':28}{'PSS alone':>12}{'x floor':>9}{'PSS here':>12}{'CPU':>9}{'x floor':>9}")
    for name, (mib, here_mib, pct) in rows.items():
        memory = f"{mib:8.1f} MiB{mib / floor_mib:9.1f}{here_mib:8.1f} MiB"
        print(f"{name:28}{memory}{pct:8.2f}%{pct / floor_pct:9.1f}")
    return all(mib < TARGET_MIB and pct < TARGET_CPU_PCT for mib, _, pct in rows.values())


def growth(kafka, cluster, driver, ticks):
    """As fast as it goes, with a new pod, process and Xid every hundred ticks."""
    with ExitStack() as stack:
        node = busy_node(stack, driver)
        kubelet, variables = join_kubernetes(stack, node, cluster)
        # At this speed a batch would hold thousands of ticks, and its buffers would hide a leak.
        variables["WARPVANE_COLLECT_BATCH_S"] = "0"
        kmsg = stack.enter_context(node.kernel_log.open("r+b", buffering=0))
        pid = stack.enter_context(running(collect(kafka, "growth"), node, 0.01, **variables))
        warm_up, sizes_mib = 1000, {}
        for tick in range(0, warm_up + ticks + 1, 100):
            wait_for(lambda tick=tick: kubelet.listings >= tick, (node.folder / "log").read_text)
            sizes_mib[tick - warm_up] = memory_mib(pid)
            kubelet.pods = dict([(("ml", f"job-{tick}"), kubelet.pods.popitem()[1]), *kubelet.pods.items()])
            node.process(1000 + tick, "python")
            node.set(0, pid0=1000 + tick)
            kmsg.write(f"4,{tick // 100},0,-;NVRM: Xid (PCI:0000:1a:00): 31, pid={1000 + tick}\n".encode())
        # Samples go a window at a time, and each Xid at once.
        assert published(kafka, "growth") >= ticks // 100
    shown = ", ".join(f"{sizes_mib[ticks * quarter // 400 * 100]:.1f}" for quarter in range(5))
    leak_mib = steady_growth([mib for tick, mib in sizes_mib.items() if tick >= 0])
    print(f"\nPSS alone over {ticks:,} ticks, by quarter: {shown} MiB. Steady growth: {leak_mib:+.2f} MiB")
    return leak_mib < TARGET_GROWTH_MIB and max(sizes_mib.values()) < TARGET_MIB


def steady_growth(sizes_mib):
    """Buffers come and go, and a table that is built anew moves memory once. Only a leak goes on."""
    length = max(len(sizes_mib) // 10, 1)
    floors = [
        min(sizes_mib[first : first + length]) for first in range(0, len(sizes_mib) - length + 1, length)
    ]
    changes = [later - earlier for earlier, later in pairwise(floors)] or [0]
    return median(changes) * len(changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120, help="how long CPU time is measured")
    parser.add_argument("--ticks", type=int, default=10_000, help="how long growth is watched")
    options = parser.parse_args()
    with scratch_folder() as folder, kafka_broker() as kafka, kubernetes_cluster() as cluster:
        cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu-1"}})
        driver = build_driver(folder)
        met = [
            footprint(kafka, cluster, driver, options.seconds),
            growth(kafka, cluster, driver, options.ticks),
        ]
    print(f"Under {TARGET_MIB} MiB and {TARGET_CPU_PCT}% of a core: {met[0]}. No growth: {met[1]}.")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
