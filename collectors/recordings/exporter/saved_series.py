"""The series of every file that was read. They are kept whole, because files come in any order."""

from array import array
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from collectors.gpus.dcgm_card import Series
from collectors.gpus.dcgm_labels import as_served
from collectors.gpus.dcgm_page import series_of
from collectors.prometheus.targets import OneJob, by_host
from collectors.recordings.exporter.histories import History
from collectors.recordings.exporter.scrapes import Scrapes
from collectors.recordings.tables.reshaping import MAX_SINGLE_READINGS
from schemas.errors import UserError
from schemas.text import listed

MAX_SERIES = 500_000


class Saved(NamedTuple):
    node: str
    series: Series
    times_ms: "array[int]"
    values: "array[float]"
    first_file: Path


class SavedSeries:
    def __init__(self) -> None:
        self._saved: dict[tuple[str, str, frozenset[tuple[str, str]]], Saved] = {}
        self._readings = 0
        self._clusters: dict[str, str] = {}

    @property
    def nodes(self) -> set[str]:
        return {node for node, _, _ in self._saved}

    @property
    def span_ms(self) -> list[int]:
        ends_ms = [end(each.times_ms) for each in self._saved.values() if each.times_ms for end in (min, max)]
        return [min(ends_ms), max(ends_ms)] if ends_ms else []

    def find(self, name: str, labels: dict[str, str], host: str, file: Path) -> Saved | None:
        """None for a series that we don't read. `host` is for one that names none."""
        node, labels = as_served(labels)
        if not (series := series_of(name, labels)):
            return None
        node, cluster = node or host, labels.get("cluster", "")
        if self._clusters.setdefault(node, cluster) != cluster:
            both = listed([repr(self._clusters[node]), repr(cluster)])
            raise UserError(f"the clusters {both} each have a node {node}; export one cluster at a time")
        key = node, name, frozenset(labels.items())
        if key not in self._saved:
            if len(self._saved) >= MAX_SERIES:
                raise UserError(f"more than the limit of {MAX_SERIES:,} series")
            self._saved[key] = Saved(node, series, array("q"), array("d"), file)
        return self._saved[key]

    def add(self, saved: Saved, time_ms: int, value: float) -> None:
        """`value` is in DCGM's unit."""
        self._readings += 1
        if self._readings > MAX_SINGLE_READINGS:
            raise UserError(f"more than the limit of {MAX_SINGLE_READINGS:,} readings of one metric each")
        saved.times_ms.append(time_ms)
        saved.values.append(value)

    def play(self, scrapes: Scrapes, unnamed_node: str) -> None:
        by_node: dict[str, list[History]] = defaultdict(list)
        files: dict[tuple[str, str], Path] = {}
        for node, series, times_ms, values, file in self._saved.values():
            if times_ms:
                order = np.argsort(times_ms, kind="stable")
                history = History(series, np.asarray(times_ms)[order], np.asarray(values)[order])
                by_node[node or unnamed_node].append(history)
                files.setdefault((node or unnamed_node, series.gpu), file)
        self._saved.clear()
        for node, histories in sorted(by_host(OneJob()(by_node), scrapes.hosts, files).items()):
            scrapes.add(node, histories)
