"""The work that waits. A PodGroup or a Kueue Workload stands for its pods, so nothing counts twice."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from schemas.cluster import (
    Constraints,
    FleetObject,
    Pod,
    QueuedWork,
    Refusal,
    Scaling,
    SlurmJob,
    Watcher,
    WorkloadClass,
)
from schemas.text import qualified

Source = Literal["pod", "volcano", "kueue", "refused", "slurm"]
# These say how much of each virtual GPU is wanted, and are no GPUs themselves.
_PART_OF_GPU = re.compile(r"/(gpumem|gpucores|vgpu-memory|vgpu-cores)")


def is_part(resource: str) -> bool:
    return bool(_PART_OF_GPU.search(resource))


def gpu_units(requests: Mapping[str, float]) -> dict[str, float]:
    """Whole GPUs, MIG slices, time slices and virtual GPUs."""
    return {
        name: count
        for name, count in sorted(requests.items())
        if count > 0 and "/" in name and not is_part(name)
    }


class Shape(NamedTuple):
    """So many pods that are alike. With no `constraints`, nothing is known of where they may go."""

    requests: tuple[tuple[str, float], ...]
    constraints: Constraints | None
    pods: int = 1
    # Whether each needs a node of its own.
    spread: bool = False


class Work(NamedTuple):
    key: str
    source: Source
    namespace: str
    name: str
    workload: str
    since_ms: int
    # In all.
    requests: Mapping[str, float]
    # Empty where it isn't known what GPUs it wants, as for a claim.
    shapes: tuple[Shape, ...]
    reason: str
    queue: str = ""
    priority: int | None = None
    team: str = ""
    workload_class: WorkloadClass = "unknown"
    gated: bool = False
    scaling: Scaling | None = None
    # Whether it is a group that says how many GPUs it needs to start.
    has_minimum: bool = False
    slurm: SlurmJob | None = None
    user: str = ""
    pods: tuple[str, ...] = ()

    @property
    def jobs(self) -> int:
        """A Slurm array stands for its tasks, and a job in a long queue for like ones behind it."""
        return self.slurm.jobs if self.slurm else 1

    @property
    def job(self) -> str:
        return qualified(self.namespace, self.workload)


def refusal_key(namespace: str, workload: str) -> str:
    return f"refused/{namespace}/{workload}"


def shape_of(pod: Pod) -> Shape:
    return Shape(tuple(sorted(pod.requests.items())), pod.constraints)


def waiting_work(objects: Iterable[FleetObject]) -> list[Work]:
    """Oldest first."""
    pods: list[Pod] = []
    queued: list[QueuedWork] = []
    admitted: set[tuple[str, str]] = set()
    found: list[Work] = []
    for each in objects:
        if isinstance(each, Pod):
            if each.state == "waiting" and not each.slurm:
                pods.append(each)
            elif each.state == "waiting" and each.slurm and not each.is_held:
                found.append(of_slurm_job(each, each.slurm))
        elif isinstance(each, Watcher):
            found += map(_of_refusal, each.refusals)
        elif isinstance(each, QueuedWork) and each.state == "waiting":
            queued.append(each)
        elif isinstance(each, QueuedWork) and each.state == "running":
            admitted.add((each.namespace, each.workload))
    queued.sort(key=lambda each: each.key)
    by_name = {(each.namespace, each.name): each.key for each in queued}
    by_workload = {(each.namespace, each.workload): each.key for each in queued if each.scheduler == "kueue"}
    members: dict[str | None, list[Pod]] = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: pod.name):
        job = pod.namespace, pod.workload
        if pod.pod_group:
            members[by_name.get((pod.namespace, pod.pod_group))].append(pod)
        else:
            # A pod may be of an earlier run, which has been admitted. One that Kueue holds may own its entry.
            entry = by_workload.get(job) if pod.gated or job not in admitted else None
            members[by_workload.get((pod.namespace, pod.name), entry)].append(pod)
    entered = {(each.namespace, each.workload) for each in queued}
    found = [each for each in found if (each.namespace, each.workload) not in entered]
    found += [*map(_of_pod, members[None]), *(_of_entry(each, members[each.key]) for each in queued)]
    # Slurm's ids are numbers, so the shorter is the earlier.
    return sorted(found, key=lambda work: (work.since_ms, len(work.name) if work.slurm else 0, work.key))


def _of_pod(pod: Pod) -> Work:
    return Work(
        *(pod.key, "pod", pod.namespace, pod.name, pod.workload, pod.created_ms, pod.requests),
        shapes=(shape_of(pod),) if gpu_units(pod.requests) else (),
        reason=pod.reason,
        priority=pod.priority,
        team=pod.team,
        workload_class=pod.workload_class,
        gated=pod.gated,
        scaling=pod.scaling,
        user=pod.user,
        pods=() if pod.slurm else (pod.name,),
    )


def of_slurm_job(pod: Pod, job: SlurmJob) -> Work:
    work = _of_pod(pod)
    return work._replace(
        source="slurm",
        requests={name: amount * job.parts * job.jobs for name, amount in pod.requests.items()},
        shapes=tuple(shape._replace(pods=job.parts, spread=job.spread) for shape in work.shapes),
        queue=job.partition,
        slurm=job,
    )


def _of_entry(entry: QueuedWork, pods: Sequence[Pod]) -> Work:
    alike = Counter(map(shape_of, _needed_to_start(entry, pods)))
    total: dict[str, float] = defaultdict(float)
    for name, amount in (each for pod in pods for each in pod.requests.items()):
        total[name] += amount
    # A group's own reason often only counts its pods, whose reasons say what they lack.
    reasons = [entry.reason, *[pod.reason for pod in pods if pod.reason and not pod.gated][:1]]
    work = Work(
        *(entry.key, entry.scheduler, entry.namespace, entry.name, entry.workload, entry.created_ms),
        requests=entry.requests or dict(total),
        shapes=tuple(shape._replace(pods=count) for shape, count in alike.items()) or _loose(entry.requests),
        reason="; ".join(dict.fromkeys(filter(None, reasons))),
        queue=entry.queue,
        priority=entry.priority,
        scaling=next((pod.scaling for pod in pods if pod.scaling), None),
        has_minimum=bool(gpu_units(entry.requests)),
    )
    if not pods:
        return work
    priority = pods[0].priority if entry.priority is None else entry.priority
    return work._replace(
        priority=priority,
        team=pods[0].team,
        user=pods[0].user,
        workload_class=pods[0].workload_class,
        pods=tuple(pod.name for pod in pods),
    )


def _needed_to_start(entry: QueuedWork, pods: Sequence[Pod]) -> Iterator[Pod]:
    """An elastic group starts once it has the GPUs that it states, however many more pods it has."""
    lacking = gpu_units(entry.requests)
    for pod in pods:
        units = gpu_units(pod.requests)
        if any(lacking.get(name, 1) > 0 for name in units):
            lacking |= {name: lacking[name] - count for name, count in units.items() if name in lacking}
            yield pod


def _of_refusal(refusal: Refusal) -> Work:
    namespace, workload = refusal.namespace, refusal.workload
    names = refusal_key(namespace, workload), "refused", namespace, workload, workload
    return Work(*names, refusal.since_ms, refusal.requests, _loose(refusal.requests), refusal.reason)  # type: ignore[arg-type]


def _loose(requests: Mapping[str, float]) -> tuple[Shape, ...]:
    """Work that has no pods yet is taken to fit wherever there is one GPU."""
    return tuple(Shape(((name, 1),), None, round(count)) for name, count in gpu_units(requests).items())
