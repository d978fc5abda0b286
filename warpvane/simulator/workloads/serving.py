"""Services: replicas that share traffic, which follows the day and the week."""

from math import cos, tau

import numpy as np

from warpvane.simulator.gpus import IDLE, Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import DAY_S, HOUR_S, MINUTE_S, Script
from warpvane.simulator.world import GpuGroup

# At 100% utilisation. The first draws 205 W at 70% on an H100, as speculative decoding does.
_ENGINES = {
    "memory-bound decoding": Activity(100, 45, 8, 60, 0.215, 60, 0, 0.15),
    "language model": Activity(100, 62, 25, 58, 0.6, 120, 0, 0.2),
    "vision model": Activity(100, 70, 30, 35, 0.7, 2500, 0, 0.3),
}
_VLLM_MEMORY = 0.898


def is_weekend(time_s: float) -> bool:
    # 1970 began on a Thursday.
    return (time_s // DAY_S + 3) % 7 >= 5


class Service:
    """One replica to a GPU. `skew` multiplies each one's traffic, for faults to set."""

    def __init__(
        self, group: GpuGroup, peak: float = 0, swing: float = 0, preallocates: bool | None = None
    ) -> None:
        self.group, rng = group, group.rng
        engine = rng.choice(list(_ENGINES))
        self._work = _ENGINES[engine]
        self._peak, self._swing = peak or rng.uniform(0.45, 0.8), swing or rng.uniform(0.3, 0.75)
        self._weekend, self.peak_hour = rng.uniform(0.55, 1), rng.uniform(9, 17)
        preallocates = rng.random() < 0.5 if preallocates is None else preallocates
        self.memory = _VLLM_MEMORY if preallocates else rng.uniform(0.2, 0.42)
        about = (
            f"serving a {engine} at {self._peak:.0%} by day, {self._swing:.0%} less by night,"
            f" {1 - self._weekend:.0%} less at weekends"
        )
        self.workload = group.workload("serve", "inference", about)
        group.note_light(self.workload)
        self.replicas: dict[int, Run] = {}
        self.skew = np.ones(len(group.slots))
        self._weights = np.array([rng.uniform(0.93, 1.07) for _ in group.slots])
        self._wanted, self._drift = len(group.slots), 0.0

    def start(self, replicas: int | None = None) -> "Service":
        self._wanted = replicas or self._wanted
        for position in range(self._wanted):
            self.add(position)
        self._script = self.group.world.timeline.spawn(self._serve())
        return self

    def stop(self) -> None:
        self._script.close()
        for position in list(self.replicas):
            self.remove(position)

    def add(self, position: int) -> None:
        run = self.replicas[position] = Run(self.group.part(self.group.slots[[position]]), self.workload)
        run.work = self._work
        run.start().spawn(self._load(run))

    def remove(self, position: int) -> None:
        self.replicas.pop(position).delete()

    def _load(self, run: Run) -> Script:
        if self.group.now_s:
            yield run.group.minutes(0.2, 0.6)
            run.take_memory(self.memory / 3)
            yield run.group.minutes(0.5, 2)
        run.take_memory(self.memory)
        self.group.world.gpus.traffic[run.slots] = self.demand()
        run.do(run.work)

    def demand(self) -> float:
        """Each replica's utilisation if all are up, from 0 to 1."""
        time_s = self.group.world.spec.start_ms / 1000 + self.group.now_s
        night = (1 - cos(tau * (time_s / DAY_S - self.peak_hour / 24))) / 2
        # The weekend comes and goes over some hours.
        weekend = sum(is_weekend(time_s + hours * HOUR_S) for hours in (-2, -1, 0, 1, 2)) / 5
        return self._peak * (1 - self._swing * night) * (1 - weekend * (1 - self._weekend))

    def _serve(self) -> Script:
        gpus, rng = self.group.world.gpus, self.group.rng
        while True:
            # Wanders by about 7%, and forgets in half an hour.
            self._drift = 0.967 * self._drift + rng.gauss(0, 0.018)
            if serving := [position for position, run in self.replicas.items() if run.working]:
                each = self.demand() * (1 + self._drift + rng.gauss(0, 0.03)) * self._wanted / len(serving)
                gpus.traffic[self.group.slots[serving]] = each * (self._weights * self.skew)[serving]
            yield MINUTE_S

    def redeploy(self) -> Script:
        for position in list(self.replicas):
            self.remove(position)
            yield 15
            self.add(position)
            yield 3 * MINUTE_S

    def autoscale(self) -> Script:
        while True:
            yield 10 * MINUTE_S
            wanted = max(round(len(self.group.slots) * self.demand() / self._peak), 2)
            if wanted > len(self.replicas):
                self.add(len(self.replicas))
            elif wanted < len(self.replicas):
                self.remove(len(self.replicas) - 1)


def steady_service(group: GpuGroup) -> Script:
    service = Service(group).start()
    yield group.minutes(30, 600)
    while True:
        yield from service.redeploy()
        yield group.minutes(600, 3000)
        if group.rng.random() < 0.1:
            # Its users' clocks change for daylight saving.
            service.peak_hour += group.rng.choice((-1, 1))


def autoscaled_service(group: GpuGroup) -> Script:
    yield from Service(group).start().autoscale()


def sparse_service(group: GpuGroup) -> Script:
    """Warm, and idle for hours. Only its class makes this healthy."""
    run = Run(group, group.workload("serve", "inference", "a warm service with sparse traffic")).start()
    group.note_light(run.workload)
    run.take_memory(_VLLM_MEMORY)
    while True:
        run.do(IDLE)
        yield group.minutes(5, 150)
        run.do(Activity(35, 20, 8, 20, 0.2, 40, 0, 0.6))
        yield group.minutes(1, 40)
