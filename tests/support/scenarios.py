"""Made-up telemetry for one node, in a few lines a scenario. Its levels are those of a real H100."""

from datetime import UTC, datetime
from itertools import compress

import numpy as np

from schemas.clock import to_datetime, to_ms
from schemas.events import (
    Binding,
    Bindings,
    GpuInfo,
    Inventory,
    Message,
    Record,
    Samples,
    Timed,
    Xid,
    as_recording,
)
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun

START_MS = to_ms(datetime(2026, 3, 2, 9, tzinfo=UTC))
H100 = "NVIDIA H100 80GB HBM3"
TRAINING = {"utilization_pct": 99, "power_w": 685, "sm_clock_mhz": 1890, "temperature_c": 58}
WAITING = {"utilization_pct": 100, "power_w": 150, "sm_clock_mhz": 1980, "temperature_c": 40}
IDLE = {"utilization_pct": 0, "power_w": 120, "sm_clock_mhz": 1980, "temperature_c": 32}
_NOISE = {"power_w": 0.012, "sm_clock_mhz": 0.02}
_TITLES = {
    "utilization_pct": ("utilization.gpu [%]", " %"),
    "memory_used_mib": ("memory.used [MiB]", " MiB"),
    "memory_total_mib": ("memory.total [MiB]", " MiB"),
    "temperature_c": ("temperature.gpu", ""),
    "sm_clock_mhz": ("clocks.current.sm [MHz]", " MHz"),
    "power_w": ("power.draw [W]", " W"),
}


def at_minute(minute):
    return START_MS + round(minute * 60_000)


def minute_of(moment):
    return (to_ms(moment) - START_MS) / 60_000


def pci(gpu):
    return f"0000:{0x10 + gpu:02x}:00"


