"""HTTP servers on loopback that stand in for a webhook's owner and for Slack."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T000/B000/s3cr3tT0ken"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server = self.server
        status, headers, text = server.script.pop(0) if server.script else server.judge(body)
        server.attempts.append(body)
        if status == 200:
            server.received.append(body)
            server.headers.append(self.headers)
        self.send_response(status)
        for name, value in {"content-length": len(text), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _accept(body):
    return 200, {}, "ok"


def like_slack(body):
    """Slack's published limits for an incoming webhook, and its answers."""
    if not body.get("text"):
        return 400, {}, "no_text"
    sizes = [(len(body["blocks"]), 50)]
    for block in body["blocks"]:
        if "text" in block:
            sizes.append((len(block["text"]["text"]), 150 if block["type"] == "header" else 3000))
        if "fields" in block:
            sizes += [(len(block["fields"]), 10), *((len(field["text"]), 2000) for field in block["fields"])]
    return _accept(body) if all(0 < size <= limit for size, limit in sizes) else (400, {}, "invalid_blocks")


@contextmanager
def receiver(judge=_accept):
    """Answers from its `script` of (status, headers, text) while that lasts, and then as `judge` says."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.judge, server.script = judge, []
        server.attempts, server.received, server.headers = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/services/{SECRET}"
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
