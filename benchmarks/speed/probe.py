"""Times Xids to the webhook, in a small cluster and in a large one.

In the small one they are lines in a real collector's kernel log. The large one's log has the simulator's
times, which no real collector keeps, so there they go straight to its topic.
"""

import json
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from subprocess import Popen

from benchmarks.speed.loopback import serve
from benchmarks.speed.meters import show
from benchmarks.speed.requests import Producer, Request
from benchmarks.speed.services import Services
from collectors.publishing.kafka import record_batch
from schemas.events import Message, Xid
from schemas.wire import encode_message

_ALONE, _IN_FLEET = "probe-alone", "probe-in-fleet"
_TITLES = {_ALONE: "A small cluster, from the kernel's log", _IN_FLEET: "A large cluster, from its topic"}
_TEXT = "GPU has fallen off the bus."
# So that each line is an alert of its own, sent at once. By default they would join the first one's.
WORKER_SETTINGS = """
[detection]
gather_s = 0

[[detection.overrides]]
node = "probe-*"
set.xid.burst_s = 1
set.repeat_offender.severity = "off"
"""
_APART_S = 2.6, 3.8


class Probe:
    def __init__(self, services: Services, fleet_topic: str) -> None:
        self.fleet_records = 0
        self._services = services
        self._fleet_topic = fleet_topic
        self._producer = Producer(services.broker.address, 1)
        # The fleet's time, less the monotonic clock's.
        self._fleet_ahead_s = 0.0
        self._log = services.folder / "kern.log"
        self._written_s: dict[str, float] = {}
        self._delays_s: dict[str, float] = {}
        self._lines = count(1)

    @contextmanager
    def running(self) -> Iterator[Popen[bytes]]:
        """Gives `notify`."""
        services = self._services
        self._log.touch()
        source = "--cluster", "probe", "--node", _ALONE, "--kernel-log", self._log
        with (
            closing(self._producer),
            serve(self._receive) as address,
            services.warpvane("collect", *source, "--state-dir", services.folder),
            services.warpvane("notify", "--webhook", f"http://{address}/", notify_storm_alerts=0) as notify,
        ):
            self._write(_ALONE)
            services.wait(lambda: self._delays_s, notify)
            self._written_s, self._delays_s = {}, {}
            yield notify

    def note(self, request: Request) -> None:
        """Call as each of the fleet's requests is sent."""
        self._fleet_ahead_s = request.time_ms / 1000 - time.monotonic()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """At moments that have nothing to do with the fleet's."""
        stop = threading.Event()

        def keep_writing(node: str) -> None:
            rng = random.Random(node)
            while not stop.wait(rng.uniform(*_APART_S)):
                self._write(node)

        threads = [threading.Thread(target=keep_writing, args=(node,)) for node in _TITLES]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def _write(self, node: str) -> None:
        pci, now_s = "{:04x}:{:02x}:00".format(*divmod(next(self._lines), 256)), time.monotonic()
        self._written_s[f"{node}/{pci}"] = now_s
        if node == _ALONE:
            with self._log.open("a") as log:
                log.write(f"[{now_s:.6f}] NVRM: Xid (PCI:{pci}): 79, {_TEXT}\n")
            return
        self.fleet_records += 1
        value = encode_message(Message(1, node, self.fleet_records, 0, Xid(node, "xid", 79, pci, _TEXT)))
        batch = record_batch([value], int(1000 * (now_s + self._fleet_ahead_s)))
        self._producer.send(0, [self._fleet_topic], batch)

    def _receive(self, _: str, body: bytes) -> str:
        subject = json.loads(body)["data"].get("subject")
        if subject in self._written_s:
            self._delays_s.setdefault(subject, time.monotonic() - self._written_s[subject])
        return ""

    def show_delays(self, notify: Popen[bytes]) -> None:
        """A line that isn't delivered within a minute counts as never."""
        deadline_s = time.monotonic() + 60
        self._services.wait(
            lambda: len(self._delays_s) == len(self._written_s) or time.monotonic() > deadline_s, notify
        )
        every = {subject: self._delays_s.get(subject, math.inf) for subject in self._written_s}
        rows = [
            (title, *_spread(sorted(s for subject, s in every.items() if subject.startswith(node))))
            for node, title in _TITLES.items()
        ]
        show(
            "From an Xid line to the webhook",
            ["Cluster", "Lines", "Median, s", "p90", "p99", "Longest"],
            rows,
        )


def _spread(delays_s: list[float]) -> list[str]:
    ranks = (math.ceil(share * len(delays_s)) for share in (0.5, 0.9, 0.99, 1))
    return [str(len(delays_s)), *(f"{delays_s[rank - 1]:.2f}" for rank in ranks)]
