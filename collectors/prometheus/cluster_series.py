"""Sorts one cluster's stored series by node, one stretch of time after another."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from collectors.gpus.dcgm_labels import as_served, host_names
from collectors.gpus.dcgm_page import series_of
from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.owners import Labels, Owners
from collectors.prometheus.progress import Engines
from collectors.prometheus.queries import Stored, one_of, read_series
from collectors.prometheus.targets import ByNode, Failures, OneJob, by_host, target_of
from collectors.recordings.exporter.histories import History
from collectors.recordings.exporter.scrapes import Scrapes
from collectors.recordings.exporter.workloads import Named
from collectors.recordings.hosts import UNNAMED_NODE
from schemas.events import Timed


class Served(NamedTuple):
    """A stretch's series as the exporters served them, with the `up` of their targets."""

    by_name: ByNode
    ups: list[Stored]
    pods: dict[Named, Labels]


class Jobs:
    """The scrape jobs that have had GPU series. Their `up` tells a failed scrape from a node that left."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def read_up(
        self, api: PrometheusApi, found: Iterable[Stored], in_cluster: list[str], stretch: range
    ) -> list[Stored]:
        self._names.update(filter(None, (each.labels.get("job") for each in found)))
        match = [one_of("job", self._names), *in_cluster]
        return read_series(api, ["up"], match, stretch) if self._names else []


def served(found: Iterable[Stored], ups: list[Stored]) -> Served:
    exporter_pods = {(*target_of(each.labels), each.labels.get("pod")) for each in ups}
    by_name: ByNode = defaultdict(list)
    known: dict[int, tuple[str, dict[str, str]]] = {}
    pods: dict[Named, Labels] = {}
    for name, scraped, times_ms, values in found:
        if id(scraped) not in known:
            known[id(scraped)] = as_served(
                scraped, (*target_of(scraped), scraped.get("pod")) in exporter_pods
            )
        node, labels = known[id(scraped)]
        if series := series_of(name, labels):
            by_name[node or UNNAMED_NODE].append(History(series, times_ms, values))
            if pod := series.labels.get("pod"):
                pods[series.labels.get("namespace", ""), pod] = series.labels
    return Served(by_name, ups, pods)


class ClusterSeries:
    def __init__(self, api: PrometheusApi, scrapes: Scrapes, user_label: str) -> None:
        self.scrapes = scrapes
        self.owners = Owners(api, scrapes.workloads, user_label)
        self.failures = Failures()
        self._one_job = OneJob()
        self._engines = Engines()
        # The labels of one series of each node in the last stretch.
        self._labels_by_node: dict[str, dict[str, str]] = {}

    def add(self, stretch: Served) -> None:
        """Asks nothing of the server, so it comes after every query that may fail."""
        by_node = by_host(self._one_job(stretch.by_name), self.scrapes.hosts, {})
        failed_ms = self.failures.by_node(stretch.ups, by_node)
        for node in sorted(by_node.keys() | failed_ms.keys()):
            self.scrapes.add(node, by_node[node], failed_ms[node])
        self._labels_by_node = {node: own[0].series.labels for node, own in by_node.items() if own}

    def progress(self, counters: list[Stored], stretch: range) -> list[Timed]:
        """Comes after `add`, so that a server's address can be matched with its node's exporter's."""
        return self._engines.events(counters, stretch, self._nodes_by_address)

    def _nodes_by_address(self) -> dict[str, str]:
        return {name: node for node, labels in self._labels_by_node.items() for name in host_names(labels)}

    def forget(self, before_ms: int) -> None:
        """Lets go of the pods, targets and nodes that have not been seen since."""
        self.owners.forget(before_ms)
        self.failures.forget(before_ms)
        self._one_job.forget(before_ms)
        self.scrapes.forget(before_ms)
