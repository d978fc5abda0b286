"""Reads workloads' own counters, and says what each engine did from one scrape to the next."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cache
from math import isnan
from typing import NamedTuple, get_args

import numpy as np

from collectors.gpus.dcgm_labels import host_names
from collectors.gpus.dcgm_page import clean_labels
from collectors.prometheus.api import PrometheusApi, TooMuchError
from collectors.prometheus.queries import Stored, read_series
from schemas.array_types import Bools, Floats
from schemas.clock import MINUTE_MS
from schemas.events import MAX_ENGINES_PER_MESSAGE, Engine, Progress, Target, Timed
from schemas.servers import ENGINE_LABELS, NAMED_COUNTER, SERVER_METRICS, Counted, Role, ServerMetric
from schemas.text import clean_name

logger = logging.getLogger(__name__)

# Across a longer gap, a server may have restarted and counted up to where it was.
_LONGEST_SPAN_MS = 5 * MINUTE_MS
_TOO_LARGE = 2.0**62
_POD_LABELS = ("exported_pod", "pod", "pod_name", "kubernetes_pod_name", "k8s_pod_name")
_NAMESPACE_LABELS = ("exported_namespace", "namespace", "kubernetes_namespace", "k8s_namespace_name")
_SLURM_LABELS = ("slurm_job_id", "hpc_job")
# A matcher on one of these chooses the GPUs' exporter, which no workload is.
_OF_THE_EXPORTER = re.compile(r"(?:job|instance|service|endpoint|app\w*)\W")
_ROLES: tuple[Role, ...] = get_args(Role)
_FINEST_FIRST: tuple[Counted, ...] = get_args(Counted)
_COUNTERS: tuple[Role, ...] = ("output", "input", "activity", "preemptions")


class ProgressQueries:
    def __init__(self, api: PrometheusApi, match: Sequence[str], named: Sequence[str]) -> None:
        self._api = api
        self._match = [_where_labelled(each) for each in match if not _OF_THE_EXPORTER.match(each)]
        self._names = {*SERVER_METRICS, *named}
        self._has_warned = False

    def read(self, offered: Set[str], stretch: range) -> list[Stored]:
        """Asks nothing of a server that has none. Too many of them must not hold up the GPUs' series."""
        try:
            return self._read(sorted(self._names & offered), stretch)
        except TooMuchError as error:
            if not self._has_warned:
                logger.warning("workloads' own counters are left out: %s", error)
            self._has_warned = True
            return []

    def _read(self, names: list[str], stretch: range) -> list[Stored]:
        try:
            return read_series(self._api, names, self._match, stretch)
        except TooMuchError:
            if len(stretch) == 1:
                raise
            half = len(stretch) // 2
            return self._read(names, stretch[:half]) + self._read(names, stretch[half:])


def _where_labelled(matcher: str) -> str:
    """The same matcher, but for series that lack its label.

    >>> _where_labelled('env="a.b"'), _where_labelled('Hostname=~"gpu-.*"'), _where_labelled('env!="dev"')
    ('env=~"a\\\\\\\\.b|"', 'Hostname=~"gpu-.*|"', 'env!="dev"')
    """
    if not (found := re.fullmatch(r'(\w+)(=~?)"(.*)"', matcher)):
        return matcher
    label, operator, value = found.groups()
    if operator == "=":
        value = re.sub(r"\\\\|[.+*?()|\[\]{}^$]", lambda special: rf"\\{special[0]}", value)
    return f'{label}=~"{value}|"'


class _EngineId(NamedTuple):
    target: Target
    instance: str
    name: str


