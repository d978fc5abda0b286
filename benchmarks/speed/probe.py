"""Writes Xid lines to a real collector's kernel log, and times each to the webhook."""

import json
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import Popen

from benchmarks.speed.loopback import serve
from benchmarks.speed.services import Services

_CLUSTER = "probe"
# So that each line is an alert of its own, sent at once. By default they would join the first one's.
WORKER_SETTINGS = f"""
[detection]
gather_s = 0

[[detection.overrides]]
cluster = "{_CLUSTER}"
set.xid.burst_s = 1
set.repeat_offender.severity = "off"
"""
_APART_S = 1.3, 1.9


class Probe:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._log = services.folder / "kern.log"
        self._written_s: dict[str, float] = {}
        self._delays_s: dict[str, float] = {}
        self._lines = 0
        self._rng = random.Random(1)

    @contextmanager
    def running(self) -> Iterator[Popen[bytes]]:
        """Gives `notify`."""
        services = self._services
        self._log.touch()
        source = "--cluster", _CLUSTER, "--node", _CLUSTER, "--kernel-log", self._log
        with (
            serve(self._receive) as address,
            services.warpvane("collect", *source, "--state-dir", services.folder),
            services.warpvane("notify", "--webhook", f"http://{address}/", notify_storm_alerts=0) as notify,
        ):
            self._write()
            services.wait(lambda: self._delays_s, notify)
            self.take_delays_s(notify)
            yield notify

    @contextmanager
    def writing(self) -> Iterator[None]:
        """At moments that have nothing to do with the fleet's."""
        stop = threading.Event()

        def keep_writing() -> None:
            while not stop.wait(self._rng.uniform(*_APART_S)):
                self._write()

        (thread := threading.Thread(target=keep_writing)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _write(self) -> None:
        self._lines, now_s = self._lines + 1, time.monotonic()
        pci = "{:04x}:{:02x}:00".format(*divmod(self._lines, 256))
        self._written_s[f"{_CLUSTER}/{pci}"] = now_s
        with self._log.open("a") as log:
            log.write(f"[{now_s:.6f}] NVRM: Xid (PCI:{pci}): 79, GPU has fallen off the bus.\n")

    def _receive(self, _: str, body: bytes) -> str:
        subject = json.loads(body)["data"].get("subject")
        if subject in self._written_s:
            self._delays_s.setdefault(subject, time.monotonic() - self._written_s[subject])
        return ""

    def take_delays_s(self, notify: Popen[bytes]) -> list[float]:
        """Of every line since the last call. One that isn't delivered within a minute counts as never."""
        deadline_s = time.monotonic() + 60
        self._services.wait(
            lambda: len(self._delays_s) == len(self._written_s) or time.monotonic() > deadline_s, notify
        )
        written, self._written_s = self._written_s, {}
        delays_s, self._delays_s = self._delays_s, {}
        return sorted(delays_s.get(subject, float("inf")) for subject in written)
