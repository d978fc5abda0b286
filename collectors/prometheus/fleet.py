"""Reads a whole fleet from Prometheus, as the events that each node's collector would have sent."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from collectors.gpus.dcgm_page import metric_of
from collectors.prometheus.api import PrometheusApi, TooMuchError
from collectors.prometheus.cluster_series import ClusterSeries, Jobs, served
from collectors.prometheus.progress import ProgressQueries
from collectors.prometheus.queries import Stored, grid, matchers, one_of, read_series
from collectors.prometheus.stretches import StretchLength
from collectors.recordings.exporter.histories import USUAL_INTERVAL_MS
from collectors.recordings.exporter.scrapes import Scrapes
from collectors.recordings.identity import HostIndex
from collectors.recordings.sample_columns import SampleColumns
from collectors.settings import USER_LABEL, PrometheusSettings
from schemas.clock import HOUR_MS
from schemas.errors import UserError
from schemas.events import Timed
from schemas.text import digest

MAX_CLUSTERS = 200
_FIRST_STEPS = 4
# As events they take about 50 bytes each.
_POINTS_AT_ONCE = 1_000_000
_FORGET_AFTER_MS = 6 * HOUR_MS
_MAX_NAME_CHARS, _DIGEST_CHARS = 63, 6

ByCluster = dict[str, list[Timed]]


def cluster_name(label: str) -> str:
    """A name that a topic can have. Labels that differ give names that differ.

    >>> cluster_name("prod-eu"), cluster_name("Prod_EU")
    ('prod-eu', 'prod-eu-4622c1')
    """
    name = re.sub("[^a-z0-9-]+", "-", label.lower()).lstrip("-")[:_MAX_NAME_CHARS]
    if name == label:
        return name
    return f"{name[: _MAX_NAME_CHARS - _DIGEST_CHARS - 1]}-{digest(label)[:_DIGEST_CHARS]}".lstrip("-")


class _Cluster(ClusterSeries):
    def __init__(self, api: PrometheusApi, user_label: str) -> None:
        self._events: list[Timed] = []
        super().__init__(api, Scrapes(self._keep, HostIndex(), is_endless=True), user_label)
        # The values of the cluster label that its series have had.
        self.labels: set[str] = set()

    def _keep(self, item: Timed | SampleColumns) -> None:
        self._events += (item,) if isinstance(item, Timed) else item.events()

    def take_events(self, stretch: range, counters: list[Stored]) -> list[Timed]:
        if not self._events:
            return []
        # Where the whole cluster's series have stopped, no one node has.
        self.scrapes.stop_missing(last_ms := max(each.time_ms for each in self._events))
        # The steps after the GPUs' last will be read again.
        self._events += self.progress(counters, grid(stretch[0], last_ms, stretch.step))
        # Only now is it known that a node stopped in an earlier stretch.
        events = [
            each if each.time_ms >= stretch[0] else each._replace(time_ms=stretch[0])
            for each in (*self._events, *self.scrapes.xids)
        ]
        self._events.clear()
        self.scrapes.xids.clear()
        return sorted(events, key=attrgetter("time_ms"))


class FleetReader:
    """Each read must begin no earlier than the last one ended, unless that one failed or found nothing."""

    def __init__(
        self,
        api: PrometheusApi,
        settings: PrometheusSettings,
        default_cluster: str,
        step_ms: int = USUAL_INTERVAL_MS,
        user_label: str = USER_LABEL,
    ) -> None:
        self._user_label = user_label
        self.step_ms = step_ms
        self._api = api
        self._match = matchers(settings.match)
        self._label = settings.cluster_label
        self._default_cluster = default_cluster
        self._length = StretchLength(_FIRST_STEPS, 1, _POINTS_AT_ONCE)
        self._jobs = Jobs()
        self._counters = ProgressQueries(api, self._match, settings.progress_counters)
        self._clusters: dict[str, _Cluster] = {}
        self._forgot_ms = 0
        # The last step in which targets were scraped, and how many, until it has been counted again.
        self._last_scraped: tuple[int, int] | None = None

    def stretches(self, since_ms: int, until_ms: int) -> Iterator[tuple[int, ByCluster]]:
        """Reads a period of any length in stretches that fit in memory, and gives the end of each."""
        todo = grid(since_ms + 1, until_ms, self.step_ms)
        while stretch := todo[: self._length.steps]:
            try:
                events = self.read(stretch[0] - 1, stretch[-1])
            except TooMuchError as error:
                self._length.refused(stretch, error)
                continue
            todo = todo[len(stretch) :]
            yield stretch[-1], events

    def read(self, since_ms: int, until_ms: int) -> ByCluster:
        """The events after `since_ms` and up to `until_ms`, in order of time, of each cluster that has any.

        After an error, the same period can be read again.
        """
        if not (stretch := grid(since_ms + 1, until_ms, self.step_ms)):
            return {}
        api = self._api
        offered = set(api.metric_names(stretch[0] - self.step_ms, stretch[-1]))
        stored = read_series(api, sorted(filter(metric_of, offered)), self._match, stretch)
        ups = self._by_cluster(scraped := self._jobs.read_up(api, stored, [], stretch))
        counters = self._counters.read(offered, stretch) if stored else []
        self._length.answered(len(stored) + len(counters))
        found = self._by_cluster(stored)
        self._add_clusters(found)
        answers = {
            name: served(found[name], ups[name])
            for name in self._clusters
            if found.get(name) or ups.get(name)
        }
        for name, answer in answers.items():
            cluster = self._clusters[name]
            in_cluster = [one_of(self._label, cluster.labels)] if self._label else []
            cluster.owners.find(answer.pods, stretch, offered, in_cluster)
        for name, answer in answers.items():
            self._clusters[name].add(answer)
        own_counters = self._by_cluster(counters)
        events = {name: self._clusters[name].take_events(stretch, own_counters[name]) for name in answers}
        self._note_scrapes(scraped)
        if until_ms - self._forgot_ms >= HOUR_MS and answers:
            self._forgot_ms = until_ms
            for cluster in self._clusters.values():
                cluster.forget(since_ms - _FORGET_AFTER_MS)
        return {name: own for name, own in events.items() if own}

    def _note_scrapes(self, ups: list[Stored]) -> None:
        if ends_ms := [int(each.times_ms[-1]) for each in ups]:
            self._last_scraped = max(ends_ms), ends_ms.count(max(ends_ms))

    def was_read_too_early(self) -> bool:
        """Whether more scrapes have been stored for the last step since it was read."""
        if not self._last_scraped:
            return False
        (at_ms, targets), self._last_scraped = self._last_scraped, None
        return len(self._jobs.read_up(self._api, (), [], grid(at_ms, at_ms, self.step_ms))) > targets

    def _by_cluster(self, stored: Iterable[Stored]) -> dict[str, list[Stored]]:
        by_label = defaultdict(list)
        for each in stored:
            by_label[each.labels.get(self._label, "")].append(each)
        by_name: dict[str, list[Stored]] = defaultdict(list)
        for label, own in by_label.items():
            by_name[cluster_name(label) or self._default_cluster] += own
        return by_name

    def _add_clusters(self, found: dict[str, list[Stored]]) -> None:
        if len(found.keys() | self._clusters.keys()) > MAX_CLUSTERS:
            raise UserError(
                f"the label {self._label} names more than the limit of {MAX_CLUSTERS} clusters; "
                "set prometheus.cluster_label to another, or choose some with --match"
            )
        for name, own in found.items():
            if name not in self._clusters:
                self._clusters[name] = _Cluster(self._api, self._user_label)
            self._clusters[name].labels.update(each.labels.get(self._label, "") for each in own)


class CounterReader(FleetReader):
    """Reads only the workloads' own counters, for a fleet whose collectors send the GPUs."""

    def read(self, since_ms: int, until_ms: int) -> ByCluster:
        if not (stretch := grid(since_ms + 1, until_ms, self.step_ms)):
            return {}
        offered = set(self._api.metric_names(stretch[0] - self.step_ms, stretch[-1]))
        if not (stored := self._counters.read(offered, stretch)):
            return {}
        self._note_scrapes(self._jobs.read_up(self._api, stored, [], stretch))
        self._length.answered(len(stored))
        self._add_clusters(found := self._by_cluster(stored))
        events = {name: self._clusters[name].progress(own, stretch) for name, own in found.items()}
        return {name: own for name, own in events.items() if own}
