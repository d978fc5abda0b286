"""Goodput within a caller's projects. An answer is kept for a minute, since its rows change every five."""

import threading
import time
from collections.abc import Mapping, Sequence

from schemas.goodput import GoodputReport
from sinks.goodput.groups import report_of
from sinks.goodput.reading import read_groups
from warpvane.web.views.fleet import FleetView

_KEPT_S, _MOST_KEPT = 60, 32


class GoodputCache:
    def __init__(self) -> None:
        self._reports: dict[object, tuple[float, GoodputReport]] = {}
        self._lock = threading.Lock()

    def report(
        self, view: FleetView, span_ms: tuple[int, int], keys: Sequence[str], only: Mapping[str, str]
    ) -> GoodputReport:
        only = {**only, **({} if view.cluster is None else {"cluster": view.cluster})}
        version = tuple(each.at_ms for each in view.all_cluster_views)
        question, now_s = (span_ms, *keys, frozenset(only.items()), view.projects, version), time.monotonic()
        with self._lock:
            self._reports = dict([each for each in self._reports.items() if each[1][0] > now_s][-_MOST_KEPT:])
            if known := self._reports.get(question):
                return known[1]
        with view.database.transaction(write=False) as connection:
            groups = read_groups(connection, span_ms, keys, only, view.projects, view.prices.billing.zone)
        report = report_of(groups, keys, view.prices.currency)
        with self._lock:
            self._reports[question] = now_s + _KEPT_S, report
        return report
