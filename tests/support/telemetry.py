"""The log that a model world's collectors write: fine samples around each change, and sparse ones between."""

import math
from collections import Counter, defaultdict

from schemas.cluster import ClusterNode, ClusterState, Problem
from schemas.events import (
    Binding,
    Bindings,
    Boot,
    GpuInfo,
    Inventory,
    Message,
    Process,
    Samples,
    Status,
    Xid,
    as_version_1,
)
from schemas.wire import decode_record, encode_message
from tests.support.scenarios import H100, START_MS, pci

# Ten seconds into a window, so that each fine sample comes just as the window before it may close.
EPOCH_MS = START_MS + 10_000
FINE_S = 30
# Steps grow by stages, so that what waits for some minutes after a change is not found late by much.
_MEDIUM_S, _MEDIUM_FOR_S, _SPARSE_S = 150, 900, 900
_RESTATE_S = 120

_HEALTHY = {
    "memory_total_mib": 81_559,
    "power_limit_w": 700,
    "nvlinks_up": 18,
    **dict.fromkeys(
        (
            "clock_reasons",
            "ecc_corrected",
            "ecc_uncorrected",
            "remap_pending",
            "remap_failed",
            "pcie_replays",
        ),
        0,
    ),
}
_LOADS = ("utilization_pct", "power_w", "sm_clock_mhz", "temperature_c", "memory_used_mib")
_READINGS = {
    state: dict(zip(_LOADS, load, strict=True)) | _HEALTHY
    for state, load in {
        "working": (99, 620, 1890, 58, 46_000),
        "hung": (100, 150, 1980, 40, 46_000),
        "idle": (0, 120, 1980, 32, 46_000),
        "free": (0, 70, 345, 30, 0),
    }.items()
}
_METRICS = tuple(_READINGS["free"])


def uuid(node, gpu):
    return f"GPU-{node.name}-{gpu}-{node.cards[gpu]}"