class Engines:
    """One cluster's engines. It keeps each series's last sample from one stretch to the next."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, frozenset[tuple[str, str]]], tuple[float, float]] = {}

    def events(
        self, found: Sequence[Stored], stretch: range, nodes: Callable[[], Mapping[str, str]]
    ) -> list[Timed]:
        """`nodes` gives the node of each host name or address that an exporter has."""
        if not (stretch and (found or self._last)):
            return []
        keys = [(each.name, frozenset(each.labels.items())) for each in found]
        rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        values = np.full((len(rows), len(stretch)), np.nan)
        for key, each in zip(keys, found, strict=True):
            within = each.times_ms <= stretch[-1]
            values[rows[key], (each.times_ms[within] - stretch[0]) // stretch.step] = each.values[within]
        values[~((values >= 0) & (values < _TOO_LARGE))] = np.nan
        before, span_ms = self._previous(list(rows), values, stretch)
        engines = _by_engine(list(dict(zip(keys, found, strict=True)).values()), cache(nodes))
        return list(_events(engines, values, before, span_ms, stretch))

    def _previous(
        self, keys: list[tuple[str, frozenset[tuple[str, str]]]], values: Floats, stretch: range
    ) -> tuple[Floats, Floats]:
        """For each sample, the value of the one before it and the time between them. NaN if there is none."""
        last = np.array([self._last.get(key, (np.nan, np.nan)) for key in keys]).reshape(-1, 2)
        times_ms = np.column_stack([last[:, 0], np.tile(stretch, (len(keys), 1))])
        values = np.column_stack([last[:, 1], values])
        latest = np.maximum.accumulate(~np.isnan(values) * np.arange(values.shape[1]), axis=1)
        known_ms, known = (np.take_along_axis(each, latest, axis=1) for each in (times_ms, values))
        self._last |= zip(
            keys, zip(known_ms[:, -1].tolist(), known[:, -1].tolist(), strict=True), strict=True
        )
        longest_ms = max(_LONGEST_SPAN_MS, stretch.step)
        self._last = {key: own for key, own in self._last.items() if own[0] >= stretch[-1] - longest_ms}
        span_ms = times_ms[:, 1:] - known_ms[:, :-1]
        follows = (span_ms > 0) & (span_ms <= longest_ms) & ~np.isnan(values[:, 1:])
        return np.where(follows, known[:, :-1], np.nan), np.where(follows, span_ms, np.nan)


_Rows = list[tuple[int, ServerMetric]]


def _by_engine(series: list[Stored], nodes: Callable[[], Mapping[str, str]]) -> dict[_EngineId, _Rows]:
    """Each engine's series, by row. A model's series from Triton and from its vLLM backend are one engine."""
    engines: dict[_EngineId, _Rows] = {}
    known: dict[int, _EngineId] = {}
    for row, (name, labels, _, _) in enumerate(series):
        if id(labels) not in known:
            known[id(labels)] = _engine_id(clean_labels(labels), nodes)
        engine = (
            known[id(labels)] if name in SERVER_METRICS else known[id(labels)]._replace(name=clean_name(name))
        )
        for metric in SERVER_METRICS.get(name, [NAMED_COUNTER]):
            if not metric.only or labels.get(metric.only[0]) == metric.only[1]:
                engines.setdefault(engine, []).append((row, metric))
    # Where tokens are counted as they come, the count at each request's end would repeat them.
    live = {
        (engine.target, engine.instance)
        for engine, own in engines.items()
        if any((metric.role, metric.counted) == ("activity", "tokens") for _, metric in own)
    }
    kept = {
        engine: [each for each in own if each[1].counted != "ended_tokens" or engine[:2] not in live]
        for engine, own in sorted(engines.items())
    }
    return {engine: own for engine, own in kept.items() if any(metric.counted for _, metric in own)}


def _engine_id(labels: dict[str, str], nodes: Callable[[], Mapping[str, str]]) -> _EngineId:
    def first(names: tuple[str, ...]) -> str:
        return clean_name(next(filter(None, map(labels.get, names)), ""))

    if pod := first(_POD_LABELS):
        target = Target(first(_NAMESPACE_LABELS), pod)
    elif job := first(_SLURM_LABELS):
        target = Target(slurm_job=job)
    else:
        hosts = host_names(labels)
        target = Target(node=clean_name(next(filter(None, map(nodes().get, hosts)), next(iter(hosts), ""))))
    name = ", ".join(f"{word} {labels[label]}" for label, word in ENGINE_LABELS.items() if labels.get(label))
    return _EngineId(target, first(("exported_instance", "instance")), clean_name(name))


def _events(
    engines: dict[_EngineId, _Rows], values: Floats, before: Floats, span_ms: Floats, stretch: range
) -> Iterator[Timed]:
    if not engines:
        return
    counted = [
        min((m.counted for _, m in own if m.counted), key=_FINEST_FIRST.index) for own in engines.values()
    ]
    cells = [(number, *each) for number, own in enumerate(engines.values()) for each in own]
    figures = _figures(cells, counted, values, before, span_ms)
    servers = [own[0][1].server for own in engines.values()]
    for step, time_ms in enumerate(stretch):
        found = [
            Engine(*engine, server, unit, int(own[0]), bool(own[1]), bool(own[2]), *map(_optional, own[3:]))
            for engine, server, unit, own in zip(
                engines, servers, counted, figures[:, step].tolist(), strict=True
            )
            if not isnan(own[1])
        ]
        for first in range(0, len(found), MAX_ENGINES_PER_MESSAGE):
            yield Timed(time_ms, Progress(tuple(found[first : first + MAX_ENGINES_PER_MESSAGE])))


def _optional(value: float) -> float | None:
    return None if isnan(value) else value


def _figures(
    cells: list[tuple[int, int, ServerMetric]],
    counted: list[Counted],
    values: Floats,
    before: Floats,
    span_ms: Floats,
) -> Floats:
    """By engine and step, `Engine`'s fields from `span_ms` on. `cells` has each series's engine and row."""
    engine, row, role = np.array([(*cell[:2], _ROLES.index(cell[2].role)) for cell in cells]).T
    values, span_ms = values[row], span_ms[row]
    rise = values - before[row]

    def highest(of: Floats, chosen: Bools) -> Floats:
        """Several series of one role are copies: from each rank, or from two scrape jobs."""
        result = np.full((len(counted), of.shape[1]), np.nan)
        np.fmax.at(result, engine[chosen], of[chosen])
        return result

    def having(*roles: Role) -> Bools:
        return np.isin(role, [_ROLES.index(each) for each in roles])

    proves = np.array([metric.counted is not None for _, _, metric in cells])
    is_finest = np.array([metric.counted == counted[number] for number, _, metric in cells])
    moved = (highest(rise, proves | having("cache_share")) > 0) | (
        highest(np.abs(rise), having("recent_speed")) > 0
    )
    was_reset = highest(-rise, having(*_COUNTERS)) > 0
    # A counter that has only just appeared, as one with a new label does, may be the one that moved.
    is_new = highest((~np.isnan(values) & np.isnan(rise)).astype(float), proves) > 0
    is_known = (moved | (~np.isnan(highest(rise, is_finest)) & ~is_new)) & ~was_reset
    # A sleeping engine keeps its requests for later.
    awake = highest(values, having("awake")) != 0
    # Triton counts requests beside its backend's tokens.
    has_finest_output = highest(np.ones_like(rise), is_finest & having("output")) > 0
    preemptions = highest(rise, having("preemptions"))
    return np.stack(
        [
            highest(span_ms, proves | having("cache_share", "recent_speed")),
            np.where(is_known, moved, np.nan),
            highest(values, proves) > 0,
            np.where(
                has_finest_output,
                highest(rise, is_finest & having("output")),
                highest(rise, having("output")),
            ),
            highest(rise, having("input")),
            highest(values, having("running")) * awake,
            highest(values, having("waiting")) * awake,
            highest(values, having("cache_share")),
            np.where(
                np.isnan(preemptions), highest(values, having("recent_preemptions")) * moved, preemptions
            ),
        ],
        axis=2,
    )
