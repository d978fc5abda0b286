"""A made-up GPU node in a folder: its driver, /proc, /sys, kernel log, kubelet and exporter."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc

from tests.support.commands import service
from tests.support.requirements import missing
from tests.support.services import wait_for

NAN = float("nan")
BUSY_H100 = {
    "utilization": 98, "used_mib": 46_000, "total_mib": 81_559, "temperature": 61, "margin": 26,
    "power_mw": 682_500, "limit_mw": 700_000, "energy_mj": 5_000_000_000_000, "sm_mhz": 1890,
    "max_sm_mhz": 1980, "memory_mhz": 2619, "reasons": 4, "width": 16, "max_width": 16, "generation": 5,
    "replays": 0, "ecc_single": 3, "ecc_double": 0, "remap_pending": 0, "tx_kib_s": 2048, "rx_kib_s": 1024,
    "gpm": 1, "gpm1": 97, "gpm2": 88.5, "gpm5": 60, "gpm10": 41, "gpm20": 310, "gpm21": 220, "field82": 66,
    "field91": 18, "field138": 1024 * 5000, "field139": 1024 * 4000, "field161": 1, "field162": 0,
    "field163": 2, "field230": 0,
}  # fmt: skip


def gpu_uuid(index):
    return f"GPU-00000000-0000-0000-0000-{index:012}"


def mig_uuid(index, slot):
    return f"MIG-00000000-0000-0000-{slot + 1:04}-{index:012}"


def build_driver(folder, *flags):
    if not (compiler := shutil.which("cc")):
        missing("a C compiler, for the stand-in GPU driver (Debian: apt install gcc libc6-dev)")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        [compiler, "-O2", "-shared", "-fPIC", *flags, "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return folder


class FakeNode:
    def __init__(self, folder, driver, gpus=2):
        self.folder, self.driver = folder, driver
        self.kernel_log, self.socket, self.output = (
            folder / "kern.log",
            folder / "kubelet.sock",
            folder / "out.jsonl",
        )
        self._state = {}
        self.set(count=gpus, **BUSY_H100)
        self.write("proc/sys/kernel/random/boot_id", "boot-1\n")
        self.log("Linux version 6.8.0")

    def environment(self, interval_s=0.2, watchdog_s=3):
        return {
            "LD_LIBRARY_PATH": str(self.driver),
            "FAKE_NVML": str(self.folder / "nvml.state"),
            "WARPVANE_COLLECT_NODE": "gpu-1",
            "WARPVANE_COLLECT_INTERVAL_S": str(interval_s),
            "WARPVANE_COLLECT_WATCHDOG_S": str(watchdog_s),
            "WARPVANE_COLLECT_PROC_DIR": str(self.folder / "proc"),
            "WARPVANE_COLLECT_SYS_DIR": str(self.folder / "sys"),
            "WARPVANE_COLLECT_STATE_DIR": str(self.folder / "state"),
            "WARPVANE_COLLECT_KERNEL_LOG": str(self.kernel_log),
            "WARPVANE_COLLECT_KUBELET_SOCKET": str(self.socket),
        }

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def set(self, gpu=-1, **values):
        for key, value in values.items():
            self._state.pop((gpu, key), None)
            self._state[gpu, key] = value
        self.write(
            "nvml.next", "".join(f"{gpu} {key} {value}\n" for (gpu, key), value in self._state.items())
        )
        (self.folder / "nvml.next").replace(self.folder / "nvml.state")

    def process(self, pid, name, parent=1, cgroup="0::/user.slice", uid=0, started_s=500):
        self.write(f"proc/{pid}/stat", f"{pid} ({name}) S {parent} {'0 ' * 17}{started_s * 100} 0 0\n")
        self.write(f"proc/{pid}/status", f"Name:\t{name}\nUid:\t{uid}\t{uid}\n")
        self.write(f"proc/{pid}/cgroup", f"{cgroup}\n")
        self.write(f"proc/{pid}/cmdline", "python\0--token=hunter2\0")

    def log(self, *lines):
        with self.kernel_log.open("a") as file:
            file.writelines(f"{line}\n" for line in lines)

    def events(self, kind):
        """Of that kind, among the whole lines that the collector has written so far."""
        lines = self.output.read_text().split("\n")[:-1] if self.output.exists() else []
        return [event for line in lines if (event := json.loads(line)["message"]["event"])["type"] == kind]

    def problems(self):
        statuses = self.events("status")
        return (
            {(each["kind"], each.get("gpu", "")) for each in statuses[-1]["problems"]} if statuses else None
        )


@contextmanager
def collecting(node, *flags):
    """`collect` on that node, which ends with kill -9."""
    with service(node.folder / "collect.log", "collect", "--output", node.output, *flags) as process:
        wait_for(lambda: node.problems() is not None, (node.folder / "collect.log").read_text)
        yield process
    assert "Traceback" not in (node.folder / "collect.log").read_text()


class _ExporterHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.page.encode()
        self.send_response(self.server.status if self.path == "/metrics" else 404)
        self.send_header("content-length", len(page))
        self.end_headers()
        self.server.answering.wait(60)
        with suppress(ConnectionError):
            self.wfile.write(page)

    def log_message(self, *_):
        pass


@contextmanager
def exporter(page):
    """Serves its `page` with its `status`, and stalls after the headers while `answering` is clear."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _ExporterHandler) as server:
        server.page, server.status, server.answering = page, 200, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/metrics"
        server.answering.set()
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
            thread.join()


