"""Reads the GPU exporters' history from Prometheus, one stretch of time after another."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

import msgspec
from msgspec import Struct

from collectors.gpus.dcgm_page import metric_of
from collectors.prometheus.api import PrometheusApi, TooMuchError
from collectors.prometheus.cluster_series import ClusterSeries, Jobs, served
from collectors.prometheus.progress import ProgressQueries
from collectors.prometheus.queries import grid, one_of, read_series
from collectors.prometheus.stretches import StretchLength
from collectors.prometheus.targets import ByNode
from collectors.recordings.exporter.scrapes import Scrapes
from collectors.recordings.tables.rows import MAX_ROWS
from schemas.errors import UserError
from schemas.text import clean_name, counted, listed

_FIRST_STEPS, _LEAST_STEPS = 720, 4
# At 8 bytes each, since series share their times.
_POINTS_AT_ONCE = 10_000_000


class Period(Struct, frozen=True):
    since_ms: int
    until_ms: int
    step_ms: int


class PrometheusHistory:
    def __init__(
        self,
        api: PrometheusApi,
        period: Period,
        match: list[str],
        on_read: Callable[[int], None],
        progress_counters: Sequence[str],
        user_label: str,
    ) -> None:
        """`on_read` is called with each stretch's length in milliseconds."""
        self._api = api
        self._period = period
        self._match = match
        self._on_read = on_read
        self._user_label = user_label
        self._cluster: str | None = None
        self._jobs = Jobs()
        self._counters = ProgressQueries(api, match, progress_counters)

    def __call__(self, scrapes: Scrapes, warn: Callable[[str], None]) -> None:
        api, (since_ms, until_ms, step_ms) = self._api, msgspec.structs.astuple(self._period)
        self._offered = set(api.metric_names(since_ms, until_ms))
        names = sorted(filter(metric_of, self._offered))
        todo = grid(since_ms, until_ms, step_ms) if names else range(0)
        cluster = ClusterSeries(api, scrapes, self._user_label)
        length = StretchLength(_FIRST_STEPS, _LEAST_STEPS, _POINTS_AT_ONCE)
        while stretch := todo[: length.steps]:
            try:
                length.answered(self._read(cluster, names, stretch, len(todo)))
            except TooMuchError as error:
                length.refused(stretch, error)
                continue
            todo = todo[len(stretch) :]
            self._on_read(len(stretch) * step_ms)
        if not scrapes.rows:
            narrowed = " that --match allows" if self._match and names else ""
            raise UserError(
                f"{api.name} has no dcgm-exporter series{narrowed} in that period, and none of AMD's exporter"
            )
        for note in chain(self._notes(cluster), islice(api.warnings, 5)):
            warn(f"{api.name}: {note}")

    def _notes(self, cluster: ClusterSeries) -> Iterator[str]:
        if silent := [clean_name(instance) for instance in cluster.failures.unplaced]:
            yield f"never got an answer from {listed(silent, 8)}, so any GPUs there were not judged"
        if unknown := cluster.owners.unknown_pods:
            yield (
                f"kube_pod_owner doesn't know {counted(unknown, 'pod')}, so names tell their workloads, "
                "and no two are judged as ranks of one job"
            )

    def _read(self, cluster: ClusterSeries, names: list[str], stretch: range, steps_left: int) -> int:
        """Returns how many series there were. Nothing is added unless every query has been answered."""
        found = read_series(self._api, names, self._match, stretch)
        self._check_cluster({each.labels.get("cluster", "") for each in found})
        own = served(found, self._jobs.read_up(self._api, found, self._in_cluster, stretch))
        self._check_size(cluster.scrapes.rows, own.by_name, stretch, steps_left)
        cluster.owners.find(own.pods, stretch, self._offered, self._in_cluster)
        counters = self._counters.read(self._offered, stretch) if found else []
        cluster.add(own)
        in_cluster = [each for each in counters if each.labels.get("cluster") in (None, self._cluster)]
        for event in cluster.progress(in_cluster, stretch):
            cluster.scrapes.emit(event)
        return len(found) + len(counters)

    @property
    def _in_cluster(self) -> list[str]:
        return [one_of("cluster", [self._cluster])] if self._cluster else []

    def _check_cluster(self, clusters: set[str]) -> None:
        """Nodes and pods of two clusters may have the same names."""
        if len(named := sorted(filter(None, {*clusters, self._cluster}))) > 1:
            raise UserError(
                f"{self._api.name} holds the clusters {listed(named, 8)}; "
                f"choose one, as in --match cluster={named[0]}"
            )
        self._cluster = next(iter(named), None)

    def _check_size(self, rows: int, by_node: ByNode, stretch: range, left: int) -> None:
        """Refuses a period that is too large, before an hour has been spent on reading it."""
        gpus = len(
            {each.series.gpu for own in by_node.values() for each in own if each.times_ms[-1] == stretch[-1]}
        )
        if rows + gpus * left > MAX_ROWS:
            raise UserError(
                f"{counted(gpus, 'GPU')} over that period pass the limit of {MAX_ROWS:,} samples; "
                "choose fewer nodes with --match, a later --since or a longer --step"
            )
