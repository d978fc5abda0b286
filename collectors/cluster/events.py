"""Reads Kubernetes Events about waiting work: an autoscaler's answer, and a quota's refusal."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from collectors.cluster.api import Json
from collectors.cluster.objects import MAX_REASON_CHARS
from collectors.cluster.owners import Owner, Owners, controller_of
from collectors.cluster.requests import is_gpu, read_amounts, reported
from schemas.clock import MINUTE_MS, to_ms
from schemas.cluster import Pod, QueuedWork, Refusal, Scaling
from schemas.text import MAX_NAME_CHARS

# Most of a cluster's events, which the server then needn't send.
FIELDS = "source!=kubelet,source!=default-scheduler,reason!=SuccessfulCreate"
MAX_REFUSALS = 100
# A controller that is refused tries again within 1,000 s, so one that is quiet for longer has stopped.
_REPEATS_WITHIN_MS = 20 * MINUTE_MS
# The cluster autoscaler's words, and then Karpenter's.
_AT_MAX = re.compile(
    r"max node group size reached|max cluster [^:]{1,80} limit reached|max total nodes"
    r"|exceed limits for nodepool|limits have been exhausted for nodepool"
)
_OVER_QUOTA = re.compile(r"exceeded quota: \S+, requested: (\S{1,400}), used: \S+, limited: \S+")


class Note(Struct, frozen=True):
    """One Kubernetes Event. Exactly one of the last three fields is set."""

    namespace: str
    # A pod's uid, a PodGroup's name, or a workload.
    about: str
    at_ms: int
    scaling: Scaling | None = None
    refusal: Refusal | None = None
    queue_full: str = ""


def read_event(item: Json, owners: Owners) -> Note | None:
    about, reason, message = item["involvedObject"], item.get("reason", ""), item.get("message", "")
    namespace, kind = item["metadata"]["namespace"], about.get("kind")
    first = item.get("firstTimestamp") or item.get("eventTime") or item["metadata"]["creationTimestamp"]
    last = (item.get("series") or {}).get("lastObservedTime") or item.get("lastTimestamp") or first
    first_ms, at_ms = (to_ms(datetime.fromisoformat(each)) for each in (first, last))
    if kind == "Pod" and (scaling := _scaling(reason, message)):
        return Note(namespace, about.get("uid", ""), at_ms, scaling)
    if kind == "PodGroup" and "queue resource quota insufficient" in message:
        return Note(namespace, about["name"], at_ms, queue_full=message[:MAX_REASON_CHARS])
    if reason.startswith("Failed") and (over := _OVER_QUOTA.search(message[: 4 * MAX_REASON_CHARS])):
        asked = (each.removeprefix("requests.").partition("=") for each in over[1].split(","))
        if requests := reported(read_amounts({name: amount for name, _, amount in asked if is_gpu(name)})):
            # As the pod would have been, had it been made.
            pod = {
                "name": "",
                "uid": "",
                "namespace": namespace,
                "ownerReferences": [about | {"controller": True}],
            }
            ownership, maker = owners.ownership(pod), controller_of(pod) or Owner("", "")
            names = (
                ownership.top.name,
                maker.kind,
                maker.name,
                maker.uid,
                ownership.top.kind,
                ownership.cron_run,
            )
            workload, *whose = (each.lstrip("/")[:MAX_NAME_CHARS] for each in names)
            refusal = Refusal(namespace, workload, first_ms, requests, over[0][:MAX_REASON_CHARS], *whose)
            return Note(namespace, workload, at_ms, refusal=refusal)
    return None


def _scaling(reason: str, message: str) -> Scaling | None:
    said = message[:MAX_REASON_CHARS]
    if reason == "TriggeredScaleUp" or (reason == "Nominated" and "nodeclaim/" in message):
        return Scaling("adding", said)
    if reason == "FailedScaleUp" or (reason == "NotTriggerScaleUp" and "after failed scale-up" in message):
        return Scaling("failed", said)
    if reason == "NotTriggerScaleUp" or message.startswith("Failed to schedule pod, "):
        return Scaling("at_max" if _AT_MAX.search(message) else "declined", said)
    return None


def _in_order(notes: Sequence[Note]) -> list[Note]:
    """Times are whole seconds, so a tie must not be left to the order in which they were listed."""
    return sorted(notes, key=lambda note: (note.at_ms, repr(note)))


def with_notes(
    notes: Sequence[Note], pods: Sequence[Pod], queued: Sequence[QueuedWork], now_ms: int
) -> Iterator[Pod | QueuedWork]:
    ordered = _in_order(notes)
    scaling = {note.about: note.scaling for note in ordered if note.scaling}
    full = {
        (note.namespace, note.about): note.queue_full
        for note in ordered
        if note.queue_full and now_ms - note.at_ms <= _REPEATS_WITHIN_MS
    }
    for pod in pods:
        yield replace(pod, scaling=scaling[pod.uid]) if pod.state == "waiting" and pod.uid in scaling else pod
    for work in queued:
        said = full.get((work.namespace, work.name))
        yield replace(work, reason=said) if said and work.state == "waiting" else work


def refusals(notes: Sequence[Note], pods: Sequence[Pod], now_ms: int) -> tuple[Refusal, ...]:
    """The oldest refusals. A workload that has made a pod since its last refusal is left out."""
    refused = _in_order([note for note in notes if note.refusal])
    made_ms: dict[tuple[str, str], int] = defaultdict(int)
    for pod in pods if refused else ():
        made_ms[pod.namespace, pod.workload] = max(made_ms[pod.namespace, pod.workload], pod.created_ms)
    found: dict[tuple[str, str], Refusal] = {}
    last_ms: dict[tuple[str, str], int] = {}
    for note in refused:
        if note.refusal and note.at_ms >= made_ms[key := (note.namespace, note.about)]:
            since_ms = min(note.refusal.since_ms, found.get(key, note.refusal).since_ms)
            found[key], last_ms[key] = replace(note.refusal, since_ms=max(since_ms, made_ms[key])), note.at_ms
    going_on = (each for key, each in found.items() if now_ms - last_ms[key] <= _REPEATS_WITHIN_MS)
    return tuple(
        sorted(going_on, key=lambda each: (each.since_ms, each.namespace, each.workload))[:MAX_REFUSALS]
    )