class Scenario:
    """One job that trains on every GPU, until `set` says otherwise."""

    def __init__(self, minutes, gpus=4, every_s=10, seed=0, node="n1", workload_class="unknown"):
        self.minute = np.arange(0, minutes * 60 + 1, every_s) / 60
        self.shape = len(self.minute), gpus
        self.node, self.every_s, self.workload_class = node, every_s, workload_class
        self.random = np.random.default_rng(seed)
        self.run_ids = np.full(self.shape, "train-1", object)
        self.values, self.extra = {}, []
        self.listed = np.ones(self.shape, bool)
        # A GPU that nobody holds is empty, unless a test says what is left on it.
        self.left_mib = 0
        self.ports, self.model = None, H100
        self.reported = np.ones(len(self.minute), bool)
        self.set(**TRAINING, memory_used_mib=46_000, memory_total_mib=81_559)

    def _cells(self, start, stop, gpus):
        return np.ix_(
            (self.minute >= start) & (self.minute < stop), range(self.shape[1]) if gpus is None else gpus
        )

    def set(self, start=0, stop=np.inf, gpus=None, steady=False, **levels):
        """A level is a number, or a function of the minute."""
        cells = self._cells(start, stop, gpus)
        for name, level in levels.items():
            column = level(self.minute) if callable(level) else level
            noise = 1 + self.random.normal(0, 0 if steady else _NOISE.get(name, 0), self.shape)
            values = (noise * np.reshape(column, (-1, 1))).round()
            self.values.setdefault(name, np.full(self.shape, np.nan))[cells] = values[cells]
        return self

    def without(self, *metrics):
        for name in metrics:
            del self.values[name]
        return self

    def held_by(self, run, start=0, stop=np.inf, gpus=None):
        """A run is named `workload-number`; None is unallocated."""
        self.run_ids[self._cells(start, stop, gpus)] = run
        return self

    def without_row(self, start, stop, gpus):
        self.listed[self._cells(start, stop, gpus)] = False
        return self

    def silent(self, start, stop):
        self.reported &= (self.minute < start) | (self.minute >= stop)
        return self

    def checkpoints(self, every, minutes):
        for start in np.arange(every, self.minute[-1], every):
            self.set(start, start + minutes, **WAITING).set(start, start + minutes, [0], **IDLE)
        return self

    def rotating(self, minutes, **levels):
        for turn, start in enumerate(np.arange(10, self.minute[-1], minutes)):
            self.set(start, start + minutes, [turn % self.shape[1]], **levels)
        return self

    def xid(self, minute, code, gpu=0, text="", **fields):
        kind = "sxid" if code > 1000 else "xid"
        return self.event(minute, Xid(self.node, kind, code, pci(gpu), text, **fields))

    def event(self, minute, event):
        self.extra.append(Timed(at_minute(minute), event))
        return self

    def events(self):
        ids = tuple(f"GPU-{self.node}-{gpu}" for gpu in range(self.shape[1]))
        inventory = Inventory(
            self.node, tuple(GpuInfo(id, n, id, self.model, pci(n)) for n, id in enumerate(ids))
        )
        values = dict(self.values)
        if "memory_used_mib" in values:
            values["memory_used_mib"] = np.where(
                self.run_ids.astype(bool), values["memory_used_mib"], self.left_mib
            )
        rows = np.stack(list(values.values()), axis=2)
        events, stated = [], None
        for tick in np.flatnonzero(self.reported):
            time_ms, runs = at_minute(self.minute[tick]), self.run_ids[tick].tolist()
            if (runs, time_ms // 120_000) != stated:
                stated = runs, time_ms // 120_000
                bindings = (self._binding(run, ids, runs) for run in dict.fromkeys(runs) if run)
                events += [Timed(time_ms, inventory), Timed(time_ms, Bindings(self.node, tuple(bindings)))]
            listed, ports = self.listed[tick], self.ports(self.minute[tick]) if self.ports else ()
            readings = rows[tick, listed].ravel().tolist()
            samples = Samples(
                self.node,
                self.every_s * 1000,
                tuple(compress(ids, listed)),
                tuple(values),
                readings,
                ports=ports,
            )
            events.append(Timed(time_ms, samples))
        return sorted(events + self.extra, key=lambda event: event.time_ms)

    def _binding(self, run, ids, runs):
        gpus = tuple(id for id, own in zip(ids, runs, strict=True) if own == run)
        return Binding(run, gpus, run.rpartition("-")[0], "ml", "research", self.workload_class)

    def csv(self, workload=False):
        """As `nvidia-smi --query-gpu=... --format=csv` prints it."""
        names = [name for name in _TITLES if name in self.values]
        lines = [
            ["timestamp", "index", "name", *["workload"] * workload, *(_TITLES[name][0] for name in names)]
        ]
        for tick in np.flatnonzero(self.reported):
            for gpu in range(self.shape[1]):
                stamp = f"{to_datetime(at_minute(self.minute[tick]) + 6 * gpu):%Y/%m/%d %H:%M:%S.%f}"[:-3]
                owner = [(self.run_ids[tick, gpu] or "").rpartition("-")[0]] * workload
                lines.append(
                    [stamp, str(gpu), H100, *owner, *(self._cell(name, tick, gpu) for name in names)]
                )
        return "".join(", ".join(line) + "\n" for line in lines)

    def _cell(self, name, tick, gpu):
        value = self.values[name][tick, gpu]
        return "[N/A]" if np.isnan(value) else f"{value:.{2 * (name == 'power_w')}f}{_TITLES[name][1]}"

    def incidents(self, settings=None):
        return judge(self, settings=settings).incidents()

    def of_kind(self, kind, settings=None):
        return [each for each in self.incidents(settings) if each.kind == kind]

    def alerts(self, settings=None):
        return alerts_in(self.incidents(settings))


def alerts_in(incidents):
    """Every incident that paged, whatever became of it."""
    return [(each.kind, [gpu.index for gpu in each.gpus]) for each in incidents if each.alerted_at]


def heartbeat(node, time_ms, seq):
    return Record(time_ms, Message(1, "beat", seq, 0, Bindings(node, ())))


def records(*scenarios):
    events = sorted(
        (event for scenario in scenarios for event in scenario.events()), key=lambda event: event.time_ms
    )
    return list(as_recording(events, "test"))


def judge(*scenarios, settings=None):
    return MemoryRun("test", settings or DetectionSettings()).run(records(*scenarios))


def troubled_fleet(minutes=70):
    """Every kind of incident, with jobs that come and go, a gap, and an incident that recovers."""
    slow = (
        Scenario(minutes, node="a", every_s=30)
        .checkpoints(15, 1)
        .set(8, 30, [2], sm_clock_mhz=1500, power_w=540)
    )
    slow.held_by("again-2", 45).set(52, gpus=[1], utilization_pct=45, power_w=400).silent(35, 41)
    leaky = (
        Scenario(minutes, 2, node="b", every_s=20)
        .held_by("leaky-1")
        .set(memory_used_mib=lambda m: 9_000 + 300 * m)
    )
    leaky.xid(20, 31, process="python").xid(62, 48, 1).xid(62.01, 63, 1).set(63, gpus=[1], **IDLE)
    idle = Scenario(minutes, 2, node="c", every_s=30).held_by("notebook-1").set(5, **IDLE).held_by(None, 55)
    return records(slow, leaky, idle)
