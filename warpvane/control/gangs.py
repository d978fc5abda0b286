"""Groups pods into gangs, which are evicted whole or not at all."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from collectors.cluster.api import Json
from schemas.cluster import Pod

# Labels or annotations. The pods of one namespace that agree in all of a row's are one gang.
_MARKS = (
    ("scheduling.k8s.io/group-name",),
    ("scheduling.x-k8s.io/pod-group",),
    ("pod-group.scheduling.sigs.k8s.io",),
    ("kueue.x-k8s.io/pod-group-name",),
    ("pod-group-name",),
    ("volcano.sh/job-name",),
    ("jobset.sigs.k8s.io/jobset-name",),
    ("training.kubeflow.org/job-name",),
    ("leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/group-index"),
)
_INDEXED = "batch.kubernetes.io/job-completion-index"
# As the coscheduling plugin and Volcano word a gang's least size, for a pod or for its group.
_LEAST_SIZE = re.compile(r"(?:minMember of group|valid: \d+, min): (\d{1,9})|\b(\d{1,9}) minAvailable")
_SUCCEEDED = re.compile(r"\b(\d{1,9}) Succeeded")

GangKey = tuple[str, ...]


def gang_keys_of(metadata: Json) -> frozenset[GangKey]:
    marks = (metadata.get("annotations") or {}) | (metadata.get("labels") or {})
    gang_keys = {
        (metadata["namespace"], row[0], *(marks[name] for name in row))
        for row in _MARKS
        if all(map(marks.get, row))
    }
    # The watcher tells ranks from a sweep, but may not yet have seen every pod. Taking a sweep for a gang
    # can only spare a pod or take an idle one.
    if _INDEXED in marks:
        gang_keys.update(
            (ref["uid"],) for ref in metadata.get("ownerReferences") or () if ref.get("controller")
        )
    return frozenset(gang_keys)


def members_needed(verdict: str) -> int:
    """How many unfinished pods a gang needs before any is placed, or 0 if its scheduler doesn't say."""
    if not (least := _LEAST_SIZE.search(verdict)):
        return 0
    # Volcano counts the members that have succeeded.
    return int(least[1] or least[2]) - sum(map(int, _SUCCEEDED.findall(verdict)))


def join(gang_keys: Iterable[tuple[str, frozenset[GangKey]]], stored: Mapping[str, Pod]) -> list[list[str]]:
    """Takes each pod's UID and gang keys, and returns each gang's UIDs. A lone pod is a gang of one."""
    own = {uid: each | ({(stored[uid].run,)} if uid in stored else set()) for uid, each in gang_keys}
    bound: dict[GangKey, list[str]] = defaultdict(list)
    for uid, each in own.items():
        for key in each:
            bound[key].append(uid)
    gangs = []
    for first in list(own):
        gang, reached = [], [first]
        while reached:
            if (uid := reached.pop()) in own:
                gang.append(uid)
                reached += [peer for key in own.pop(uid) for peer in bound.pop(key, ())]
        gangs += [gang] if gang else []
    return gangs
