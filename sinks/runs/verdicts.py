"""Puts a failure down to its cause, from the exit and the faults around it."""

from collections.abc import Sequence
from typing import NamedTuple

from schemas.clock import MINUTE_MS
from schemas.incidents import name_gpus
from schemas.runs import (
    BEFORE_EXIT_MS,
    EVICTED,
    GPU_OUT_OF_MEMORY,
    NODE_LOST,
    OUT_OF_MEMORY,
    OUT_OF_TIME,
    PREEMPTED,
    REQUEUED,
    SIGKILL_CODE,
    SIGTERM_CODE,
    Attempt,
    Exit,
    FailureCause,
    HardwareState,
    Sign,
    Verdict,
    overused,
)
from schemas.text import duration
from sinks.runs.signs import MEMORY_KINDS

# Kubelet's own reasons for a pod whose program never ran.
_NEVER_RAN = ("UnexpectedAdmissionError", "OutOf", "NodeAffinity", "StartError", "ContainerStatusUnknown")


class _Cause(NamedTuple):
    cause: FailureCause | None
    is_settled: bool
    reason: str
    culprits: Sequence[Sign] = ()


def judge(attempt: Attempt, signs: tuple[Sign, ...]) -> Verdict:
    """`signs` come strongest first."""
    if (exit := attempt.exit) is None or attempt.outcome in ("running", "succeeded"):
        return Verdict()
    standing = [each for each in signs if not each.is_dismissed]
    faults = [each for each in standing if each.blame != "application"]
    hardware, note = _hardware(attempt, exit, standing, faults)
    found = _cause(attempt, exit, standing, faults, hardware)
    lost = [exit.node] if found.cause == "hardware" and exit.reason in NODE_LOST and exit.node else []
    return Verdict(
        cause=found.cause,
        is_settled=found.is_settled,
        hardware=hardware,
        reason=found.reason,
        hardware_note="" if found.culprits else note,
        blamed_nodes=tuple(dict.fromkeys(each.node for each in found.culprits) or lost),
        blamed_gpus=tuple(dict.fromkeys(gpu for each in found.culprits for gpu in each.gpus)),
        signs=signs,
    )


def _told(sign: Sign, exit: Exit) -> str:
    apart_s = (sign.at_ms - exit.at_ms) / 1000
    when = f"{duration(abs(apart_s))} {'after' if apart_s > 0 else 'before'} the exit"
    return f"{when if abs(apart_s) >= 1 else 'At the exit'}: {sign.summary}"


def _hardware(
    attempt: Attempt, exit: Exit, signs: Sequence[Sign], faults: Sequence[Sign]
) -> tuple[HardwareState, str]:
    if own := [each for each in faults if each.bearing in ("own", "old")]:
        is_known = any(each.blame != "unknown" for each in own)
        lead = "Its hardware had trouble, which alone doesn't show that this ended it."
        return "faulty" if is_known else "unknown", f"{lead} {_told(own[0], exit)}"
    if possible := [each for each in faults if each.bearing == "possible"]:
        return "unknown", f"A GPU that may have been one of its own had a fault. {_told(possible[0], exit)}"
    if xids := [each for each in signs if each.kind == "xid" and each.blame == "application"]:
        lead = "Its GPU logged an Xid that programs usually cause, though a failing GPU can too."
        return "unknown", lead if xids[0].is_fatal else f"{lead} {_told(xids[0], exit)}"
    if exit.reason in NODE_LOST:
        return "unknown", ""
    if attempt.unwatched is None and attempt.is_followed:
        return "unknown", "No fault has been seen so far, but one may be logged up to five minutes later."
    if attempt.unwatched != "" or not attempt.gpus:
        gap = attempt.unwatched or "its GPUs"
        return "unknown", f"No fault was seen, but Warpvane wasn't watching {gap} throughout."
    if fatal := [each for each in faults if each.is_fatal]:
        lead = "Its own GPUs had no fault, but another GPU of its node did, which can disturb the rest."
        return "unknown", f"{lead} {_told(fatal[0], exit)}"
    return (
        "fine",
        "The hardware was fine: its GPUs and the kernel log were watched, and showed no fault of theirs.",
    )


