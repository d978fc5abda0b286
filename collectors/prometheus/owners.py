"""Asks kube-state-metrics who owns the pods that hold GPUs."""

from collections import defaultdict

from collectors.gpus.dcgm_page import clean_labels
from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.queries import one_of
from collectors.recordings.exporter.workloads import Named, Owner, Workloads
from schemas.clock import MINUTE_MS

# Keeps a URL under the 8 KiB that proxies allow.
_NAMES_AT_ONCE = 50
# kube-state-metrics may be scraped later than the exporter is.
_SLACK_MS = 10 * MINUTE_MS


class Owners:
    """Fills one cluster's `Workloads`."""

    def __init__(self, api: PrometheusApi, workloads: Workloads) -> None:
        self._api = api
        self._workloads = workloads
        # The start of the stretch in which each pod first held a GPU, and the end of the last.
        self._seen_ms: dict[Named, tuple[int, int]] = {}

    @property
    def unknown_pods(self) -> int:
        return len(self._seen_ms.keys() - self._workloads.pod_owners.keys())

    def find(self, pods: set[Named], stretch: range, offered: set[str], in_cluster: list[str]) -> None:
        """`offered` has the names of the server's metrics."""
        workloads = self._workloads
        seen_ms = {pod: (self._seen_ms.get(pod, stretch)[0], stretch[-1]) for pod in pods}
        recent = {pod for pod, (first_ms, _) in seen_ms.items() if stretch[0] - first_ms < _SLACK_MS}

        def ask(metric: str, label: str, wanted: set[Named]) -> dict[Named, Owner]:
            return self._ask(metric, label, wanted, stretch, in_cluster) if metric in offered else {}

        owners = ask("kube_pod_owner", "pod", recent - workloads.pod_owners.keys())
        jobs = {(namespace, owner.name) for (namespace, _), owner in owners.items() if owner.kind == "Job"}
        workloads.learn(owners, ask("kube_job_owner", "job_name", jobs))
        self._seen_ms |= seen_ms

    def forget(self, before_ms: int) -> None:
        self._seen_ms = {pod: seen_ms for pod, seen_ms in self._seen_ms.items() if seen_ms[1] >= before_ms}
        self._workloads.keep_only(self._seen_ms.keys())

    def _ask(
        self, metric: str, label: str, wanted: set[Named], stretch: range, in_cluster: list[str]
    ) -> dict[Named, Owner]:
        names = sorted({name for _, name in wanted})
        owners, span_ms = {}, stretch[-1] - stretch[0] + 2 * _SLACK_MS
        for first in range(0, len(names), _NAMES_AT_ONCE):
            match = ",".join([one_of(label, names[first : first + _NAMES_AT_ONCE]), *in_cluster])
            query = f"last_over_time({metric}{{{match}}}[{span_ms}ms])"
            for each in self._api.query(query, stretch[-1] + _SLACK_MS):
                said = defaultdict(str, clean_labels(each.metric))
                owner, own = Owner(said["owner_kind"], said["owner_name"]), Owner("", said[label])
                is_owned = owner.name not in ("", "<none>") and owner.kind != "Node"
                if is_owned and said["owner_is_controller"] != "false":
                    owners[said["namespace"], own.name] = owner
                elif label == "pod":
                    owners.setdefault((said["namespace"], own.name), own)
        return owners
