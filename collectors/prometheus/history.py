"""Reads dcgm-exporter's history from Prometheus, one stretch of time after another."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from collectors.gpus.dcgm_labels import as_served
from collectors.gpus.dcgm_page import clean_labels, metric_of, series_of
from collectors.prometheus.api import PrometheusApi, Result, TooMuchError
from collectors.prometheus.targets import ByNode, Failures, OneJob, Up, by_host, target_of
from collectors.recordings.exporter.histories import History
from collectors.recordings.exporter.scrapes import Scrapes
from collectors.recordings.exporter.workloads import Named, Owner, Workloads
from collectors.recordings.hosts import UNNAMED_NODE
from collectors.recordings.tables.rows import MAX_ROWS
from schemas.clock import MINUTE_MS
from schemas.errors import UserError
from schemas.text import clean_name, counted, listed

# Prometheus refuses more than 11,000 points a series.
MAX_STEPS = 10_000
_FIRST_STEPS, _LEAST_STEPS = 720, 4
# Of all metrics in one stretch, which wait in memory at 16 bytes each.
_POINTS_AT_ONCE = 10_000_000
# Keeps a URL under the 8 KiB that proxies allow.
_NAMES_AT_ONCE = 50
# kube-state-metrics may be scraped later than the exporter is.
_OWNER_SLACK_MS = 10 * MINUTE_MS
_MATCHER = re.compile(
    r'\s*([A-Za-z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|\'[^\']*\'|[^,\s"\']+)\s*(?:,|$)'
)
_ALLOCATION_LABEL = re.compile("(?:exported_)?(?:pod|namespace|container|hpc_job)")

_decode_points = msgspec.json.Decoder(list[tuple[float, float]], strict=False).decode


class Period(Struct, frozen=True):
    since_ms: int
    until_ms: int
    step_ms: int


def matchers(texts: Iterable[str]) -> list[str]:
    """As in PromQL, but the braces and quotes may be left out.

    >>> matchers(['{cluster="a"}', "Hostname=~gpu-.*, job!=x"])
    ['cluster="a"', 'Hostname=~"gpu-.*"', 'job!="x"']
    """
    found = []
    for text in texts:
        rest = text.strip().removeprefix("{").removesuffix("}")
        while rest:
            if not (match := _MATCHER.match(rest)):
                raise UserError(f"--match {text!r} must be like cluster=prod or Hostname=~'gpu-.*'")
            if _ALLOCATION_LABEL.fullmatch(match[1]):
                raise UserError(
                    f"--match can't choose by {match[1]}, since a GPU would seem lost while others hold it"
                )
            value = match[3] if match[3][0] == '"' else json.dumps(match[3].strip("'"), ensure_ascii=False)
            found.append(f"{match[1]}{match[2]}{value}")
            rest = rest[match.end() :]
    return found


class PrometheusHistory:
    def __init__(
        self, api: PrometheusApi, period: Period, match: list[str], on_read: Callable[[int], None]
    ) -> None:
        """`on_read` is called with each stretch's length in milliseconds."""
        self._api = api
        self._period = period
        self._match = match
        self._on_read = on_read
        self._cluster: str | None = None
        self._jobs: set[str] = set()
        self._one_job, self._failures = OneJob(), Failures()
        self._pods: set[Named] = set()

    def __call__(self, scrapes: Scrapes, warn: Callable[[str], None]) -> None:
        api, (since_ms, until_ms, step_ms) = self._api, msgspec.structs.astuple(self._period)
        self._offered = set(api.metric_names(since_ms, until_ms))
        names = sorted(filter(metric_of, self._offered))
        # On a grid of its own, so that overlapping periods give the same samples, and caches can help.
        todo = range(-(-since_ms // step_ms) * step_ms, until_ms + 1, step_ms) if names else range(0)
        steps, most_steps = _FIRST_STEPS, MAX_STEPS
        while stretch := todo[:steps]:
            try:
                series = self._read(scrapes, names, stretch, len(todo))
            except TooMuchError as error:
                if len(stretch) <= _LEAST_STEPS:
                    raise UserError(f"{error}; choose fewer nodes with --match") from None
                steps = most_steps = len(stretch) // 2
                continue
            todo = todo[steps:]
            steps = min(max(_POINTS_AT_ONCE // series, _LEAST_STEPS), most_steps) if series else steps
            self._on_read(len(stretch) * step_ms)
        if not scrapes.rows:
            narrowed = " that --match allows" if self._match and names else ""
            raise UserError(f"{api.name} has no dcgm-exporter series{narrowed} in that period")
        for note in chain(self._notes(scrapes.workloads), islice(api.warnings, 5)):
            warn(f"{api.name}: {note}")

    def _notes(self, workloads: Workloads) -> Iterator[str]:
        if silent := [clean_name(instance) for instance in self._failures.unplaced]:
            yield f"never got an answer from {listed(silent, 8)}, so any GPUs there were not judged"
        if unknown := len(self._pods - workloads.pod_owners.keys()):
            yield (
                f"kube_pod_owner doesn't know {counted(unknown, 'pod')}, so names tell their workloads, "
                "and no two are judged as ranks of one job"
            )

    def _read(self, scrapes: Scrapes, names: list[str], stretch: range, steps_left: int) -> int:
        """Returns how many series there were. Nothing is added unless every query has been answered."""
        found = [(name, each.metric, _points(each)) for name in names for each in self._range(name, stretch)]
        self._check_cluster({labels.get("cluster", "") for _, labels, _ in found})
        self._jobs.update(filter(None, (labels.get("job") for _, labels, _ in found)))
        listed_by = [_one_of("job", self._jobs), *self._in_cluster]
        ups = (
            [Up(each.metric, *_points(each)) for each in self._range("up", stretch, listed_by)]
            if self._jobs
            else []
        )
        exporter_pods = {(*target_of(each.labels), each.labels.get("pod")) for each in ups}
        by_node: ByNode = defaultdict(list)
        for name, scraped, points in found:
            node, labels = as_served(scraped, (*target_of(scraped), scraped.get("pod")) in exporter_pods)
            if len(points[0]) and (series := series_of(name, labels)):
                by_node[node or UNNAMED_NODE].append(History(series, *points))
        by_node = by_host(self._one_job(by_node), scrapes.hosts, {})
        self._check_size(scrapes.rows, by_node, stretch, steps_left)
        self._find_owners(scrapes.workloads, chain.from_iterable(by_node.values()), stretch)
        failed_ms = self._failures.by_node((each for each in ups if len(each.times_ms)), by_node)
        for node in sorted(by_node.keys() | failed_ms.keys()):
            scrapes.add(node, by_node[node], failed_ms[node])
        return len(found)

    def _range(self, name: str, stretch: range, match: list[str] | None = None) -> list[Result]:
        """A bare selector would repeat a series's last value for five minutes after it has ended."""
        query = f"last_over_time({name}{{{','.join(match or self._match)}}}[{stretch.step}ms])"
        return self._api.query_range(query, stretch[0], stretch[-1], stretch.step)

    @property
    def _in_cluster(self) -> list[str]:
        return [_one_of("cluster", [self._cluster])] if self._cluster else []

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

    def _find_owners(self, workloads: Workloads, histories: Iterable[History], stretch: range) -> None:
        labels = (each.series.labels for each in histories)
        new = {(each.get("namespace", ""), each["pod"]) for each in labels if "pod" in each} - self._pods
        owners = self._owners("kube_pod_owner", "pod", new, stretch)
        jobs = {(namespace, owner.name) for (namespace, _), owner in owners.items() if owner.kind == "Job"}
        workloads.job_owners |= self._owners("kube_job_owner", "job_name", jobs, stretch)
        workloads.pod_owners |= owners
        self._pods |= new

    def _owners(self, metric: str, label: str, wanted: set[Named], stretch: range) -> dict[Named, Owner]:
        names = sorted({name for _, name in wanted}) if metric in self._offered else []
        owners, span_ms = {}, stretch[-1] - stretch[0] + 2 * _OWNER_SLACK_MS
        for first in range(0, len(names), _NAMES_AT_ONCE):
            match = ",".join([_one_of(label, names[first : first + _NAMES_AT_ONCE]), *self._in_cluster])
            query = f"last_over_time({metric}{{{match}}}[{span_ms}ms])"
            for each in self._api.query(query, stretch[-1] + _OWNER_SLACK_MS):
                said = defaultdict(str, clean_labels(each.metric))
                owner, own = Owner(said["owner_kind"], said["owner_name"]), Owner("", said[label])
                is_owned = owner.name not in ("", "<none>") and owner.kind != "Node"
                if is_owned and said["owner_is_controller"] != "false":
                    owners[said["namespace"], own.name] = owner
                elif label == "pod":
                    owners.setdefault((said["namespace"], own.name), own)
        return owners


def _points(result: Result) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    try:
        pairs = _decode_points(result.values)
    except msgspec.DecodeError:
        # The only values that are not numbers in JSON's own spelling.
        pairs = [(seconds, float(value)) for seconds, value in msgspec.json.decode(result.values)]
    points = np.fromiter(chain.from_iterable(pairs), np.float64, 2 * len(pairs))
    return (points[::2] * 1000).round().astype(np.int64), points[1::2].copy()


def _one_of(label: str, values: Iterable[str]) -> str:
    return f"{label}=~{json.dumps('|'.join(map(re.escape, sorted(values))), ensure_ascii=False)}"
