"""The endless script for each kind of assignment. Only training has faults."""

from collections.abc import Callable
from itertools import count

from schemas.cluster import CORDONED, Closing
from warpvane.simulator.demo_fleet.assigned_groups import AssignedGroup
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
    def __init__(self, group: AssignedGroup, variant: Variant, onset_s: float) -> None:
        super().__init__(group, variant.kind, variant.scenario.name, variant.also)
        self._onset_s = onset_s

    def wait(self, lasts_s: float, run: Run | None = None) -> Script:
        yield self._onset_s - self.group.now_s
        while run and not run.working:
            yield 20


def _fault(group: AssignedGroup, variant: Variant, onset_s: float) -> Script:
    yield from variant.script(_TimedCase(group, variant, onset_s))
    yield group.minutes(6, 15)


def _job(group: AssignedGroup, lasts_s: float) -> Script:
    failure = None if group.now_s else group.assignment.failure
    recipe = training.draw_recipe(group)
    run = training.new_run(group, recipe)
    if group.now_s:
        yield from run.queue()
    else:
        run.start()
    run.spawn(training.train(run, recipe))
    yield lasts_s
    run.end(*failure or ())
    yield group.minutes(0.5, 6)


def _cordon(group: AssignedGroup, at_s: float) -> Script:
    yield at_s - group.now_s
    for node in group.nodes:
        group.world.kubernetes.change_node(node, state="cordoned", closing=Closing("kubectl", CORDONED))


def _training(group: AssignedGroup) -> Script:
    if first := group.assignment.first_fault:
        onset_s = (HISTORY_MINUTES + first.minute) * MINUTE_S
        if first.cordoned_minute is not None:
            group.world.timeline.spawn(_cordon(group, (HISTORY_MINUTES + first.cordoned_minute) * MINUTE_S))
        yield from _fault(group, find_variant(first.kind, first.variant), onset_s)
    fitting = (find_variant(kind, name) for gpus, kind, name in _LATER_FAULTS if gpus <= len(group.slots))
    possible = [each for each in fitting if each.scenario.needs(group.world.spec)]
    while True:
        if group.now_s > HISTORY_MINUTES * MINUTE_S and group.rng.random() < _FAULTY_SHARE:
            yield from _fault(group, group.rng.choice(possible), group.now_s + group.minutes(25, 40))
        else:
            yield from _job(group, group.minutes(20, 70))


def _long_training(group: AssignedGroup) -> Script:
    while True:
        yield from _job(group, group.rng.uniform(1, 3) * DAY_S)


def _tasks(group: AssignedGroup) -> Script:
    busy_share = group.assignment.utilization
    work = Activity(
        100 * busy_share, 70 * busy_share, 25 * busy_share, 30 * busy_share, 0.7 * busy_share, 900, 0
    )
    workload = group.workload("task", "batch", "short tasks, one after another")
    for number in count(group.rng.randrange(_TASKS_PER_FAILURE)):
        run = Run(group, workload).start()
        run.spawn(batch.steadily(run, work, group.assignment.memory))
        yield group.minutes(6, 9)
        run.end(*(0, "") if number % _TASKS_PER_FAILURE else group.assignment.failure or (1, ""))
        yield group.minutes(0.2, 1)


def _service(group: AssignedGroup) -> Script:
    service = serving.Service(group, group.assignment.utilization, group.rng.uniform(0.2, 0.35))
    service.memory = group.assignment.memory
    service.start()
    while True:
        yield group.minutes(200, 900)
        yield from service.redeploy()


def _time_sliced(group: AssignedGroup) -> Script:
    sharers = group.assignment.sharers
    while True:
        yield from sharing.share_by_time(group, sharers, 0.2 + 0.12 * sharers, group.minutes(200, 900))
        yield group.minutes(0.5, 2)


def _shared(group: AssignedGroup) -> Script:
    sharing.offer_time_slices(group)
    for position in range(len(group.slots)):
        group.world.timeline.spawn(_time_sliced(group.part(group.slots[[position]])))
    yield 0


SCRIPTS: dict[Use, Callable[[AssignedGroup], Script]] = {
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