def dcgm_row(name, value, gpu=0, **labels):
    """A line of an exporter's page. `name` is what follows DCGM_FI_DEV_, unless it is whole."""
    identity = {"gpu": gpu, "UUID": gpu_uuid(gpu), "pci_bus_id": f"00000000:{0x1A + gpu:02X}:00.0"}
    text = ",".join(f'{key}="{each}"' for key, each in (identity | labels).items())
    return f"{name if name.startswith('DCGM_') else f'DCGM_FI_DEV_{name}'}{{{text}}} {value}\n"


def _field(number, content):
    """A length-delimited protobuf field, written out so that it checks the collector's own definitions."""
    content = content.encode() if isinstance(content, str) else content
    size, length = len(content), bytearray()
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def _devices(resource, ids):
    return _field(1, resource) + b"".join(_field(2, id) for id in ids)


class FakeKubelet:
    """`pods` maps (namespace, name) to a resource and its device ids; `dra` stands for a claim."""

    def __init__(self):
        self.pods, self.allocatable, self.refusing = {}, [], False
        self.listings = 0

    def list(self, request, context):
        self.listings += 1
        if self.refusing:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rate limited")
        reply = b""
        for (namespace, name), (resource, ids) in self.pods.copy().items():
            if resource == "dra":
                devices = b"".join(_field(4, _field(2, "gpu.nvidia.com") + _field(4, id)) for id in ids)
                held = _field(
                    5,
                    _field(2, "claim") + devices + _field(4, _field(2, "other.example") + _field(4, "gpu-1")),
                )
            else:
                held = b"".join(_field(2, _devices(resource, [id])) for id in ids)
            held += _field(2, _devices("rdma/hca", ["mlx5_0"]))
            reply += _field(1, _field(1, name) + _field(2, namespace) + _field(3, _field(1, "main") + held))
        return reply

    def list_allocatable(self, request, context):
        return _field(1, _devices("nvidia.com/gpu", self.allocatable))

    @contextmanager
    def serving(self, socket):
        methods = {"List": self.list, "GetAllocatableResources": self.list_allocatable}
        handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
        server = grpc.server(
            ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("v1.PodResourcesLister", handlers)]
        )
        server.add_insecure_port(f"unix://{socket}")
        server.start()
        try:
            yield self
        finally:
            server.stop(0).wait()
