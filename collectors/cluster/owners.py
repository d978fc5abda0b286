"""Follows a pod's owner references to the workload that a person would name."""

import logging
import math
import re
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, get_args

from collectors.cluster.api import NO_ANSWER, NOT_FOUND, UNAUTHORIZED, Api, ApiError, Json
from collectors.cluster.kinds import KINDS, LEADER_WORKER_SET, Kind
from collectors.cluster.users import user_in
from collectors.settings import KubernetesSettings
from schemas.cluster import WorkloadClass

logger = logging.getLogger(__name__)

_BY_NAME: dict[str, WorkloadClass] = {name: name for name in get_args(WorkloadClass)}
_MAX_DEPTH = 8
_MAX_REMEMBERED = 50_000
_RELABEL_S, _RETRY_S = 600, 60
# Anyone who can make a pod can write its owner reference, so it must not steer the request.
PATH_PART = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


class Owner(NamedTuple):
    kind: str
    name: str
    uid: str = ""
    version: str = "v1"


class Ownership(NamedTuple):
    top: Owner
    run: str
    workload_class: WorkloadClass
    team: str
    user: str = ""
    cost_centre: str = ""
    cron_run: str = ""


class _Read(NamedTuple):
    controller: Owner | None
    labels: dict[str, str]
    has_ranks: bool = False
    has_deadline: bool = False


@dataclass(slots=True)
class _Memory:
    read: _Read | None = None
    good_until_s: float = 0.0


def controller_of(metadata: Json) -> Owner | None:
    for ref in metadata.get("ownerReferences") or ():
        group, _, version = ref["apiVersion"].rpartition("/")
        # A static pod is owned by its node, which is no workload.
        if ref.get("controller") and (group, ref["kind"]) != ("", "Node"):
            return Owner(f"{group}/{ref['kind']}", ref["name"], ref["uid"], version)
    return None


