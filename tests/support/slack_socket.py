"""Stands in for Slack's Socket Mode, beside the Web API, with real WebSockets on loopback."""

import asyncio
import itertools
import json
import threading
import time
from contextlib import contextmanager
from uuid import uuid4

from aiohttp import web

from tests.support import receivers

APP_TOKEN = "xapp-1-A111-s3cr3tT0ken"
_WAIT_S = 30


def until(condition):
    deadline = time.monotonic() + _WAIT_S
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


def buttons(message):
    return [each["text"]["text"] for block in _actions(message) for each in block["elements"]]


def _actions(message):
    return [block for block in message["blocks"] if block["type"] == "actions"]


class SlackApp(receivers.SlackApi):
    """`sockets` are the open connections, and `told` has what only one person was shown."""

    def __init__(self, loop):
        super().__init__()
        self.sockets, self.confirmed, self.told, self.connections = [], [], [], 0
        self.refuses_handshakes = 0
        self._loop, self._tickets, self._turn = loop, set(), itertools.count()

    def __call__(self, body, request):
        if not request.path.endswith("/apps.connections.open"):
            return super().__call__(body, request)
        if (token := request.headers["authorization"].removeprefix("Bearer ")) != APP_TOKEN:
            error = "not_allowed_token_type" if token == receivers.BOT_TOKEN else "invalid_auth"
            return 200, {}, json.dumps({"ok": False, "error": error})
        self._tickets.add(ticket := f"s3cr3t-{uuid4()}")
        url = f"ws://127.0.0.1:{self.port}/link/?ticket={ticket}&app_id=A111"
        return 200, {}, json.dumps({"ok": True, "url": url})

    def _postEphemeral(self, body, request):
        self.told.append(body)
        return {"message_ts": "1700000000.000001"}

    async def link(self, request):
        # A ticket is good for one connection.
        is_fresh = (ticket := request.query["ticket"]) in self._tickets
        self._tickets.discard(ticket)
        if self.refuses_handshakes or not is_fresh:
            self.refuses_handshakes -= bool(self.refuses_handshakes)
            raise web.HTTPUnauthorized(text=str(request.url))
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        hello = {
            "type": "hello",
            "num_connections": len(self.sockets) + 1,
            "connection_info": {"app_id": "A111"},
        }
        await socket.send_json(hello)
        self.sockets.append(socket)
        self.connections += 1
        try:
            async for message in socket:
                self.confirmed.append(message.json()["envelope_id"])
        finally:
            self.sockets.remove(socket)
        return socket

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(_WAIT_S)

    def payload(self, message, label, user="ann", channel=receivers.SlackApi.CHANNEL_ID):
        (block,) = _actions(message)
        (button,) = (each for each in block["elements"] if each["text"]["text"] == label)
        return {
            "type": "block_actions",
            "user": {"id": f"U{user.upper()}", "username": user, "name": user, "team_id": "T111"},
            "api_app_id": "A111",
            "container": {
                "type": "message",
                "message_ts": "1.0",
                "channel_id": channel,
                "is_ephemeral": False,
            },
            "team": {"id": "T111", "domain": "example"},
            "channel": {"id": channel, "name": "gpu"},
            "message": {"type": "message", "text": message["text"], "blocks": message["blocks"]},
            "response_url": f"http://127.0.0.1:{self.port}/actions/s3cr3t",
            "actions": [
                button | {"block_id": block["block_id"], "action_ts": f"1700000000.{next(self._turn):06}"}
            ],
        }

    def deliver(self, payload, retry=0):
        """To the connections in turn, as Slack may. Returns the envelope's id."""
        envelope = {"envelope_id": str(uuid4()), "type": "interactive", "accepts_response_payload": False}
        envelope |= {"retry_attempt": retry, "retry_reason": "timeout"} if retry else {}
        sockets = until(lambda: list(self.sockets))
        self._run(sockets[len(self.confirmed) % len(sockets)].send_json(envelope | {"payload": payload}))
        return envelope["envelope_id"]

    def send(self, payload, retry=0):
        id = self.deliver(payload, retry)
        until(lambda: id in self.confirmed)

    def answer_to(self, payload):
        before = len(self.told)
        self.send(payload)
        return until(lambda: self.told[before:])[0]["text"]

    def press(self, message, label, **who):
        return self.answer_to(self.payload(message, label, **who))

    def ask_to_reconnect(self):
        self._run(self.sockets[0].send_json({"type": "disconnect", "reason": "refresh_requested"}))

    def drop(self):
        self._run(self.sockets[0].close())


@contextmanager
def slack_app():
    """The Web API's server, whose `judge` is the app."""
    loop = asyncio.new_event_loop()
    app, site = SlackApp(loop), web.Application()
    site.router.add_get("/link/", app.link)
    runner = web.AppRunner(site, access_log=None, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    app.port = runner.addresses[0][1]
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        with receivers.receiver(app) as server:
            yield server
    finally:
        app._run(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
