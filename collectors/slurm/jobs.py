"""Turns Slurm's jobs into the objects that stand for work in a cluster's state."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from msgspec.structs import replace

from collectors.bindings.processes import job_binding
from collectors.slurm.nodes import MAX_REASON_CHARS
from collectors.slurm.notation import gpu_indexes, host_resources, hosts, ranges
from collectors.slurm.records import Job, Number, number, words
from collectors.slurm.waiting import Request, constraints_of, request_of, wait_of
from schemas.cluster import SLURM_GPU, Pod, SlurmJob
from schemas.text import clean_name

# Of jobs that wait alike, only the first few are listed, and fewer where that would make too many in all.
MAX_ALIKE, MAX_WAITING = 100, 5_000
# An ended job's nodes are listed in one object, which must stay small.
_MAX_ENDED_NODES = 256
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD"}
# In the other states, Slurm or a person ended it, and its exit code says nothing of the program.
_EXITED = {"COMPLETED", "FAILED", "OUT_OF_MEMORY"}
_ENDED = _EXITED | {"CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "REVOKED"}
_SHELL = re.compile(r"(ba|z|tc|c|fi)?sh|interactive")


def read_jobs(jobs: Iterable[Job]) -> list[Pod]:
    found: list[Pod] = []
    alike: dict[Hashable, list[tuple[Job, Request]]] = defaultdict(list)
    for job in jobs:
        # Later releases list the base state first, and then its flags.
        states, request = words(job.job_state) or [""], request_of(job)
        if states[0] in _WAITING:
            if request:
                alike[_likeness(job, request)].append((job, request))
        elif states[0] not in _ENDED:
            found += _running(job, request, states)
        elif job.nodes and (gpus := request.gpus * request.parts if request else _held_gpus(job)):
            found.append(_ended(job, gpus, states[0]))
    listed = min(max(MAX_WAITING // max(len(alike), 1), 1), MAX_ALIKE)
    return found + [pod for members in alike.values() for pod in _first_in_line(members, listed)]


def is_on_its_nodes(job: Job) -> bool:
    """One that has ended or was requeued still is, until its processes have gone."""
    states = words(job.job_state) or [""]
    return "COMPLETING" in states or states[0] not in _WAITING | _ENDED


def _likeness(job: Job, request: Request) -> Hashable:
    owner, place = (job.account, job.user_id, job.qos), (job.partition, job.features, job.required_nodes)
    return *owner, *place, request, job.state_reason


def _first_in_line(members: list[tuple[Job, Request]], listed: int) -> Iterator[Pod]:
    """The last that is listed stands for those behind it too."""
    members.sort(key=lambda each: (-(number(each[0].priority) or 0), each[0].job_id))
    for place, (job, request) in enumerate(members[:listed], 1):
        behind = members[listed:] if place == listed else ()
        yield _waiting(job, request, sum(_may_start(other) for other, _ in behind))


def _own_id(job: Job) -> str:
    """As `squeue` shows it, but for an array's waiting tasks, whose list keeps changing."""
    if array := number(job.array_job_id):
        task = number(job.array_task_id)
        return f"{array}_{'*' if task is None else task}"
    leader = number(job.het_job_id)
    return f"{leader}+{number(job.het_job_offset) or 0}" if leader else str(job.job_id)


def _time_ms(seconds: Number) -> int:
    return 1000 * (number(seconds) or 0)


def _queued_ms(job: Job) -> int:
    """It has waited for GPUs only since its dependencies were met."""
    return max(_time_ms(job.submit_time), _time_ms(job.eligible_time))


