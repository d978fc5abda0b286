"""Which actions a target supports, and why not the others. Nothing here calls the cluster."""

import shlex
from typing import Literal, get_args

from msgspec import Struct

from schemas.text import counted, listed
from warpvane.control.actions.changes import (
    Change,
    Delete,
    Scale,
    SetPriority,
    SetPriorityClass,
    Toggle,
    VolcanoCommand,
)
from warpvane.control.actions.copies import Copy
from warpvane.control.actions.errors import UnsupportedError
from warpvane.control.actions.events_and_logs import DEFAULT_LINES
from warpvane.control.actions.kinds import DEACTIVATE, POD, SUPPORT, VOLCANO_JOB, WORKLOAD, Support
from warpvane.control.actions.kubectl import Kubectl, named
from warpvane.control.actions.runs import for_run
from warpvane.control.actions.targets import Target
from warpvane.control.reclaim.settings import ReclaimSettings

Action = Literal["events", "logs", "cancel", "hold", "release", "delete", "rerun", "priority", "reclaim"]
ACTIONS: tuple[Action, ...] = get_args(Action)
READS = "events", "logs"
_LABELS = {"events": "Scheduling events", "rerun": "Re-run"}


class Offer(Struct, frozen=True):
    action: Action
    label: str
    effect: str
    supported: bool
    why_not: str
    command: str
    needs_value: str
    reads: bool


def offer(target: Target, action: Action, kubectl: Kubectl, reclaim: ReclaimSettings) -> Offer:
    effect = command = needs_value = why_not = ""
    try:
        if target.address.kind == "run":
            effect, command = for_run(target.address.name, action, target.state)
            needs_value = "Priority (a whole number)" if action == "priority" else ""
        elif action in READS:
            effect, command = _read(target, action, kubectl)
        elif action == "reclaim":
            effect, command = _reclaim(target, kubectl, reclaim)
        else:
            change = change_for(target, action)
            effect, command, needs_value = change.effect(), change.command(kubectl), change.needs_value
            # Held work has no pods left by which to know it.
            if change.ref.uid or action != "release":
                command = kubectl.if_uid_matches(change.ref if change.ref.uid else target.start, command)
    except UnsupportedError as error:
        why_not = f"{str(error)[0].upper()}{str(error)[1:]}."
    label = _LABELS.get(action, action.capitalize())
    return Offer(action, label, effect, not why_not, why_not, command, needs_value, action in READS)


def change_for(target: Target, action: Action) -> Change:
    if action == "delete":
        return _delete(target)
    if action == "rerun":
        return _rerun(target)
    if target.state == "finished":
        raise UnsupportedError("it has ended")
    if action == "cancel":
        return _cancel(target)
    return _priority(target) if action == "priority" else _hold(target, action == "hold")


def _support(target: Target) -> Support:
    if target.owner.kind not in SUPPORT:
        if target.owner in (target.queue, ("", target.owner.name, "")):
            raise UnsupportedError("its owner isn't known")
        raise UnsupportedError(f"Warpvane doesn't know how to do that to {target.owner}")
    return SUPPORT[target.owner.kind]


def _cancel(target: Target) -> Change:
    if not (support := _support(target)).is_job:
        instead = "; hold it to stop its pods" if support.hold else ""
        raise UnsupportedError(f"{target.owner} is no job, so it is not deleted from here{instead}")
    with_pods = "" if target.is_bare else " with all its pods"
    return Delete(target.owner, f"{with_pods}, for good, and what isn't saved is lost")


def _delete(target: Target) -> Change:
    if target.start.kind != POD:
        raise UnsupportedError("only a pod is deleted by itself")
    if target.state == "finished":
        return Delete(target.start, ", which has ended, and its log")
    if target.is_bare:
        return Delete(target.start, ", and nothing makes it again")
    return Delete(target.start, f" alone, so that {target.owner} may replace it or count it as failed")


def _hold(target: Target, holds: bool) -> Change:
    if target.queue and target.queue.kind == WORKLOAD:
        if target.is_held_in_queue == holds:
            raise UnsupportedError("it is held already" if holds else "it is not held")
        if holds and (target.owner.kind == POD or target.owner == target.queue):
            raise UnsupportedError("Kueue can stop plain pods only by deleting them")
        return Toggle(target.queue, DEACTIVATE, holds)
    match _support(target).hold:
        case None if target.owner.kind == POD:
            raise UnsupportedError("Kubernetes can't hold a pod once it is made")
        case None:
            raise UnsupportedError(f"{target.owner} has no way to be held")
        case "scale":
            return Scale(target.owner, holds)
        case "command":
            return VolcanoCommand(target.owner, holds)
        case switch:
            return Toggle(target.owner, switch, holds)


def _rerun(target: Target) -> Change:
    if not (support := _support(target)).is_job:
        raise UnsupportedError(f"{target.owner} is no job; delete a pod to restart it")
    if support.no_copy:
        raise UnsupportedError(support.no_copy)
    if target.state != "finished":
        raise UnsupportedError("it hasn't ended")
    return Copy(target.owner)


def _priority(target: Target) -> Change:
    if target.queue and target.queue.kind == WORKLOAD:
        return SetPriority(target.queue)
    if target.owner.kind == VOLCANO_JOB:
        return SetPriorityClass(target.owner)
    if target.queue:
        return SetPriorityClass(target.queue)
    raise UnsupportedError(
        "a pod's priority can't be changed, and neither Kueue nor Volcano queues this work"
    )


def _read(target: Target, action: Action, kubectl: Kubectl) -> tuple[str, str]:
    if action == "events":
        if not target.start.kind:
            raise UnsupportedError("its owner isn't known")
        known = (each for each in (target.start, target.owner, target.queue) if each and each.kind)
        refs = {named(each): str(each) for each in known}
        effect = f"Shows what Kubernetes has lately said of {listed(list(refs.values()))}."
        return effect, "; ".join(kubectl("events", f"--for={each}") for each in refs)
    if target.start.kind != POD:
        raise UnsupportedError("only a pod has a log")
    if target.state == "waiting":
        raise UnsupportedError("it has no node yet, and so no log")
    # Left to itself, kubectl takes the first container, which is often a sidecar.
    flags = "--all-containers", "--prefix", "--ignore-errors", f"--tail={DEFAULT_LINES}"
    return f"Shows the end of the log of {target.start}.", kubectl("logs", target.start, *flags)


def _reclaim(target: Target, kubectl: Kubectl, settings: ReclaimSettings) -> tuple[str, str]:
    if target.start.kind != POD or target.state != "running":
        raise UnsupportedError("only a running pod can be reclaimed")
    if target.is_inference and not settings.inference:
        raise UnsupportedError("it serves requests, and reclaim.inference is off")
    others = len(target.ranks) - 1
    gang = (
        f"its gang, which has at least {counted(others, 'more pod')}" if others else "any gang that it is in"
    )
    effect = f"Evicts {target.start} now, with {gang}, if all are idle or underused and none is protected."
    # No kubectl command can tell what is idle or protected, so this one runs the code that the button does.
    pod = f"{target.address.namespace}/{target.start.name}"
    flags = {"cluster": target.address.cluster, "context": kubectl.context, "uid": target.start.uid}
    options = (f"--{flag}={value}" for flag, value in flags.items() if value)
    return effect, shlex.join(["warpvane", "reclaim", "evict", pod, *options])
