"""Answers /healthz, /readyz and /metrics from threads of its own, so that a stuck service can say so."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from schemas.errors import UserError
from warpvane.services.monitoring.probe import LoopCheck, Posts, Probe

_STILL_S = 120
MAX_BODY_MIB, MAX_POSTS = 16, 8
_TEXT, _METRICS = "text/plain; charset=utf-8", "text/plain; version=0.0.4; charset=utf-8"


class _Metrics(Collector):
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("warpvane_ready", "1 while /readyz is ok.", self._probe.unready() is None)
        for name, help, labels, values in self._probe.metrics():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"warpvane_{name}", help, labels=labels)
            for key, value in sorted(values.items()):
                family.add_metric(key, value)
            yield family


class _Server(ThreadingHTTPServer):
    def __init__(self, address: tuple[str, int], probe: Probe, loop_check: LoopCheck, posts: Posts) -> None:
        self.posts, self.post_slots = posts, threading.Semaphore(MAX_POSTS)
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self._probe, self._loop_check = probe, loop_check
        self._registry = CollectorRegistry()
        self._registry.register(_Metrics(probe))
        ProcessCollector(registry=self._registry)
        super().__init__(address, _Handler)

    def server_bind(self) -> None:
        # HTTPServer would look up the host's name, which can take as long as DNS likes.
        TCPServer.server_bind(self)

    def answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            return 200, _METRICS, generate_latest(self._registry)
        if path not in ("/healthz", "/readyz"):
            return 404, _TEXT, b"try /healthz, /readyz or /metrics\n"
        still = time.monotonic() - self._loop_check.at_s > _STILL_S
        problem = "the event loop stands still" if still else self._probe.stuck()
        if path == "/readyz":
            problem = problem or self._probe.unready()
        return 503 if problem else 200, _TEXT, f"{problem or 'ok'}\n".encode()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        self._reply(*self.server.answer(self.path.partition("?")[0]))

    do_HEAD = do_GET

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        if (route := self.server.posts.get(self.path.partition("?")[0])) is None:
            self._reply(404, _TEXT, b"nothing takes a POST at this path\n")
        elif not (length.isascii() and length.isdigit()):
            self._reply(411, _TEXT, b"a POST needs a content-length\n")
        elif len(length) > 12 or int(length) > MAX_BODY_MIB << 20:
            self._reply(413, _TEXT, f"the limit for a body is {MAX_BODY_MIB} MiB\n".encode())
        elif not self.server.post_slots.acquire(blocking=False):
            self._reply(503, _TEXT, f"the limit is {MAX_POSTS} calls at once\n".encode())
        else:
            try:
                with contextlib.suppress(ConnectionError):
                    status, body = route(self.rfile.read(int(length)))
                    self._reply(status, "application/json", body)
            finally:
                self.server.post_slots.release()

    def _reply(self, status: int, kind: str, body: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, since a probe comes every few seconds."""


@contextlib.contextmanager
def serving(address: tuple[str, int], probe: Probe, loop_check: LoopCheck, posts: Posts) -> Iterator[None]:
    try:
        server = _Server(address, probe, loop_check, posts)
    except OSError as error:
        raise UserError(f"can't listen on {address[0]}:{address[1]}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
