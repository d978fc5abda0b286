"""The Kubernetes rights of each account. A test keeps them the same as those that deploy/ grants."""

from itertools import product
from typing import NamedTuple


class Right(NamedTuple):
    verb: str
    resource: str
    group: str

    def __str__(self) -> str:
        """As `kubectl auth can-i` takes it."""
        name, slash, part = self.resource.partition("/")
        return f"{self.verb} {name}{'.' * bool(self.group)}{self.group}{slash}{part}"


def _all(verbs: str, resources: str, group: str = "") -> list[Right]:
    return [Right(verb, resource, group) for resource, verb in product(resources.split(), verbs.split())]


class Account(NamedTuple):
    manifest: str
    needed: list[Right]
    # The rights that the account can do without, by the feature that is then lost.
    optional: dict[str, list[Right]]
    # A right that no other account of ours has, by which this account is recognised under any name.
    telling: Right


_OWNERS = [
    *_all("get", "daemonsets deployments replicasets statefulsets", "apps"),
    *_all("get", "jobs", "batch"),
    *_all("get", "jobs", "batch.volcano.sh"),
    *_all("get", "jobsets", "jobset.x-k8s.io"),
    *_all("get", "mpijobs notebooks pytorchjobs tfjobs", "kubeflow.org"),
    *_all("get", "trainjobs", "trainer.kubeflow.org"),
    *_all("get", "leaderworkersets", "leaderworkerset.x-k8s.io"),
    *_all("get", "rayclusters rayjobs rayservices", "ray.io"),
]
_EVICTING = [
    *_all("list", "pods nodes namespaces"),
    *_all("list", "poddisruptionbudgets", "policy"),
    *_all("get", "persistentvolumeclaims persistentvolumes"),
    *_all("create", "events pods/eviction"),
]

WATCHER = Account(
    "deploy/rbac.yaml",
    _all("list watch", "pods nodes"),
    {
        "some workloads lack their name, team or class": [
            *_all("get", "namespaces"),
            *_all("get", "cronjobs", "batch"),
            *_OWNERS,
        ],
        "queued work is not shown": [
            *_all("list watch", "podgroups", "scheduling.volcano.sh"),
            *_all("list watch", "workloads", "kueue.x-k8s.io"),
        ],
        "autoscalers and quotas are not seen": _all("list watch", "events"),
    },
    Right("watch", "pods", ""),
)
RECLAIM = Account(
    "deploy/reclaim.yaml", [*_EVICTING, *_all("patch", "pods/status")], {}, Right("patch", "pods/status", "")
)
CORDON = Account("deploy/reclaim-cordon.yaml", _all("patch", "nodes"), {}, Right("patch", "nodes", ""))
REPAIR = Account(
    "deploy/repair.yaml",
    [
        *_all("list", "pods nodes"),
        *_all("create", "events pods/eviction"),
        *_all("patch", "nodes nodes/status"),
    ],
    {},
    Right("patch", "nodes/status", ""),
)
# In the namespace of the operator's CronJobs alone.
REPAIR_JOBS = [*_all("get", "cronjobs", "batch"), *_all("get create delete", "jobs", "batch")]
ACTIONS = Account(
    "deploy/actions.yaml",
    _all("get", "pods"),
    {
        "events or logs can't be read": [*_all("get", "pods/log"), *_all("list", "events")],
        "some work can't be found, cancelled, held or given a priority": [
            *_OWNERS,
            *_all("delete", "pods"),
            *_all("patch delete", "jobs", "batch"),
            *_all("patch delete", "jobs", "batch.volcano.sh"),
            *_all("patch delete", "jobsets", "jobset.x-k8s.io"),
            *_all("patch delete", "mpijobs pytorchjobs tfjobs", "kubeflow.org"),
            *_all("patch delete", "trainjobs", "trainer.kubeflow.org"),
            *_all("patch delete", "rayjobs", "ray.io"),
            *_all("patch", "rayclusters", "ray.io"),
            *_all("patch", "notebooks", "kubeflow.org"),
            *_all("patch", "deployments/scale replicasets/scale statefulsets/scale", "apps"),
            *_all("patch", "leaderworkersets/scale", "leaderworkerset.x-k8s.io"),
            *_all("get patch", "workloads", "kueue.x-k8s.io"),
            *_all("get patch", "podgroups", "scheduling.volcano.sh"),
            *_all("create", "commands", "bus.volcano.sh"),
            *_all("get", "priorityclasses", "scheduling.k8s.io"),
        ],
        "the page can't reclaim, or leave an Event": _EVICTING,
    },
    Right("get", "pods/log", ""),
)
