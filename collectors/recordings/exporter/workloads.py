"""From a pod's name to its workload, with no API server to ask."""

import re
from collections.abc import Set
from typing import NamedTuple

from msgspec.structs import replace

from collectors.bindings.exporter_labels import pod_allocation
from collectors.bindings.processes import job_binding
from collectors.cluster.kinds import KINDS, Kind
from collectors.gpus.reading import Consumer
from schemas.events import Binding
from schemas.text import qualified

# Kubernetes leaves vowels and look-alike digits out of the names that it makes up, so no word passes for one.
_MADE_UP = "[bcdfghjklmnpqrstvwxz2456789]"
_DEPLOYMENT_POD = re.compile(rf"(.+)-{_MADE_UP}{{8,10}}-{_MADE_UP}{{5}}")
_GENERATED_POD = re.compile(rf"(.+?)(?:-\d{{8}})?-{_MADE_UP}{{5}}")
# kube-state-metrics gives no group. Reversed, so that `Job` is the built-in one.
_KINDS = {name.partition("/")[2]: kind for name, kind in reversed(KINDS.items())}

Named = tuple[str, str]


class Owner(NamedTuple):
    kind: str
    name: str


class Workloads:
    """`pod_owners`, `job_owners` and `users` are by namespace and name, and hold what Prometheus knows."""

    def __init__(self) -> None:
        self.pod_owners: dict[Named, Owner] = {}
        self.job_owners: dict[Named, Owner] = {}
        self.users: dict[Named, str] = {}
        self._allocations: dict[Consumer, Binding] = {}

    def learn(
        self, pod_owners: dict[Named, Owner], job_owners: dict[Named, Owner], users: dict[Named, str]
    ) -> None:
        self.pod_owners |= pod_owners
        self.job_owners |= job_owners
        self.users |= users
        if pod_owners or users:
            self._allocations.clear()

    def keep_only(self, pods: Set[Named]) -> None:
        self.pod_owners = {pod: owner for pod, owner in self.pod_owners.items() if pod in pods}
        self.users = {pod: user for pod, user in self.users.items() if pod in pods}
        jobs = {(namespace, owner.name) for (namespace, _), owner in self.pod_owners.items()}
        self.job_owners = {job: owner for job, owner in self.job_owners.items() if job in jobs}
        self._allocations.clear()

    def allocation(self, consumer: Consumer) -> Binding:
        if consumer not in self._allocations:
            self._allocations[consumer] = (
                self._pod(consumer.namespace, consumer.pod)
                if consumer.pod
                else job_binding(consumer.slurm_job, "", consumer.slurm_user, f"job {consumer.slurm_job}")
            )
        return self._allocations[consumer]

    def _pod(self, namespace: str, pod: str) -> Binding:
        allocation = replace(pod_allocation(namespace, pod), user=self.users.get((namespace, pod), ""))
        if not (owner := self.pod_owners.get((namespace, pod)) or _guess_owner(pod)):
            return allocation
        if owner.kind == "Job":
            owner = self.job_owners.get((namespace, owner.name), owner)
        workload_class = _KINDS.get(owner.kind, Kind()).workload_class
        name = owner.name
        if owner.kind == "ReplicaSet":
            name = re.sub(f"(?<=.)-{_MADE_UP}{{6,10}}$", "", name)
        run = qualified(namespace, f"{owner.kind}/{name}") if workload_class == "training" else allocation.run
        return replace(allocation, run=run, workload=name, workload_class=workload_class)


def _guess_owner(pod: str) -> Owner | None:
    """Never a gang: `worker-0` and `worker-1` are as often replicas, and would be compared as ranks."""
    if match := _DEPLOYMENT_POD.fullmatch(pod):
        return Owner("Deployment", match[1])
    return Owner("", match[1]) if (match := _GENERATED_POD.fullmatch(pod)) else None