class Owners:
    """Not thread-safe."""

    def __init__(self, api: Api, settings: KubernetesSettings) -> None:
        self._api = api
        self._class_label = settings.class_label
        self._user_label = settings.user_label
        self._owner_labels = settings.team_label, settings.user_label, settings.cost_centre_label
        # By uid as well, so a later object of the same name is read anew.
        self._memory_of = lru_cache(_MAX_REMEMBERED)(lambda path, uid: _Memory())
        self._unreadable: set[str] = set()

    def ownership(self, metadata: Json) -> Ownership:
        """The nearest label wins: the object's own, then its owners', then its namespace's."""
        namespace, own_labels = metadata["namespace"], self._labels_of(metadata)
        chain, labels = [Owner("/Pod", metadata["name"], metadata["uid"])], own_labels
        owner, has_ranks = controller_of(metadata), False
        if name := own_labels.get("leaderworkerset.sigs.k8s.io/name"):
            # Its workers are owned by way of the leader's pod, so reading the label saves several requests.
            owner = Owner(LEADER_WORKER_SET, name)
        while owner and len(chain) < _MAX_DEPTH:
            chain.append(owner)
            if not (kind := KINDS.get(owner.kind)):
                break
            read = self._read_owner(namespace, owner) or _Read(_from_labels(owner, own_labels), {})
            owner, labels = read.controller if kind.climbs else None, read.labels | labels
            has_ranks |= read.has_ranks
        if read_namespace := self._read(f"/api/v1/namespaces/{namespace}", Owner("/Namespace", ""), True):
            labels = read_namespace.labels | labels
        labelled = _BY_NAME.get(labels.get(self._class_label, "").lower())
        implied = next(filter(lambda name: name != "unknown", map(_class_of, reversed(chain))), None)
        team, user, cost_centre = (labels.get(name, "") for name in self._owner_labels)
        cron_run = chain[-2].name if chain[-1].kind == "batch/CronJob" else ""
        workload_class = labelled or implied or "unknown"
        run = _run(chain, labelled == "training" or (has_ranks and labelled is None))
        return Ownership(chain[-1], run, workload_class, team, user, cost_centre, cron_run)

    def job_with_deadline(self, metadata: Json) -> Json | None:
        """The pod's Job as it is now, if that has a deadline. Its start moves when it is resumed."""
        owner, namespace = controller_of(metadata), metadata["namespace"]
        if not (owner and owner.kind == "batch/Job"):
            return None
        if not ((read := self._read_owner(namespace, owner)) and read.has_deadline):
            return None
        try:
            return self._api.whole(f"/apis/batch/{owner.version}/namespaces/{namespace}/jobs/{owner.name}")
        except ApiError as error:
            if error.status != NOT_FOUND:
                self._do_without(owner.kind, error)
            return None

    def _labels_of(self, metadata: Json) -> dict[str, str]:
        """With the user's label filled in from wherever else the object names its user."""
        labels: dict[str, str] = metadata.get("labels") or {}
        user = user_in(labels, metadata.get("annotations") or {}, self._user_label)
        return labels | {self._user_label: user} if user else labels

    def _read_owner(self, namespace: str, owner: Owner) -> _Read | None:
        if not (PATH_PART.fullmatch(owner.name) and PATH_PART.fullmatch(owner.version)):
            return None
        group, _, kind = owner.kind.partition("/")
        path = f"/apis/{group}/{owner.version}/namespaces/{namespace}/{kind.lower()}s/{owner.name}"
        return self._read(path, owner, KINDS[owner.kind].lasts)

    def _read(self, path: str, owner: Owner, lasts: bool) -> _Read | None:
        """A deleted owner stays cached, so that its last pods keep their workload's name."""
        memory = self._memory_of(path, owner.uid)
        if time.monotonic() < memory.good_until_s:
            return memory.read
        keep_s = _RELABEL_S if lasts else math.inf
        try:
            # Only a Job's spec says whether its pods are ranks.
            found = (
                self._api.whole(path) if owner.kind == "batch/Job" else {"metadata": self._api.metadata(path)}
            )
            metadata = found["metadata"]
            if owner.uid in ("", metadata.get("uid")):
                wanted = self._class_label, *self._owner_labels
                labels = {name: text for name, text in self._labels_of(metadata).items() if name in wanted}
                spec = found.get("spec", {})
                memory.read = _Read(
                    controller_of(metadata), labels, _has_ranks(spec), "activeDeadlineSeconds" in spec
                )
        except ApiError as error:
            if error.status != NOT_FOUND:
                self._do_without(owner.kind, error)
                keep_s = _RETRY_S
        memory.good_until_s = time.monotonic() + keep_s
        return memory.read

    def _do_without(self, kind: str, error: ApiError) -> None:
        """A missing right or a broken operator must not hide pods. A server in trouble is waited for."""
        built_in = "." not in kind
        if error.status in (NO_ANSWER, UNAUTHORIZED, 429) or (built_in and error.status >= 500):
            raise error
        if kind not in self._unreadable:
            self._unreadable.add(kind)
            logger.warning("%s; so some workloads may lack their name, team or class", error)


def _class_of(owner: Owner) -> WorkloadClass:
    return KINDS.get(owner.kind, Kind()).workload_class


def _from_labels(unread: Owner, labels: dict[str, str]) -> Owner | None:
    """Guesses the owner of an object that is already deleted, or that we may not read."""
    if unread.kind == "apps/ReplicaSet" and (suffix := labels.get("pod-template-hash")):
        return Owner("apps/Deployment", unread.name.removesuffix(f"-{suffix}"))
    if unread.kind == "batch/Job" and (name := labels.get("jobset.sigs.k8s.io/jobset-name")):
        uid = labels.get("jobset.sigs.k8s.io/jobset-uid", unread.uid)
        return Owner("jobset.x-k8s.io/JobSet", name, uid, "v1alpha2")
    if unread.kind == "ray.io/RayCluster" and (name := labels.get("ray.io/originated-from-cr-name")):
        return Owner(f"ray.io/{labels.get('ray.io/originated-from-crd', 'RayJob')}", name)
    return None


def _has_ranks(job_spec: Json) -> bool:
    """Ranks all run at once and fail together. An Indexed Job that works otherwise is a sweep."""
    return (
        job_spec.get("completionMode") == "Indexed"
        and job_spec.get("parallelism", 1) >= job_spec.get("completions", 1)
        and "backoffLimitPerIndex" not in job_spec
    )


def _run(chain: list[Owner], is_rank: bool) -> str:
    """Ranks share a run. Replicas, a sweep's tasks and Ray's actors each have their own."""
    if gang := next((owner for owner in reversed(chain) if _class_of(owner) == "training"), None):
        return gang.uid
    return chain[1].uid if is_rank and len(chain) > 1 and chain[1].uid else chain[0].uid
