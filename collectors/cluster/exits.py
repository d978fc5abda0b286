"""Reads when a pod last started, and how it last exited."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from collectors.cluster.api import Json
from collectors.cluster.owners import Owners
from schemas.clock import to_ms
from schemas.runs import SIGKILL_CODE, SIGTERM_CODE

_KILLED = SIGKILL_CODE, SIGTERM_CODE
_DEADLINE = "DeadlineExceeded"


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


def started_ms(item: Json) -> int:
    """When it was given its node, or when one of its containers last restarted."""
    status = item.get("status", {})
    restarted = (each for each in status.get("containerStatuses", ()) if each.get("restartCount"))
    states = (state for each in restarted for state in each.get("state", {}).values())
    if restarted_ms := max((_time_ms(each.get("startedAt")) for each in states), default=0):
        return restarted_ms
    return _time_ms(_condition(item, "PodScheduled").get("lastTransitionTime") or status.get("startTime"))


def read_exit(item: Json, containers: Iterable[Json], owners: Owners) -> PodExit:
    metadata, status = item["metadata"], item.get("status", {})
    phase = status.get("phase")
    end = _last_exit(containers, has_succeeded=phase == "Succeeded")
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
    return PodExit(reason or end.get("reason", ""), code, detail, at_ms, was_deleted)


def _is_past_deadline(job: Json | None, at_ms: int) -> bool:
    """A Job's controller deletes its pods before it says why, and the pods never learn."""
    began_ms = _time_ms(job.get("status", {}).get("startTime")) if job else 0
    return bool(
        job and began_ms and began_ms + 1000 * job["spec"].get("activeDeadlineSeconds", 2**40) <= at_ms
    )


def _last_exit(containers: Iterable[Json], has_succeeded: bool) -> Json:
    """Of each container's latest exit, the most telling. Its message can be the program's output."""
    states = ((each.get("state", {}), each.get("lastState", {})) for each in containers)
    exits = [end for now, last in states if (end := now.get("terminated") or last.get("terminated"))]

    def rank(end: Json) -> tuple[bool, bool, str]:
        code = end.get("exitCode", 0)
        # Sidecars are killed once the main container has ended, however that went.
        is_own = code not in _KILLED or end.get("reason") == "OOMKilled"
        return (code == 0) == has_succeeded, is_own, end.get("finishedAt") or ""

    return max(exits, key=rank, default={})
