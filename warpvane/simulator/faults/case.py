"""What every fault's scenario shares."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from warpvane.simulator.gpus import IDLE, WAITING, Slots
from warpvane.simulator.nodes import Node
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import HOUR_S, MINUTE_S, Script
from warpvane.simulator.truth import Fault
from warpvane.simulator.workloads.jobs import jobs
from warpvane.simulator.world import GpuGroup, Scenario, Workload

# Time for a job to show what it is like when well, and for the last alert to come before the end.
_SETTLE_S = 25 * MINUTE_S
_SPARE_S = 12 * MINUTE_S
_SLOWING_KINDS = ("imbalance", "link_errors", "overheating", "throttling")


class Variant(NamedTuple):
    kind: str
    scenario: Scenario
    also: tuple[str, ...]
    least_hours: float
    script: Callable[["Case"], Script]


class Case:
    """One run of a fault's variant."""

    def __init__(self, group: GpuGroup, kind: str, name: str, also: tuple[str, ...]) -> None:
        self.group, self.world, self.gpus, self.rng = group, group.world, group.world.gpus, group.rng
        self._kind, self._name, self._also = kind, name, also
        self._fault: Fault | None = None

    def wait(self, lasts_s: float, run: Run | None = None) -> Script:
        """Until a random time that leaves this long, and then until the run is at its ordinary work."""
        latest_s = self.world.spec.hours * HOUR_S - lasts_s - _SPARE_S
        yield self.rng.uniform(min(_SETTLE_S, latest_s), latest_s) - self.group.now_s
        while run and not run.working:
            yield 20

    def begin(
        self,
        workload: Workload | None = None,
        size: float | None = None,
        unit: str = "",
        gpus: Slots | None = None,
        nodes: Sequence[Node] = (),
    ) -> None:
        """`gpus` or `nodes` are the culprits."""
        world = self.world
        self._fault = Fault(
            kind=self._kind,
            variant=self._name,
            accepted=(self._kind, *self._also),
            size=None if size is None else round(size, 2),
            unit=unit,
            onset_ms=world.tick_ms,
            end_ms=world.end_ms,
            workload=workload.name if workload else "",
            nodes=tuple(node.name for node in self.group.nodes),
            gpus=world.names(self.group.slots),
            culprit_gpus=() if gpus is None else world.names(gpus),
            culprit_nodes=tuple(node.name for node in nodes),
            hardware=str(self.group.kit),
        )
        world.truth.faults.append(self._fault)
        is_service = workload is not None and workload.workload_class == "inference"
        world.progress.is_slowed[self.group.slots] = self._kind in _SLOWING_KINDS and not is_service

    def end(self) -> None:
        assert self._fault
        self._fault.end_ms = self.world.tick_ms
        self.world.progress.is_slowed[self.group.slots] = False


def variant(
    kind: str,
    name: str,
    script: Callable[[Case], Script],
    also: tuple[str, ...] = (),
    least_hours: float = 1.5,
    **group_needs: Any,
) -> Variant:
    return Variant(
        kind,
        Scenario(name, partial(_run_case, script, kind, name, also), **group_needs),
        also,
        least_hours,
        script,
    )


def _run_case(
    script: Callable[[Case], Script], kind: str, name: str, also: tuple[str, ...], group: GpuGroup
) -> Script:
    yield from script(Case(group, kind, name, also))
    yield group.minutes(6, 15)
    yield from jobs(group)


def stall(run: Run, stopped: Slots | None = None) -> None:
    """Every rank waits in a collective for those that have stopped."""
    run.halt()
    run.do(WAITING if len(run.slots) > 1 else IDLE)
    if stopped is not None:
        run.do(IDLE, stopped)
