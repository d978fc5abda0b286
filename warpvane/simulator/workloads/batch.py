"""Recurring jobs, notebooks, and programs that are busy at little power."""

from warpvane.simulator.gpus import IDLE, Activity
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.workloads.training import draw_recipe, start_up
from warpvane.simulator.world import GpuGroup

SMALL_KERNEL = Activity(100, 3, 0, 0, 0.01, 2, 0, 0)
LINK_BENCHMARK = Activity(100, 16, 0, 14, 0.14, 40, 300_000, 0)


class Recurring:
    """A job that runs on a schedule, and is much the same each time."""

    def __init__(self, group: GpuGroup) -> None:
        self._group, self._work = group, draw_recipe(group).work
        self.usual_s, self._memory = group.minutes(15, 40), group.rng.uniform(0.15, 0.33)
        self._every_s = group.rng.choice((60, 90, 120)) * MINUTE_S
        about = f"a job of {self.usual_s / MINUTE_S:.0f} min, every {self._every_s // MINUTE_S} min"
        self.workload = group.workload("batch", "batch", about)

    def start(self, memory_factor: float = 1) -> Run:
        run = Run(self._group, self.workload).start()
        memory = self._memory * self._group.rng.uniform(0.95, 1.05) * memory_factor
        return run.spawn(steadily(run, self._work, memory))

    def once(self) -> Script:
        run, lasts_s = self.start(), self.usual_s * self._group.rng.uniform(0.85, 1.15)
        yield lasts_s
        run.end()
        yield self._every_s - lasts_s


def steadily(run: Run, work: Activity, memory: float) -> Script:
    run.work = work
    yield from start_up(run, memory)
    run.do(work)


def recurring_job(group: GpuGroup) -> Script:
    job = Recurring(group)
    yield group.minutes(0, 30)
    while True:
        yield from job.once()


def odd_program(work: Activity, about: str, group: GpuGroup) -> Script:
    while True:
        run = Run(group, group.workload("probe", "batch", about)).start()
        group.note_light(run.workload)
        run.spawn(steadily(run, work, group.rng.uniform(0.03, 0.2)))
        yield group.minutes(30, 300)
        run.end()
        yield group.minutes(2, 30)


def notebooks(group: GpuGroup) -> Script:
    rng = group.rng
    while True:
        about = "a notebook that runs cells of 4-15 min, up to 22 min apart"
        run = Run(group, group.workload("notebook", "interactive", about)).start()
        group.note_light(run.workload)
        memory, cells = rng.uniform(0.1, 0.6), 0
        for _ in range(rng.randint(3, 12)):
            run.do(IDLE)
            yield group.minutes(1, 22)
            # The allocator keeps what the first cells took, until the kernel is restarted.
            cells = 1 if rng.random() < 0.15 else cells + 1
            run.take_memory(memory * (rng.uniform(0.3, 1) if cells == 1 else 1))
            busy_share = rng.uniform(0.35, 0.95)
            run.do(
                Activity(
                    100 * busy_share,
                    65 * busy_share,
                    20 * busy_share,
                    30 * busy_share,
                    0.6 * busy_share,
                    800,
                    0,
                    0.2,
                )
            )
            yield group.minutes(4, 15)
        run.delete()
        yield group.minutes(2, 60)


def unused(group: GpuGroup) -> Script:
    """Unallocated, though a display or a daemon may keep some memory."""
    group.world.gpus.stray_mib[group.slots[0]] = group.rng.choice((0, 4, 450, 1189))
    yield 0