class Telemetry:
    def __init__(self, world, kubernetes):
        # Each record's time and value. Its place is its offset.
        self.log = []
        self._world, self._kubernetes = world, kubernetes
        # A real watcher's objects, in place of the world's own nodes.
        self.listed = ()
        self._sample_s, self._closing_s = 0, math.inf
        self._interval_s, self._fine_until_s = FINE_S, 0
        self._stated_s, self._stale = {}, set(world.nodes)
        self._cluster = None
        self._seqs, self._spools = Counter(), defaultdict(list)

    @property
    def next_s(self):
        return min(self._sample_s, self._closing_s)

    def restate(self, name):
        self._stale.add(name)

    def sample_finely(self, seconds):
        now_s = self._world.now_s
        self._fine_until_s = max(self._fine_until_s, now_s + seconds)
        if self._interval_s != FINE_S:
            self._interval_s, self._sample_s = FINE_S, now_s
            self.send()

    def send(self):
        now_s, nodes = self._world.now_s, self._world.nodes
        sampling, closing = now_s >= self._sample_s, now_s >= self._closing_s
        if self._stale or closing:
            self._state_cluster(closing)
        for node in nodes.values():
            old = sampling and now_s - self._stated_s.get(node.name, -math.inf) >= _RESTATE_S
            if node.up and (old or node.name in self._stale):
                self._state(node)
        self._stale.clear()
        self._closing_s = math.inf if closing else self._closing_s
        if not sampling:
            return
        for node in nodes.values():
            self._sample(node)
        calm_s = now_s - self._fine_until_s
        self._interval_s = FINE_S if calm_s < 0 else _MEDIUM_S if calm_s < _MEDIUM_FOR_S else _SPARSE_S
        self._sample_s = now_s // FINE_S * FINE_S + self._interval_s
        if self._interval_s != FINE_S:
            # Only a later record closes this sample's window, and a real log would soon have one.
            self._closing_s = now_s + FINE_S

    def _state_cluster(self, regardless):
        nodes = self._world.nodes.values() if self._kubernetes else ()
        states = {
            each.name: "cordoned" if each.cordon else "ready" if each.up else "not_ready" for each in nodes
        }
        states = self.listed or states
        if regardless or states != self._cluster:
            self._cluster = states
            listed = self.listed or tuple(
                ClusterNode(name=name, state=state) for name, state in states.items()
            )
            self._append("watcher", self._world.now_s, ClusterState(0, 1, listed))

    def _listed(self, node):
        unlisted = {each.gpu for each in node.faults if each.unlisted}
        return [gpu for gpu in range(len(node.cards)) if gpu not in unlisted]

    def _state(self, node):
        self._stated_s[node.name] = self._world.now_s
        name, ids = node.name, {gpu: uuid(node, gpu) for gpu in self._listed(node)}
        bindings = (
            Binding(
                job.run,
                tuple(id for gpu, id in ids.items() if node.jobs.get(gpu) is job),
                job.workload,
                namespace=job.team,
                team=job.team,
            )
            for job in dict.fromkeys(node.jobs.values())
        )
        lost = (id for gpu, id in ids.items() if node.has(gpu, "unreadable"))
        self._publish(node, Boot(name, f"{name}-boot-{node.boots}"))
        self._publish(node, Inventory(name, tuple(GpuInfo(id, n, id, H100, pci(n)) for n, id in ids.items())))
        self._publish(node, Bindings(name, tuple(bindings)))
        self._publish(node, Status(name, tuple(Problem("gpu_lost", "GPU is lost", id) for id in lost)))

    def _sample(self, node):
        if self._interval_s == FINE_S and not node.spooling:
            for fault in node.faults:
                hidden = node.has(fault.gpu, "unreadable") and fault.kind.effect != "unreadable"
                if fault.gpu is None or (node.up and not hidden):
                    fault.shown_s.append(self._world.now_s)
        if not node.up:
            return
        gpus = self._listed(node)
        left = (Process(uuid(node, gpu), pid, "python", 30_000) for gpu, pid in node.leftovers.items())
        values = [value for gpu in gpus for value in self._read(node, gpu)]
        ids = tuple(uuid(node, gpu) for gpu in gpus)
        self._publish(node, Samples(node.name, self._interval_s * 1000, ids, _METRICS, values, tuple(left)))

    def _read(self, node, gpu):
        if node.has(gpu, "unreadable"):
            return [None] * len(_METRICS)
        job, now_s = node.jobs.get(gpu), self._world.now_s
        state = "free" if job is None else "idle" if node.has(gpu, "stops work") else job.state
        readings = dict(_READINGS[state])
        if state == "working":
            # A clock that never moves would look locked.
            readings["sm_clock_mhz"] += 15 * ((self._seqs[node.name] + gpu) % 3 - 1)
        if gpu in node.leftovers:
            readings["memory_used_mib"] = 30_000
        for fault in node.faults_on(gpu):
            readings |= fault.kind.readings
        for fault in self._world.faults:
            # Counters keep what has passed, until the next boot.
            if fault.kind.rises_per_s and (fault.node, fault.gpu) == (node.name, gpu):
                lasted_s = max(min(fault.end_s, now_s) - max(fault.start_s, node.booted_s), 0)
                for metric, per_s in fault.kind.rises_per_s.items():
                    readings[metric] += round(per_s * lasted_s)
        return list(readings.values())

    def log_xid(self, fault, injected=False):
        self.send()
        node = self._world.nodes[fault.node]
        running = {"pid": 1234, "process": "python"} if fault.gpu in node.jobs and not injected else {}
        place = {"boot_id": f"{node.name}-boot-{node.boots}", "log_seq": self._seqs[node.name]}
        line = Xid(node.name, "xid", fault.kind.xid, pci(fault.gpu), injected=injected, **running, **place)
        self._publish(node, line, fault)

    def _publish(self, node, event, fault=None):
        self._seqs[node.name] += 1
        now_s = self._world.now_s
        mono_ms = round((now_s - node.booted_s) * 1000)
        self._spools[node.name].append((f"{node.name}-run-{node.boots}", now_s, event, mono_ms, fault))
        if not node.spooling:
            self.drain(node.name)

    def drain(self, name):
        for *message, fault in self._spools.pop(name, ()):
            self._append(*message)
            if fault and fault.logged_s is None:
                fault.logged_s = self._world.now_s

    def _append(self, run, time_s, event, mono_ms=None):
        now_s = self._world.now_s
        self._seqs[run] += 1
        message = Message(1, run, self._seqs[run], round((now_s - time_s) * 1000), event, mono_ms)
        self.log.append((EPOCH_MS + round(now_s * 1000), encode_message(message)))


def unpacked(kafka_records):
    """With each packed reading as a message of its own."""
    return [each for own in kafka_records for each in as_version_1(decode_record(own.timestamp, own.value))]
