"""Reads an exit from a pod or a Slurm job, and finds the one that set off a job's other ranks."""

from collections.abc import Iterable

from schemas.clock import MINUTE_MS
from schemas.cluster import Pod
from schemas.runs import (
    DELETED,
    GPU_OUT_OF_MEMORY,
    NODE_LOST,
    OUT_OF_MEMORY,
    SIGKILL_CODE,
    SIGTERM_CODE,
    STOPPED,
    TAKEN_AWAY,
    Exit,
    Outcome,
)

# Ranks notice a dead peer within seconds, while the peer itself may take its grace period to exit.
_TOGETHER_MS = MINUTE_MS
# Kubernetes gives up on a node after about six minutes.
_NODE_LOST_WITHIN_MS = 10 * MINUTE_MS


def no_later(reported_ms: int, latest_ms: int) -> int:
    """A scheduler's time may be missing, or by a clock that is ahead of the log's."""
    return reported_ms if 0 < reported_ms < latest_ms else latest_ms


def outcome_of(reason: str, code: int | None) -> Outcome:
    if reason in STOPPED:
        return "stopped"
    if code == 0 and reason not in TAKEN_AWAY | OUT_OF_MEMORY:
        return "succeeded"
    return "failed" if reason or code else "unknown"


def pod_exit(pod: Pod, now_ms: int) -> Exit:
    """Of a pod that has finished, or whose container has."""
    reason, code = pod.exit_reason, pod.exit_code
    if pod.deleted and reason not in TAKEN_AWAY | OUT_OF_MEMORY:
        reason = DELETED
    outcome = outcome_of(reason, code)
    if outcome == "unknown" and pod.state != "finished":
        outcome = "failed"
    return Exit(no_later(pod.exited_ms, now_ms), outcome, reason, code, pod.exit_detail, pod.name, pod.node)


def removal_exit(pod: Pod, now_ms: int) -> Exit:
    """Of a pod that is gone though it never finished. Any exit code that it has is an earlier life's."""
    if pod.exit_reason in TAKEN_AWAY:
        return Exit(now_ms, "failed", pod.exit_reason, None, pod.exit_detail, pod.name, pod.node)
    if pod.deleted:
        return Exit(now_ms, "stopped", DELETED, pod=pod.name, node=pod.node)
    return Exit(now_ms, "unknown", pod=pod.name, node=pod.node)


def first_exit(exits: Iterable[Exit]) -> Exit | None:
    found = list(exits)
    bad = [each for each in found if each.outcome in ("failed", "stopped")]
    if not bad:
        return max(found, key=lambda each: (each.outcome == "succeeded", each.at_ms), default=None)
    first_ms = min(each.at_ms for each in bad)

    def rank(exit: Exit) -> tuple[bool, bool, int, bool, str]:
        within_ms = _NODE_LOST_WITHIN_MS if exit.reason in NODE_LOST else _TOGETHER_MS
        is_close = exit.at_ms - first_ms <= within_ms
        has_reason = is_close and exit.reason in TAKEN_AWAY | OUT_OF_MEMORY | {GPU_OUT_OF_MEMORY}
        # An operator deletes the other ranks when one fails, and times are in whole seconds.
        was_killed = exit.outcome == "stopped" or exit.code in (SIGKILL_CODE, SIGTERM_CODE)
        return not has_reason, not is_close, exit.at_ms, was_killed, exit.pod

    return min(bad, key=rank)
