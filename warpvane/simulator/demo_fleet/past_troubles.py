"""Makes up the runs and the troubles of the weeks before the history, to fit their ledger rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS
from schemas.goodput import Measure, RunTime
from schemas.incidents import GpuRef, Incident
from schemas.ledger import Account, LedgerDelta
from schemas.nodes import NodeObserved, Observation
from schemas.runs import Outcome, RunGpu
from schemas.store import Output
from warpvane.simulator.demo_fleet.assigned_groups import owner_names
from warpvane.simulator.demo_fleet.plan import Assignment, DemoCluster
from warpvane.simulator.past_faults import past_attempt, past_fault, past_outage
from warpvane.simulator.world import World


class _Trouble(NamedTuple):
    days_ago: float
    work: str
    cause: str
    # Of the work's GPUs.
    gpu: int
    # How long its node was out, or its run was hung or slow.
    hours: float
    # None if nobody acknowledged it.
    answer_minutes: int | None


# One card keeps failing, and is the lemon. The other faults are the ordinary luck of a fleet.
_TROUBLES = (
    _Trouble(26, "video-diffusion", "Xid 79", 3, 2.5, 9),
    _Trouble(20, "video-diffusion", "Xid 48", 3, 1.5, 4),
    _Trouble(14.5, "video-diffusion", "Xid 79", 3, 5, 22),
    _Trouble(10, "video-diffusion", "Xid 74", 3, 2, 6),
    _Trouble(5.8, "video-diffusion", "Xid 79", 3, 4.5, 7),
    _Trouble(2.6, "video-diffusion", "Xid 48", 3, 3, 3),
    _Trouble(17, "molecule-gen", "Xid 119", 2, 1, 12),
    _Trouble(4.2, "protein-fold", "Xid 74", 6, 2, 18),
    _Trouble(11.5, "pretrain-70b", "hang", 9, 2, 31),
    _Trouble(3.4, "pretrain-70b", "hang", 3, 6, 48),
    _Trouble(5.1, "weather-model", "hang", 1, 3, None),
    _Trouble(1.7, "weather-model", "power brake", 4, 8, 14),
)
_EVICTED_DAYS_AGO = (12, 6, 4, 2)
# Of an hour. A run stands still for the first after its GPU breaks, until a collective times out.
_STOPPED_SHARE, _REDONE_SHARE, _SLOWED_SHARE = 0.15, 0.75, 0.3


@dataclass
class _Job:
    account: Account
    assignment: Assignment
    gpus: list[GpuRef]
    busy_ms: dict[int, int] = field(default_factory=dict)
    start_ms: int = 0
    end_ms: int = 0
    has_failed: bool = False
    was_evicted: bool = False


class PastEviction(NamedTuple):
    at_ms: int
    victim: Account
    # The work that started on the same GPUs.
    waiter: Account
    gpus: list[GpuRef]
    # Of the victim's last hour.
    idle_share: float


class PastTroubles:
    """`output` has no incident. They are in `incidents`, each with the minutes until it was acknowledged."""

    def __init__(self, demo: DemoCluster, world: World, ledger: Iterable[LedgerDelta], until_ms: int) -> None:
        self._demo, self.output = demo, Output()
        self.incidents: list[tuple[Incident, int | None]] = []
        self._jobs = self._find_jobs(world, ledger)
        for trouble in _TROUBLES:
            if own := [each for each in self._jobs if each.assignment.name == trouble.work]:
                add = self._break if trouble.cause.startswith("Xid") else self._disturb
                add(trouble, own, until_ms - int(trouble.days_ago * DAY_MS))
        self.output.nodes.sort(key=lambda each: each.at_ms)
        days_ago = _EVICTED_DAYS_AGO if demo.scheduler == "kubernetes" else ()
        self.evictions = [o for days in days_ago if (o := self._evict(until_ms - int(days * DAY_MS)))]
        for job in self._jobs:
            self._add_attempt(job, until_ms)

    def _evict(self, near_ms: int) -> PastEviction | None:
        """Of the runs that made way for the next within a day of that time, the one that wasted most."""
        starting, found = {(job.start_ms, job.gpus[0]): job for job in self._jobs}, []
        for job in self._jobs:
            if abs(job.end_ms - near_ms) < DAY_MS and (waiter := starting.get((job.end_ms, job.gpus[0]))):
                idle_share = 1 - job.busy_ms.get(job.end_ms - HOUR_MS, 0) / len(job.gpus) / HOUR_MS
                found.append(
                    (PastEviction(job.end_ms, job.account, waiter.account, job.gpus, idle_share), job)
                )
        if wasteful := [each for each in found if each[0].idle_share > 0.5]:
            eviction, job = max(wasteful, key=lambda each: each[0].idle_share * len(each[0].gpus))
            job.was_evicted = True
            return eviction
        return None

    def _places(self, world: World) -> Iterator[tuple[str, Assignment, list[GpuRef]]]:
        gpus = [
            GpuRef(node.name, o.index, o.uuid, o.pci) for node in world.nodes for o in node.inventory.gpus
        ]
        first = 0
        for pool in self._demo.pools:
            for assignment in pool.assignments:
                if assignment.is_numbered:
                    yield pool.name, assignment, gpus[first : first + assignment.gpus]
                first += assignment.gpus

    def _find_jobs(self, world: World, ledger: Iterable[LedgerDelta]) -> list[_Job]:
        places = {
            (pool, *owner_names(self._demo, o, o.name)): (o, gpus) for pool, o, gpus in self._places(world)
        }
        jobs: dict[Account, _Job] = {}
        for each in ledger:
            account = each.account
            if place := places.get((account.pool, account.namespace, account.workload.rpartition("-")[0])):
                job = jobs.setdefault(account, _Job(account, *place, start_ms=each.hour_ms))
                job.end_ms = each.hour_ms + each.minutes * MINUTE_MS
                if each.state == "busy":
                    job.busy_ms[each.hour_ms] = each.gpu_ms
                elif each.hour_ms == job.start_ms and job.assignment.use != "notebooks":
                    time = RunTime(
                        each.hour_ms, each.minutes, account, account.workload, "start_up", each.gpu_ms
                    )
                    self.output.run_times.append(time)
        return list(jobs.values())

    def _lose(self, job: _Job, hour_ms: int, share: float, *measures: Measure) -> float:
        """Returns the GPU-hours."""
        gpu_ms = int(share * job.busy_ms.get(hour_ms, 0))
        self.output.run_times += (
            RunTime(hour_ms, 60, job.account, job.account.workload, o, gpu_ms) for o in measures
        )
        return gpu_ms / HOUR_MS

    def _add(self, trouble: _Trouble, job: _Job, span_ms: tuple[int, int], gpu_hours: float) -> Incident:
        account = job.account
        incident = past_fault(
            self._demo.cluster,
            job.gpus[trouble.gpu],
            trouble.cause,
            *span_ms,
            **{
                name: getattr(account, name) for name in ("namespace", "workload", "team", "pool", "capacity")
            },
            user=job.assignment.user or None,
            run=account.workload,
            blocked_gpus=len(job.gpus),
            lost_gpu_hours={account.model: round(gpu_hours, 3)},
        )
        self.incidents.append((incident, trouble.answer_minutes))
        return incident

    def _break(self, trouble: _Trouble, jobs: list[_Job], near_ms: int) -> None:
        """It ends the run that was to end nearest that time with its node free afterwards."""
        gaps_ms = {o.end_ms: later.start_ms - o.end_ms for o, later in pairwise(jobs)}
        ending = [o for o in jobs if gaps_ms.get(o.end_ms) and o.end_ms - HOUR_MS in o.busy_ms]
        if not (job := min(ending, key=lambda o: abs(o.end_ms - near_ms), default=None)) or job.has_failed:
            return
        job.has_failed, hour_ms = True, job.end_ms - HOUR_MS
        lost = self._lose(job, hour_ms, _STOPPED_SHARE, "waiting", "hardware")
        self._lose(job, hour_ms, _REDONE_SHARE, "redone")
        at_ms = job.end_ms - int(_STOPPED_SHARE * HOUR_MS)
        back_ms = job.end_ms + min(int(trouble.hours * HOUR_MS), gaps_ms[job.end_ms] - 7 * MINUTE_MS)
        incident = self._add(trouble, job, (at_ms, back_ms - 5 * MINUTE_MS), lost)
        node = incident.nodes[0]
        healthy = Observation(scheduler=self._scheduler, pool=job.account.pool)
        if all(each.node != node for each in self.output.nodes):
            self.output.nodes.append(NodeObserved(node, jobs[0].start_ms, healthy))
        self.output.nodes += past_outage(node, healthy, job.end_ms, back_ms, incident)

    def _disturb(self, trouble: _Trouble, jobs: list[_Job], near_ms: int) -> None:
        length_ms = int(trouble.hours * HOUR_MS)
        starts = [(job, at_ms) for job in jobs for at_ms in job.busy_ms if at_ms + length_ms in job.busy_ms]
        if starts:
            job, start_ms = min(starts, key=lambda each: abs(each[1] - near_ms))
            share, measures = (
                (1, ("waiting", "hang")) if trouble.cause == "hang" else (_SLOWED_SHARE, ("slowdown",))
            )
            hours_ms = range(start_ms, start_ms + length_ms, HOUR_MS)
            lost = sum(self._lose(job, each, share, *measures) for each in hours_ms)
            self._add(trouble, job, (start_ms, start_ms + length_ms), lost)

    @property
    def _scheduler(self) -> Literal["", "kubernetes", "slurm"]:
        return "" if self._demo.scheduler == "none" else self._demo.scheduler

    def _add_attempt(self, job: _Job, until_ms: int) -> None:
        account, gpus = job.account, defaultdict[str, tuple[RunGpu, ...]](tuple)
        for ref in job.gpus:
            gpus[ref.node] += (RunGpu(ref, account.model),)
        was_stopped = job.was_evicted or job.end_ms >= until_ms
        ending: Outcome = "failed" if job.has_failed else "stopped" if was_stopped else "succeeded"
        attempt = past_attempt(
            self._demo.cluster,
            account.workload,
            gpus,
            (job.start_ms, job.end_ms),
            ending if self._scheduler else "unknown",
            source=self._scheduler or "bindings",
            **{
                name: getattr(account, name) for name in ("namespace", "workload", "team", "pool", "capacity")
            },
            user=job.assignment.user,
            workload_class=job.assignment.workload_class,
        )
        self.output.attempts[attempt.id] = attempt
