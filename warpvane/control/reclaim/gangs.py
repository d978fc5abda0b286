"""Which pods stand or fall together."""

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

Tie = tuple[str, ...]


def ties_of(metadata: Json) -> frozenset[Tie]:
    marks = (metadata.get("annotations") or {}) | (metadata.get("labels") or {})
    ties = {
        (metadata["namespace"], row[0], *(marks[name] for name in row))
        for row in _MARKS
        if all(map(marks.get, row))
    }
    # The watcher tells ranks from a sweep, but may not yet have seen every pod. Taking a sweep for a gang
    # can only spare a pod or take an idle one.
    if _INDEXED in marks:
        ties.update((ref["uid"],) for ref in metadata.get("ownerReferences") or () if ref.get("controller"))
    return frozenset(ties)


def join(ties: Iterable[tuple[str, frozenset[Tie]]], stored: Mapping[str, Pod]) -> list[list[str]]:
    """From each pod's UID and ties to the gangs' UIDs. A pod with no peer is a gang of one."""
    own = {uid: each | ({(stored[uid].run,)} if uid in stored else set()) for uid, each in ties}
    bound: dict[Tie, list[str]] = defaultdict(list)
    for uid, each in own.items():
        for tie in each:
            bound[tie].append(uid)
    gangs = []
    for first in list(own):
        gang, reached = [], [first]
        while reached:
            if (uid := reached.pop()) in own:
                gang.append(uid)
                reached += [peer for tie in own.pop(uid) for peer in bound.pop(tie, ())]
        gangs += [gang] if gang else []
    return gangs