def _common(job: Job) -> tuple[Pod, SlurmJob]:
    # Named as a node's collector names it, so that the two make one run.
    user = job.user_name or f"uid-{job.user_id}"
    names = job_binding(_own_id(job), *map(clean_name, (job.account, user, job.name)))
    pod = Pod(
        name=names.run,
        namespace=names.namespace,
        uid="",
        state="running",
        workload=names.workload,
        run=names.run,
        workload_class="interactive" if not job.batch_flag and _SHELL.fullmatch(job.name) else "unknown",
        team=names.team,
        user=names.user,
        created_ms=_time_ms(job.start_time),
        restarts=number(job.restart_cnt) or 0,
        # A requeue sets this anew.
        exited_ms=_time_ms(job.submit_time) if number(job.restart_cnt) else 0,
    )
    # The array's own number passes to its last task.
    ids = () if names.run.endswith("*") else (str(job.job_id), job.step_id.sluid if job.step_id else None)
    return pod, SlurmJob(tuple(filter(None, ids)), job.partition[:MAX_REASON_CHARS], job.qos)


def _running(job: Job, request: Request | None, states: list[str]) -> Iterator[Pod]:
    """A job that has its nodes to itself holds their GPUs without having asked."""
    indexes = list(map(gpu_indexes, job.gres_detail))
    if not (request or any(indexes)):
        return
    (pod, slurm), nodes = _common(job), hosts(job.nodes)
    if len(indexes) != len(nodes) or not any(indexes):
        indexes = []
    for place, node in enumerate(nodes):
        own = indexes[place] if indexes else ()
        count = request.gpus * request.parts / len(nodes) if request and not indexes else len(own)
        yield replace(
            pod,
            name=f"{pod.name}@{node}" if place else pod.name,
            state="starting" if "CONFIGURING" in states else "running",
            node=node,
            requests={SLURM_GPU: count, **host_resources(job.tres_alloc_str, len(nodes))},
            reason="" if states == ["RUNNING"] else "+".join(states),
            exit_reason="PREEMPTED" if number(job.preempt_time) else "",
            slurm=replace(slurm, gpus=own, started_ms=pod.created_ms, queued_ms=_queued_ms(job)),
        )


def _held_gpus(job: Job) -> int:
    return sum(len(gpu_indexes(each)) for each in job.gres_detail)


def _ended(job: Job, gpus: float, state: str) -> Pod:
    pod, slurm = _common(job)
    return replace(
        pod,
        state="finished",
        node=next(iter(hosts(job.nodes)), ""),
        requests={SLURM_GPU: gpus},
        exit_reason=state,
        exit_code=job.shell_exit_code if state in _EXITED else None,
        slurm=replace(
            slurm,
            started_ms=pod.created_ms,
            ended_ms=_time_ms(job.end_time),
            queued_ms=_queued_ms(job),
            nodes=tuple(hosts(job.nodes)[:_MAX_ENDED_NODES]),
            failed_node=job.failed_node,
        ),
    )


def _tasks_left(job: Job) -> int:
    return sum(map(len, ranges(job.array_task_string.partition("%")[0])))


def _may_start(job: Job) -> int:
    """An array with a limit, as in 1-500%4, wants no more than that at once."""
    if not job.array_task_string:
        return 1
    tasks, limit = _tasks_left(job), job.array_task_string.partition("%")[2]
    return max(min(tasks, int(limit)) if limit.isdecimal() else tasks, 1)


def _waiting(job: Job, request: Request, behind: int) -> Pod:
    (pod, slurm), said = _common(job), job.state_description
    # Slurm gives a launch that failed as a plain hold, and explains it only in the description.
    wait = "stuck" if wait_of(said) == "stuck" else wait_of(job.state_reason)
    reason = said if said.startswith(job.state_reason) else f"{job.state_reason}: {said}".removesuffix(": ")
    return replace(
        pod,
        state="waiting",
        priority=number(job.priority) or 0,
        created_ms=_time_ms(job.submit_time) if wait == "held" else _queued_ms(job),
        requests={SLURM_GPU: request.gpus, **host_resources(job.tres_req_str, request.parts)},
        reason=reason[:MAX_REASON_CHARS],
        # A job that is queued again keeps the code of its last attempt.
        exit_code=job.shell_exit_code or None,
        constraints=constraints_of(job, request),
        slurm=replace(
            slurm,
            wait=wait,
            parts=request.parts,
            spread=request.spread,
            jobs=_may_start(job) + behind,
            tasks_left=_tasks_left(job),
        ),
    )
