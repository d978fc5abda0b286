"""Reads when a pod last started, and how it last exited."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from collectors.cluster.api import Json
from collectors.cluster.owners import Owners
from collectors.cluster.requests import is_gpu, is_sidecar
from schemas.clock import to_ms
from schemas.runs import GPU_OUT_OF_MEMORY, SIGKILL_CODE, SIGTERM_CODE

_KILLED = SIGKILL_CODE, SIGTERM_CODE
_DEADLINE = "DeadlineExceeded"
# As PyTorch, CUDA, ROCm, CuPy, JAX and TensorFlow put it.
_OUT_OF_GPU_MEMORY = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|(CUDA|HIP)_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|hipErrorOutOfMemory|CUBLAS_STATUS_ALLOC_FAILED|(torch|cuda|cuda\.memory)\.OutOfMemoryError"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor[^\n]{0,300}GPU"
)


class PodExit(NamedTuple):
    reason: str
    code: int | None
    detail: str
    at_ms: int
    # Its deletion was asked for while it still ran.
    was_deleted: bool


def _time_ms(text: str | None) -> int:
    return max(to_ms(datetime.fromisoformat(text)), 0) if text else 0


def _condition(item: Json, name: str) -> Json:
    conditions = (item.get("status") or {}).get("conditions") or ()
    return next((each for each in conditions if (each["type"], each.get("status")) == (name, "True")), {})


def _has_gpus(container: Json) -> bool:
    resources = container.get("resources", {})
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    return bool(resources.get("claims")) or any(is_gpu(name) and n != "0" for name, n in amounts.items())


def _statuses(item: Json) -> list[Json]:
    status = item.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def own_containers(item: Json) -> list[Json]:
    """Their statuses, but for sidecars, whose exits leave the work on the GPUs running."""
    spec, statuses = item["spec"], _statuses(item)
    beside = [*spec.get("containers", ()), *filter(is_sidecar, spec.get("initContainers", ()))]
    # A sidecar that fails before the pod runs may be what keeps it from starting.
    if item.get("status", {}).get("phase") == "Pending" or not any(map(_has_gpus, beside)):
        return statuses
    sidecars = {each.get("name") for each in beside if not _has_gpus(each)}
    return [each for each in statuses if each.get("name") not in sidecars]


def started_ms(item: Json, containers: Sequence[Json]) -> int:
    """When it was given its node, or when one of its own containers last restarted."""
    status = item.get("status", {})
    restarted = (
        each
        for each in status.get("containerStatuses", ())
        if each.get("restartCount") and each in containers
    )
    states = (state for each in restarted for state in each.get("state", {}).values())
    if restarted_ms := max((_time_ms(each.get("startedAt")) for each in states), default=0):
        return restarted_ms
    return _time_ms(_condition(item, "PodScheduled").get("lastTransitionTime") or status.get("startTime"))


def read_exit(item: Json, containers: Iterable[Json], owners: Owners) -> PodExit:
    metadata, status = item["metadata"], item.get("status", {})
    phase = status.get("phase")
    end = _last_exit(containers, has_succeeded=phase == "Succeeded")
    if phase == "Failed" and not end.get("exitCode"):
        end = _last_exit(_statuses(item), has_succeeded=False)
    code, at_ms = end.get("exitCode"), _time_ms(end.get("finishedAt"))
    was_deleted = False
    if asked_ms := _time_ms(metadata.get("deletionTimestamp")):
        asked_ms -= 1000 * metadata.get("deletionGracePeriodSeconds", 0)
        # Times are in whole seconds, and an operator may delete a pod within the second of its failure.
        came_after = at_ms > asked_ms or (code in _KILLED and at_ms in (0, asked_ms))
        was_deleted = phase not in ("Succeeded", "Failed") or came_after
    # A pod that is preempted or drained exits with 137 or 143, through no fault of its own.
    disruption = _condition(item, "DisruptionTarget") or _condition(item, "TerminationTarget")
    if at_ms and phase in ("Succeeded", "Failed") and at_ms < _time_ms(disruption.get("lastTransitionTime")):
        disruption = {} if not status.get("reason") else disruption
    reason = disruption.get("reason") or status.get("reason") or ""
    reason = "WorkloadEvicted" if reason.startswith("WorkloadEvicted") else reason
    if was_deleted and not reason and _is_past_deadline(owners.job_with_deadline(metadata), asked_ms):
        reason = _DEADLINE
    detail = (status.get("message") or disruption.get("message") or "") if reason else ""
    return PodExit(reason or _reason_of(end), code, detail, at_ms, was_deleted)


def _reason_of(end: Json) -> str:
    """The message can be the program's output, so nothing of it is kept but this one fact."""
    has_failed = end.get("reason") == "Error" and end.get("exitCode") not in (0, *_KILLED)
    if has_failed and _OUT_OF_GPU_MEMORY.search(end.get("message") or ""):
        return GPU_OUT_OF_MEMORY
    return str(end.get("reason", ""))


def _is_past_deadline(job: Json | None, at_ms: int) -> bool:
    """A Job's controller deletes its pods before it says why, and the pods never learn."""
    began_ms = _time_ms(job.get("status", {}).get("startTime")) if job else 0
    return bool(
        job and began_ms and began_ms + 1000 * job["spec"].get("activeDeadlineSeconds", 2**40) <= at_ms
    )


def _last_exit(containers: Iterable[Json], has_succeeded: bool) -> Json:
    """Of each container's latest exit, the most telling."""
    states = ((each.get("state", {}), each.get("lastState", {})) for each in containers)
    exits = [end for now, last in states if (end := now.get("terminated") or last.get("terminated"))]

    def rank(end: Json) -> tuple[bool, bool, str]:
        code = end.get("exitCode", 0)
        # Sidecars are killed once the main container has ended, however that went.
        is_own = code not in _KILLED or end.get("reason") == "OOMKilled"
        return (code == 0) == has_succeeded, is_own, end.get("finishedAt") or ""

    return max(exits, key=rank, default={})
