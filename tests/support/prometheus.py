"""A real Prometheus with a made-up past, and a stand-in for a proxy that adds TLS and bearer tokens."""

import json
import signal
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx
import trustme

from tests.support.exporter_series import stamped_lines
from tests.support.promql import promtool
from tests.support.services import Server, free_ports, scratch_folder

USER, PASSWORD, TOKEN = "reader", "s3cr:t pass", "s3cr3t-t0ken"
_PASSWORD_BCRYPT = "$2b$04$3X.Hfqh.n0VV2des6sq.IuiAL7PFbiexzj96JFRxLOBkyhgJ97fsq"


def load_history(folder, lines):
    """`lines` are OpenMetrics with times in seconds. Each call must be for another period."""
    with (folder / "past.txt").open("w") as file:
        file.writelines(lines)
        file.write("# EOF\n")
    backfill = ["tsdb", "create-blocks-from", "--max-block-duration=500h", "openmetrics"]
    promtool(*backfill, folder / "past.txt", folder / "data")
    (folder / "past.txt").unlink()


@contextmanager
def prometheus_on(folder, *flags):
    """Serves what was loaded into the folder. It asks for USER and PASSWORD."""
    (folder / "prometheus.yml").write_text("{}")
    (folder / "web.yml").write_text(json.dumps({"basic_auth_users": {USER: _PASSWORD_BCRYPT}}))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--web.config.file=web.yml",
        "--storage.tsdb.path=data",
        "--storage.tsdb.retention.time=100y",
        f"--web.listen-address={address}",
        *flags,
    ]
    server = Server(command, folder, lambda own: "Server is ready" in own.log(), signal.SIGKILL)
    try:
        yield f"http://{address}"
    finally:
        server.stop()


@contextmanager
def prometheus_with(series):
    with scratch_folder() as folder:
        load_history(folder, [stamped_lines(series, per_ms=1000)])
        with prometheus_on(folder) as url:
            yield url


class _Gate(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        gate, url = self.server, urlsplit(self.path)
        gate.asked.append(dict(parse_qsl(url.query)) | {"tenant": self.headers.get("x-scope-orgid")})
        if self.headers.get("authorization") != f"Bearer {TOKEN}":
            status, body = 401, b"Unauthorized"
        elif scripted := gate.script.get(len(gate.asked), gate.outage):
            status, body = scripted
        else:
            answer = gate.upstream.get(self.path.removeprefix("/behind"))
            status, body = answer.status_code, answer.content
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def gate_before(url, ca_file):
    """`asked` has each request's parameters. `script` answers some by number, `outage` the rest."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Gate) as gate,
        httpx.Client(base_url=url, auth=(USER, PASSWORD), verify=context) as upstream,
    ):
        gate.socket = context.wrap_socket(gate.socket, server_side=True)
        gate.upstream, gate.asked, gate.script, gate.outage = upstream, [], {}, None
        gate.url = f"https://127.0.0.1:{gate.server_port}/behind"
        threading.Thread(target=gate.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield gate
        finally:
            gate.shutdown()
