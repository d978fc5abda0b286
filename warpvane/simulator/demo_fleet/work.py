"""The endless script for each kind of assignment. Only training has faults."""

from collections.abc import Callable
from itertools import count

from warpvane.simulator.demo_fleet.lanes import SeatLane
from warpvane.simulator.demo_fleet.mig import mig_node
from warpvane.simulator.demo_fleet.plan import HISTORY_MINUTES, Use
from warpvane.simulator.faults.case import Case, Variant
from warpvane.simulator.faults.catalog import find_variant
from warpvane.simulator.gpus import Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import DAY_S, MINUTE_S, Script
from warpvane.simulator.workloads import batch, serving, sharing, training

# Of the jobs. With the plan's assignments that is about two faults an hour.
_FAULTY_SHARE = 0.15
# Each with the fewest GPUs that it needs. Those of 8 reboot their node, so they must have all of it.
_LATER_FAULTS = (
    (1, "idle_holding", "after work"),
    (1, "memory_leak", "smooth, one rank"),
    (1, "crash_loop", "back-off"),
    (4, "hang", "odd rank"),
    (4, "imbalance", "starved rank"),
    (4, "throttling", "locked clock, one rank"),
    (8, "link_errors", "PCIe replays"),
    (8, "xid", "74, NVLink"),
    (8, "xid", "79, off the bus"),
)
# Too seldom to be a crash loop.
_TASKS_PER_FAILURE = 9


class _TimedCase(Case):
    def __init__(self, lane: SeatLane, variant: Variant, onset_s: float) -> None:
        super().__init__(lane, variant.kind, variant.story.name, variant.also)
        self._onset_s = onset_s

    def wait(self, lasts_s: float, run: Run | None = None) -> Script:
        yield self._onset_s - self.lane.now_s
        while run and not run.working:
            yield 20


def _fault(lane: SeatLane, variant: Variant, onset_s: float) -> Script:
    yield from variant.script(_TimedCase(lane, variant, onset_s))
    yield lane.minutes(6, 15)


def _job(lane: SeatLane, lasts_s: float) -> Script:
    recipe = training.draw_recipe(lane)
    run = training.new_run(lane, recipe)
    if lane.now_s:
        yield from run.queue()
    else:
        run.start()
    run.spawn(training.train(run, recipe))
    yield lasts_s
    run.end()
    yield lane.minutes(0.5, 6)


def _training(lane: SeatLane) -> Script:
    if first := lane.seat.first_fault:
        onset_s = (HISTORY_MINUTES + first.minute) * MINUTE_S
        yield from _fault(lane, find_variant(first.kind, first.variant), onset_s)
    fitting = (find_variant(kind, name) for gpus, kind, name in _LATER_FAULTS if gpus <= len(lane.slots))
    possible = [each for each in fitting if each.story.needs(lane.world.spec)]
    while True:
        if lane.now_s > HISTORY_MINUTES * MINUTE_S and lane.rng.random() < _FAULTY_SHARE:
            yield from _fault(lane, lane.rng.choice(possible), lane.now_s + lane.minutes(25, 40))
        else:
            yield from _job(lane, lane.minutes(20, 70))


def _long_training(lane: SeatLane) -> Script:
    while True:
        yield from _job(lane, lane.rng.uniform(1, 3) * DAY_S)


def _tasks(lane: SeatLane) -> Script:
    level = lane.seat.utilization
    work = Activity(100 * level, 70 * level, 25 * level, 30 * level, 0.7 * level, 900, 0)
    workload = lane.workload("task", "batch", "short tasks, one after another")
    for number in count(lane.rng.randrange(_TASKS_PER_FAILURE)):
        run = Run(lane, workload).start()
        run.spawn(batch.steadily(run, work, lane.seat.memory))
        yield lane.minutes(6, 9)
        run.end(0 if number % _TASKS_PER_FAILURE else 1)
        yield lane.minutes(0.2, 1)


def _service(lane: SeatLane) -> Script:
    service = serving.Service(lane, lane.seat.utilization, lane.rng.uniform(0.2, 0.35))
    service.memory = lane.seat.memory
    service.start()
    while True:
        yield lane.minutes(200, 900)
        yield from service.redeploy()


def _time_sliced(lane: SeatLane) -> Script:
    tenants = lane.seat.tenants
    while True:
        yield from sharing.share_by_time(lane, tenants, 0.2 + 0.12 * tenants, lane.minutes(200, 900))
        yield lane.minutes(0.5, 2)


def _shared(lane: SeatLane) -> Script:
    sharing.offer_time_slices(lane)
    for position in range(len(lane.slots)):
        lane.world.timeline.spawn(_time_sliced(lane.part(lane.slots[[position]])))
    yield 0


SCRIPTS: dict[Use, Callable[[SeatLane], Script]] = {
    "long_training": _long_training,
    "training": _training,
    "tasks": _tasks,
    "notebooks": batch.notebooks,
    "service": _service,
    "sparse_service": serving.sparse_service,
    "mig": mig_node,
    "shared": _shared,
    "free": batch.unused,
}