def _cause(
    attempt: Attempt, exit: Exit, signs: Sequence[Sign], faults: Sequence[Sign], hardware: HardwareState
) -> _Cause:
    fatal = [each for each in faults if each.is_fatal and each.bearing == "own"]
    broken = [each for each in fatal if each.blame != "unknown"]
    before = [each for each in broken if each.at_ms <= exit.at_ms]
    has_hung = any(each.kind == "hang" for each in signs)
    if exit.outcome == "stopped":
        lead = "It was stopped after its hardware had failed."
        return _broke(before, exit, has_hung, lead) if before else _Cause(None, True, "")
    if exit.outcome == "unknown":
        lead = "Nothing reported how it exited"
        if broken:
            return _broke(broken, exit, False, f"{lead}, but it ended as its hardware failed.")
        return _Cause(None, False, f"{lead}, so it may have finished or failed.")
    if exit.reason in OUT_OF_MEMORY:
        return _Cause(
            "host_memory", True, "It used more of the host's memory than was allowed. That is not GPU memory."
        )
    if exit.reason in PREEMPTED:
        return _Cause("preemption", True, "The scheduler gave its GPUs to other work.")
    if exit.reason in OUT_OF_TIME:
        if before and has_hung:
            return _broke(before, exit, True, "It hung on failed hardware until its time ran out.")
        return _Cause(
            "time_limit", True, "It was hung when its time ran out." if has_hung else "Its time ran out."
        )
    if exit.reason in EVICTED:
        return (
            _broke(before, exit, True, "It was evicted after its hardware had failed.")
            if before
            else _evicted(attempt, exit)
        )
    if broken:
        is_close = any(
            o.at_ms >= exit.at_ms - BEFORE_EXIT_MS - MINUTE_MS or o.kind == "gpu_lost" for o in broken
        )
        return _broke(broken, exit, is_close or has_hung)
    if exit.reason in NODE_LOST:
        if attempt.capacity == "spot":
            return _Cause("preemption", False, "Its node was a spot node, which was most likely taken back.")
        reason = (
            "Its node stopped answering or was removed. Nothing shows whether it broke or was turned off."
        )
        return _Cause("hardware", False, reason, fatal)
    if fatal:
        reason = f"Its node had trouble whose origin is unknown. {_told(fatal[0], exit)}"
        return _Cause("unknown", False, reason)
    return _own_failure(attempt, exit, signs, faults, hardware)


def _broke(culprits: Sequence[Sign], exit: Exit, is_settled: bool, lead: str = "") -> _Cause:
    """When one GPU fails, the job's other nodes soon log errors of their links to it."""
    first = culprits[0]
    cause: FailureCause = "driver" if first.blame == "driver" else "hardware"
    there = [each for each in culprits if each.node == first.node and each.incident_id == first.incident_id]
    return _Cause(cause, is_settled, f"{lead} {_told(first, exit)}".lstrip(), there)


def _evicted(attempt: Attempt, exit: Exit) -> _Cause:
    said = exit.detail.lower()
    if "resource: memory" in said or "memorypressure" in said:
        return _Cause("host_memory", True, "Its node ran short of host memory. That is not GPU memory.")
    if overused(exit.reason, exit.detail):
        return _Cause("application", True, "It wrote more to its local disk than it had asked for.")
    taken_back = attempt.capacity == "spot" and exit.reason != "EvictionByEvictionAPI"
    reason = (
        "Its spot node was taken back." if taken_back else "The platform took its node or its place there."
    )
    return _Cause("preemption", True, reason)


def _own_failure(
    attempt: Attempt, exit: Exit, signs: Sequence[Sign], faults: Sequence[Sign], hardware: HardwareState
) -> _Cause:
    if exit.reason == GPU_OUT_OF_MEMORY:
        return _Cause("gpu_memory", True, "Its termination message says that it ran out of GPU memory.")
    if suspects := [each for each in faults if each.is_fatal and each.bearing in ("possible", "old")]:
        where = (
            "that may have been its own" if suspects[0].bearing == "possible" else "that had failed earlier"
        )
        return _Cause("unknown", False, f"It may be the program, or a GPU {where}.")
    if errors := [each for each in signs if each.is_fatal and each.blame == "application"]:
        return _Cause("application", True, f"Its own code failed on the GPU. {_told(errors[0], exit)}")
    if exit.reason.startswith(_NEVER_RAN):
        return _Cause("unknown", False, "Kubernetes couldn't start it, or lost track of it.")
    if attempt.displaced_by and exit.code in (None, 0, SIGKILL_CODE, SIGTERM_CODE):
        other = attempt.displaced_by.removeprefix("slurm/")
        return _Cause("preemption", False, f"Job {other} took its place as soon as it was requeued.")
    if exit.code in (SIGKILL_CODE, SIGTERM_CODE):
        sender = "a person, a failed probe or the kernel when the host ran out of memory"
        sender = sender if exit.code == SIGKILL_CODE else "a person, a launcher or a failed probe"
        return _Cause("unknown", False, f"Something killed it, such as {sender}. Nothing recorded which.")
    if not exit.code:
        doubt = "Slurm doesn't say whether it was preempted or requeued by hand."
        return _Cause("unknown", False, doubt if exit.reason == REQUEUED else "No exit code was reported.")
    growth = [each for each in signs if each.kind in MEMORY_KINDS]
    if attempt.full_gpu:
        full = f"The memory of {name_gpus([attempt.full_gpu])} was full just before the exit"
        if growth:
            return _Cause("gpu_memory", True, f"{full}. {growth[0].summary}")
        return _Cause(
            "gpu_memory",
            False,
            f'{full}. Look for "out of memory" in its log, since some programs fill it by design.',
        )
    if growth:
        return _Cause("gpu_memory", False, f"Its GPU memory was running out. {growth[0].summary}")
    has_hung = any(each.kind == "hang" for each in signs)
    if has_hung and len(attempt.gpus) > 1:
        return _Cause("application", False, "It had hung, which the network between its nodes can cause too.")
    hung = "hung, and then " * has_hung
    reason = f"The program {hung}exited with an error of its own, so its log should say why."
    if hardware == "fine":
        return _Cause("application", True, reason)
    return _Cause("application", False, "The program exited with an error, and nothing else explains it.")
