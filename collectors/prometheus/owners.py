"""Asks kube-state-metrics who owns the pods that hold GPUs, and who started them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from collectors.cluster.users import user_in
from collectors.gpus.dcgm_page import clean_labels
from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.queries import one_of
from collectors.recordings.exporter.workloads import Named, Owner, Workloads
from schemas.clock import MINUTE_MS

# Keeps a URL under the 8 KiB that proxies allow.
_NAMES_AT_ONCE = 50
# kube-state-metrics may be scraped later than the exporter is.
_SLACK_MS = 10 * MINUTE_MS

Labels = dict[str, str]


class Owners:
    """Fills one cluster's `Workloads`."""

    def __init__(self, api: PrometheusApi, workloads: Workloads, user_label: str) -> None:
        self._api = api
        self._user_label = user_label
        self._workloads = workloads
        # The start of the stretch in which each pod first held a GPU, and the end of the last.
        self._seen_ms: dict[Named, tuple[int, int]] = {}

    @property
    def unknown_pods(self) -> int:
        return len(self._seen_ms.keys() - self._workloads.pod_owners.keys())

    def find(
        self, pods: Mapping[Named, Labels], stretch: range, offered: set[str], in_cluster: list[str]
    ) -> None:
        """`pods` has the exporter's labels for each, and `offered` has the names of the server's metrics."""
        workloads = self._workloads
        seen_ms = {pod: (self._seen_ms.get(pod, stretch)[0], stretch[-1]) for pod in pods}
        recent = {pod for pod, (first_ms, _) in seen_ms.items() if stretch[0] - first_ms < _SLACK_MS}

        def ask(metric: str, label: str, wanted: set[Named]) -> Iterator[tuple[Named, Labels]]:
            return self._ask(metric, label, wanted if metric in offered else set(), stretch, in_cluster)

        owners = _owners(ask("kube_pod_owner", "pod", recent - workloads.pod_owners.keys()))
        jobs = {(namespace, owner.name) for (namespace, _), owner in owners.items() if owner.kind == "Job"}
        job_owners = {
            job: each for job, each in _owners(ask("kube_job_owner", "job_name", jobs)).items() if each.kind
        }
        nameless = recent - workloads.users.keys()
        labels = dict(ask("kube_pod_labels", "pod", nameless))
        annotations = dict(ask("kube_pod_annotations", "pod", nameless))
        users = {}
        for pod in nameless:
            # dcgm-exporter can copy a pod's labels to its series, with no prefix.
            own = pods[pod] | _under("label_", labels.get(pod, {}))
            user = user_in(own, _under("annotation_", annotations.get(pod, {})), self._user_label, _spelled)
            if user or pod in labels or pod in annotations:
                users[pod] = user
        workloads.learn(owners, job_owners, users)
        self._seen_ms |= seen_ms

    def forget(self, before_ms: int) -> None:
        self._seen_ms = {pod: seen_ms for pod, seen_ms in self._seen_ms.items() if seen_ms[1] >= before_ms}
        self._workloads.keep_only(self._seen_ms.keys())

    def _ask(
        self, metric: str, label: str, wanted: set[Named], stretch: range, in_cluster: list[str]
    ) -> Iterator[tuple[Named, Labels]]:
        names = sorted({name for _, name in wanted})
        span_ms = stretch[-1] - stretch[0] + 2 * _SLACK_MS
        for first in range(0, len(names), _NAMES_AT_ONCE):
            match = ",".join([one_of(label, names[first : first + _NAMES_AT_ONCE]), *in_cluster])
            query = f"last_over_time({metric}{{{match}}}[{span_ms}ms])"
            for each in self._api.query(query, stretch[-1] + _SLACK_MS):
                said = defaultdict(str, clean_labels(each.metric))
                yield (said["namespace"], said[label]), said


def _owners(found: Iterator[tuple[Named, Labels]]) -> dict[Named, Owner]:
    """What has no controller is its own owner, of no kind."""
    owners = {}
    for named, said in found:
        owner = Owner(said["owner_kind"], said["owner_name"])
        is_owned = owner.name not in ("", "<none>") and owner.kind != "Node"
        if is_owned and said["owner_is_controller"] != "false":
            owners[named] = owner
        else:
            owners.setdefault(named, Owner("", named[1]))
    return owners


def _under(prefix: str, labels: Labels) -> Labels:
    return {name.removeprefix(prefix): value for name, value in labels.items() if name.startswith(prefix)}


def _spelled(key: str) -> str:
    """As Prometheus needs a label's name."""
    return re.sub("[^A-Za-z0-9_]", "_", key)
