"""What doctor was asked to check, and what kind of place it finds itself in."""

import os
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from warpvane.settings.all import Settings


class Part(StrEnum):
    DRIVER = "driver"
    KERNEL_LOG = "kernel-log"
    KUBELET = "kubelet"
    PROMETHEUS = "prometheus"
    KUBERNETES = "kubernetes"
    SLURM = "slurm"
    KAFKA = "kafka"
    DATABASE = "database"
    CHANNELS = "channels"


class Service(StrEnum):
    COLLECT = "collect"
    COLLECT_CLUSTER = "collect-cluster"
    PROCESS = "process"
    NOTIFY = "notify"
    SERVE = "serve"
    RECLAIM = "reclaim"
    REPAIR = "repair"
    WATCH = "watch"


# The parts that each service can't do without, and those that it uses where they exist.
_PARTS = {
    Service.COLLECT: ({Part.DRIVER, Part.KAFKA}, {Part.KERNEL_LOG, Part.KUBELET, Part.KUBERNETES}),
    Service.COLLECT_CLUSTER: ({Part.KUBERNETES, Part.KAFKA}, set()),
    Service.PROCESS: ({Part.KAFKA, Part.DATABASE}, set()),
    Service.NOTIFY: ({Part.DATABASE}, {Part.KAFKA, Part.CHANNELS}),
    Service.SERVE: ({Part.DATABASE}, {Part.KUBERNETES}),
    Service.RECLAIM: ({Part.KUBERNETES, Part.DATABASE}, set()),
    Service.REPAIR: ({Part.KUBERNETES, Part.DATABASE}, set()),
    Service.WATCH: (
        {Part.DRIVER, Part.DATABASE},
        {Part.KERNEL_LOG, Part.KUBELET, Part.KUBERNETES, Part.CHANNELS},
    ),
}
_OF_A_NODE = {Part.DRIVER, Part.KERNEL_LOG, Part.KUBELET}
_READERS = {Service.COLLECT, Service.WATCH}
# A service may wait for longer, but nobody who runs doctor should have to.
ANSWER_S = 10


@dataclass(frozen=True)
class Scope:
    settings: Settings
    parts: frozenset[Part]
    services: frozenset[Service]
    deadline_s: float
    send_test: bool = False
    # Whether a flag or a variable names the broker, be it at the default address.
    names_kafka: bool = False

    def _parts_of(self, service: Service) -> tuple[set[Part], set[Part]]:
        if service is Service.COLLECT_CLUSTER and self.settings.slurm.enabled:
            return {Part.SLURM, Part.KAFKA}, set()
        if service is Service.REPAIR and self.repairs_slurm:
            return {Part.SLURM, Part.DATABASE}, set()
        return _PARTS[service]

    def uses(self, part: Part) -> bool:
        if part is Part.PROMETHEUS:
            return not self.services or bool(self.services & _READERS)
        return not self.services or any(part in set.union(*self._parts_of(each)) for each in self.services)

    def needs(self, part: Part) -> bool:
        """Such a part is tried wherever we are, and fails where it would otherwise be skipped."""
        if part is Part.KAFKA and Service.NOTIFY in self.services and self.settings.notify.publish_anomalies:
            return True
        if part is Part.CHANNELS and self.send_test:
            return True
        if self.leaves_to_prometheus(part):
            return False
        if part is Part.PROMETHEUS and self.settings.prometheus.url and self.services & _READERS:
            return True
        return part in self.parts or any(part in self._parts_of(each)[0] for each in self.services)

    def leaves_to_prometheus(self, part: Part) -> bool:
        return part in _OF_A_NODE and bool(self.settings.prometheus.url) and part not in self.parts

    @property
    def is_for_a_node(self) -> bool:
        return bool(self.services & _READERS) and not self.settings.prometheus.url

    @property
    def runs_the_watcher(self) -> bool:
        """`watch --prometheus` is taken to do so wherever it has been given an account."""
        has_account = self.has_pods_token or self.has_kubeconfig or Part.KUBERNETES in self.parts
        in_watch = Service.WATCH in self.services and bool(self.settings.prometheus.url) and has_account
        return in_watch or Service.COLLECT_CLUSTER in self.services

    @property
    def repairs_slurm(self) -> bool:
        return bool(self.settings.repair.partitions) or self.settings.slurm.enabled

    @property
    def has_own_account(self) -> bool:
        """Whether a service that was asked for calls Kubernetes under its own name."""
        repairs = Service.REPAIR in self.services and not self.repairs_slurm
        return repairs or self.runs_the_watcher or Service.RECLAIM in self.services

    @property
    def in_pod(self) -> bool:
        return "KUBERNETES_SERVICE_HOST" in os.environ

    @property
    def has_kubeconfig(self) -> bool:
        return bool(self.settings.kubernetes.kubeconfig or self.settings.kubernetes.context)

    @property
    def has_pods_token(self) -> bool:
        return self.in_pod and os.access(Path(self.settings.collect.service_account_dir, "token"), os.F_OK)

    @property
    def in_container(self) -> bool:
        root = Path(self.settings.collect.proc_dir, "self/root")
        return self.in_pod or any(
            os.access(root / mark, os.F_OK) for mark in (".dockerenv", "run/.containerenv")
        )

    def is_anothers_secret(self, part: Part, path: str) -> bool:
        """Containers often share one settings file, while each is given only the secrets of its service."""
        unasked = not self.services and not self.needs(part)
        return bool(path) and unasked and self.in_container and not os.access(path, os.F_OK)
