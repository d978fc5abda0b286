"""A real Prometheus or VictoriaMetrics that scrapes made-up dcgm-exporter pages as they change."""

import json
import random
import shutil
import signal
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.support.exporter_series import Series, gpu_labels, pod_labels
from tests.support.requirements import missing
from tests.support.services import Server, free_ports, http_get, scratch_folder

XID = "DCGM_FI_DEV_XID_ERRORS"
TRAINING = {
    "DCGM_FI_DEV_GPU_UTIL": 99,
    "DCGM_FI_DEV_POWER_USAGE": 685,
    "DCGM_FI_DEV_SM_CLOCK": 1890,
    "DCGM_FI_DEV_GPU_TEMP": 58,
    "DCGM_FI_DEV_FB_USED": 46_000,
    "DCGM_FI_DEV_FB_TOTAL": 81_559,
    XID: 0,
}
_FLAGS = {
    "prometheus": ("--config.file=scrape.yml", "--storage.tsdb.path=data", "--web.listen-address={}"),
    "victoria-metrics": ("-promscrape.config=scrape.yml", "-storageDataPath=data", "-httpListenAddr={}"),
}
PROGRAMS = tuple(_FLAGS)


class _Pages(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        page = self.server.exporters.page(self.path[1:])
        self.send_response(200 if page else 503)
        self.send_header("content-length", len(page))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        """The scraper is killed with its connections open."""


class Exporters:
    """One job trains on each node. `changed` has other values by node and GPU, and `down` nodes fail."""

    def __init__(self, nodes, gpus, levels=TRAINING):
        self.nodes, self.changed, self.down = nodes, defaultdict(dict), set()
        self._gpus, self._levels = gpus, levels

    def page(self, node):
        if node in self.down:
            return b""
        lines = []
        for gpu in range(self._gpus):
            values = self._levels | self.changed.get((node, gpu), {})
            # A page that never changes is taken for frozen.
            values["DCGM_FI_DEV_POWER_USAGE"] *= random.uniform(0.99, 1.01)
            labels = Series("", gpu_labels(node, gpu) | pod_labels(f"train-{node}"), {}).title
            lines += [f"{name}{labels} {value}\n" for name, value in values.items()]
        return "".join(lines).encode()


@contextmanager
def scraping(program, exporters, every_s):
    """Gives the server, with its `url`."""
    if not shutil.which(program):
        missing(f"{program} (Debian: apt install {program})")
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def is_ready(_):
        with suppress(httpx.TransportError):
            return http_get(f"http://{address}/api/v1/query?query=up").is_success

    with scratch_folder() as folder, _Server(("127.0.0.1", 0), _Pages) as pages:
        pages.exporters = exporters
        threading.Thread(target=pages.serve_forever, args=(0.02,), daemon=True).start()
        targets = [
            {
                "targets": [f"127.0.0.1:{pages.server_port}"],
                "labels": {"__metrics_path__": f"/{node}", "instance": f"{node}:9400"},
            }
            for node in exporters.nodes
        ]
        job = {"job_name": "gpus", "scrape_interval": f"{every_s}s", "static_configs": targets}
        (folder / "scrape.yml").write_text(json.dumps({"scrape_configs": [job]}))
        command = [program, *(each.format(address) for each in _FLAGS[program])]
        try:
            server = Server(command, folder, is_ready, signal.SIGKILL)
            server.url = f"http://{address}"
            try:
                yield server
            finally:
                server.stop()
        finally:
            pages.shutdown()
