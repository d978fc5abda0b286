"""HTTP servers on loopback that stand in for a webhook's owner, Slack and PagerDuty."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

SECRET = "T000/B000/s3cr3tT0ken"
BOT_TOKEN = "xoxb-1111-s3cr3tT0ken"
ROUTING_KEY = "s3cr3tT0ken" + "0" * 21
# In a script: take the request, and never answer.
HANG = (0, {}, "")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, self.raw = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        kind = self.headers.get("content-type", "")
        body = (
            json.loads(self.raw)
            if "json" in kind
            else dict(parse_qsl(self.raw.decode()))
            if kind
            else self.raw
        )
        scripted = server.script.pop(0) if server.script else server.outage
        status, headers, text = scripted or server.judge(body, self)
        server.attempts.append(body)
        if not status:
            server.closing.wait(60)
            return
        if status < 300 and not scripted:
            server.requests.append(self)
            server.received.append(body)
        self.send_response(status)
        for name, value in {"content-length": len(text), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


def _accept(body, request):
    return 200, {}, "ok"


def _breaks_slacks_limits(body):
    sizes = [(len(body["blocks"]), 50), (len(body["text"]), 4000), (len(json.dumps(body["blocks"])), 13_000)]
    for block in body["blocks"]:
        if "text" in block:
            sizes.append((len(block["text"]["text"]), 150 if block["type"] == "header" else 3000))
        for part in block.get("fields"), block.get("elements"):
            if part is not None:
                sizes += [(len(part), 10), *((len(each["text"]), 2000) for each in part)]
    return not all(0 < size <= limit for size, limit in sizes)


def like_slack(body, request):
    """Slack's published limits for an incoming webhook, and its answers."""
    if not body.get("text"):
        return 400, {}, "no_text"
    return (400, {}, "invalid_blocks") if _breaks_slacks_limits(body) else _accept(body, request)


class SlackApi:
    """The Web API's methods that a bot uses. `messages` has the channel's, by `ts`, and `direct` members'.

    `members` has each account by its e-mail address. `errors` has the answer of each method that fails,
    and under `direct` that of a post to a member.
    """

    CHANNEL_ID = "C0123456789"

    def __init__(self):
        self.messages, self.replies, self.files, self.scopes = {}, [], [], {"chat", "files"}
        self.scopes |= {"users", "conversations"}
        self.members, self.direct, self.errors, self._uploads = {}, {}, {}, {}

    def add_member(self, email, **flags):
        self.members[email] = {"id": f"U{len(self.members):08}", "deleted": False, "is_bot": False, **flags}
        return self.members[email]["id"]

    def _member(self, id):
        return next((each for each in self.members.values() if each["id"] == id), None)

    def _lookupByEmail(self, body, request):
        found = self.members.get(body.get("email", "").lower())
        return {"user": found} if found else "users_not_found"

    def _open(self, body, request):
        if not (member := self._member(body["users"])):
            return "user_not_found"
        return "user_disabled" if member["deleted"] else {"channel": {"id": "D" + member["id"][1:]}}

    def __call__(self, body, request):
        method = request.path.rpartition("/")[2]
        if method in self._uploads:
            self._uploads[method] = body
            return 200, {}, f"OK - {len(body)}"
        if request.headers["authorization"] != f"Bearer {BOT_TOKEN}":
            answer = "invalid_auth"
        elif method.partition(".")[0] not in self.scopes:
            answer = "missing_scope"
        elif method in self.errors:
            answer = self.errors[method]
        elif "blocks" in body and _breaks_slacks_limits(body):
            answer = "invalid_blocks"
        else:
            answer = getattr(self, "_" + method.partition(".")[2])(body, request)
        return (
            200,
            {},
            json.dumps({"ok": False, "error": answer} if isinstance(answer, str) else {"ok": True, **answer}),
        )

    def _postMessage(self, body, request):
        ts = f"1700000000.{len(request.server.attempts):06}"
        is_direct = body["channel"].startswith("D")
        if is_direct and "direct" in self.errors:
            return self.errors["direct"]
        if "thread_ts" in body:
            self.replies.append(body)
        else:
            (self.direct if is_direct else self.messages)[ts] = body
        return {"channel": body["channel"] if is_direct else self.CHANNEL_ID, "ts": ts}

    def _update(self, body, request):
        is_direct = body["channel"].startswith("D")
        if not is_direct and body["channel"] != self.CHANNEL_ID:
            return "channel_not_found"
        if body["ts"] not in (messages := self.direct if is_direct else self.messages):
            return "message_not_found"
        messages[body["ts"]] = body
        return {}

    def _getUploadURLExternal(self, body, request):
        if "json" in request.headers["content-type"] or not {"filename", "length"} <= body.keys():
            return "invalid_arguments"
        self._uploads[id := f"F{len(self._uploads)}"] = None
        return {"file_id": id, "upload_url": f"http://127.0.0.1:{request.server.server_port}/upload/{id}"}

    def _completeUploadExternal(self, body, request):
        if body["channel_id"] != self.CHANNEL_ID and not body["channel_id"].startswith("D"):
            return "channel_not_found"
        self.files += [(body["thread_ts"], self._uploads[each["id"]]) for each in json.loads(body["files"])]
        return {}


class PagerDuty:
    """Events API v2. `alerts` has the state of each `dedup_key`, and `pages` each trigger that opened one."""

    def __init__(self):
        self.alerts, self.pages = {}, []

    def acknowledge(self, key):
        """As a person does in PagerDuty's own app."""
        self.alerts[key] = "acknowledged"

    def __call__(self, body, request):
        payload, key, action = body.get("payload", {}), body["dedup_key"], body["event_action"]
        whole = (
            0 < len(payload.get("summary", "")) <= 1024
            and payload.get("source")
            and payload.get("severity") in ("critical", "error", "warning", "info")
        )
        valid = (
            re.fullmatch(r"\w{32}", body["routing_key"]) and len(key) <= 255 and len(request.raw) <= 512_000
        )
        if not valid or (action == "trigger" and not whole):
            return 400, {}, '{"status": "invalid event"}'
        is_open = self.alerts.get(key, "resolved") != "resolved"
        if action == "trigger" and not is_open:
            self.alerts[key] = "triggered"
            self.pages.append(body)
        elif action != "trigger" and is_open:
            self.alerts[key] = {"acknowledge": "acknowledged", "resolve": "resolved"}[action]
        return 202, {}, json.dumps({"status": "success", "dedup_key": key})


@contextmanager
def receiver(judge=_accept):
    """Answers from its `script` of (status, headers, text), then with its `outage`, or as `judge` says."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.judge, server.script, server.outage, server.closing = judge, [], None, threading.Event()
        server.attempts, server.received, server.requests = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/services/{SECRET}"
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
