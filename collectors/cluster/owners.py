"""From a pod to the workload that a person would name."""

from functools import lru_cache
from typing import NamedTuple, get_args
from urllib.parse import quote

from collectors.cluster.api import FORBIDDEN, NOT_FOUND, Api, ApiError, Json
from schemas.cluster import WorkloadClass

# The owners that are read, for their own owner and their labels. Volcano's Job has another group.
_READ_KINDS = {
    "apps/ReplicaSet": "replicasets",
    "batch/Job": "jobs",
    "apps/StatefulSet": "statefulsets",
    "jobset.x-k8s.io/JobSet": "jobsets",
    "ray.io/RayCluster": "rayclusters",
}
_CLASSES: dict[str, WorkloadClass] = {
    "apps/Deployment": "inference",
    "leaderworkerset.x-k8s.io/LeaderWorkerSet": "inference",
    "ray.io/RayService": "inference",
    "batch/Job": "batch",
    "batch/CronJob": "batch",
    "ray.io/RayJob": "batch",
    "jobset.x-k8s.io/JobSet": "training",
    "trainer.kubeflow.org/TrainJob": "training",
    "kubeflow.org/PyTorchJob": "training",
    "kubeflow.org/MPIJob": "training",
    "kubeflow.org/TFJob": "training",
    "batch.volcano.sh/Job": "training",
    "kubeflow.org/Notebook": "interactive",
}
_BY_NAME: dict[str, WorkloadClass] = {name: name for name in get_args(WorkloadClass)}
_MAX_DEPTH = 8


class Owner(NamedTuple):
    kind: str
    name: str
    uid: str


class Lineage(NamedTuple):
    top: Owner
    run: str
    workload_class: WorkloadClass
    # The pod's labels, over those of the owners that were read.
    labels: dict[str, str]


class _Read(NamedTuple):
    controller: Json | None
    labels: dict[str, str]


def controller_of(metadata: Json) -> Json | None:
    return next((ref for ref in metadata.get("ownerReferences") or () if ref.get("controller")), None)


class Owners:
    def __init__(self, api: Api) -> None:
        self._api = api
        # By uid, so a later object of the same name is read anew.
        self._read = lru_cache(maxsize=20_000)(self._fetch)

    def _fetch(self, path: str, uid: str) -> _Read | None:
        try:
            metadata = self._api.get(path)["metadata"]
        except ApiError as error:
            if error.status not in (FORBIDDEN, NOT_FOUND):
                raise
            return None
        return _Read(controller_of(metadata), metadata.get("labels") or {})

    def lineage(self, metadata: Json, class_label: str) -> Lineage:
        labels: dict[str, str] = metadata.get("labels") or {}
        chain = [Owner("/Pod", metadata["name"], metadata["uid"])]
        ref = controller_of(metadata)
        if group := labels.get("leaderworkerset.sigs.k8s.io/name"):
            # Its workers are owned by way of the leader's pod, so the label is the shorter road.
            chain.append(Owner("leaderworkerset.x-k8s.io/LeaderWorkerSet", group, ""))
            ref = None
        while ref and len(chain) < _MAX_DEPTH:
            kind = f"{ref['apiVersion'].rpartition('/')[0]}/{ref['kind']}"
            chain.append(Owner(kind, ref["name"], ref["uid"]))
            if kind not in _READ_KINDS:
                break
            # Anyone who can make a pod can write its owner reference, so it must not steer the request.
            version, name = quote(ref["apiVersion"]), quote(ref["name"], safe="")
            path = f"/apis/{version}/namespaces/{metadata['namespace']}/{_READ_KINDS[kind]}/{name}"
            if (read := self._read(path, ref["uid"])) is None:
                chain += _from_labels(chain[-1], labels)
                break
            ref, labels = read.controller, read.labels | labels
        top = chain[-1]
        labelled = _BY_NAME.get(labels.get(class_label, "").lower())
        return Lineage(top, _run(chain, labelled), labelled or _CLASSES.get(top.kind, "unknown"), labels)


def _from_labels(unread: Owner, labels: dict[str, str]) -> list[Owner]:
    """The owner of one that is already deleted, or that we may not read."""
    if unread.kind == "apps/ReplicaSet" and (suffix := labels.get("pod-template-hash")):
        return [Owner("apps/Deployment", unread.name.removesuffix(f"-{suffix}"), "")]
    if unread.kind == "batch/Job" and (name := labels.get("jobset.sigs.k8s.io/jobset-name")):
        return [Owner("jobset.x-k8s.io/JobSet", name, unread.uid)]
    if unread.kind == "ray.io/RayCluster" and (name := labels.get("ray.io/originated-from-cr-name")):
        return [Owner(f"ray.io/{labels.get('ray.io/originated-from-crd', 'RayJob')}", name, "")]
    return []


def _run(chain: list[Owner], labelled: WorkloadClass | None) -> str:
    """Ranks share a run. Replicas, a plain Job's parallel pods and Ray's actors each have their own."""
    if gang := next((owner for owner in reversed(chain) if _CLASSES.get(owner.kind) == "training"), None):
        return gang.uid
    # An indexed Job is as often a sweep, so its pods are ranks only where a label says so.
    return chain[1].uid if labelled == "training" and len(chain) > 1 and chain[1].uid else chain[0].uid
