"""The child process that reads the past of new clusters. It may be killed at any moment."""

import logging
import os
import pickle
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing
from threading import Thread

from collectors.gpus.dcgm_page import metric_of
from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.fleet import ByCluster, FleetReader
from collectors.recordings.exporter.histories import USUAL_INTERVAL_MS
from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime
from schemas.errors import UserError
from schemas.store import FencedError
from schemas.text import duration, listed
from sinks.database.backfills import Backfill, BackfillStore
from sinks.database.connection import Database
from warpvane.cli.shared.service import log_to_stderr
from warpvane.services.past_cluster import PastCluster
from warpvane.settings.all import Settings

logger = logging.getLogger("warpvane.services.backfill")

# A new reader needs a few scrapes to know a node's interval, and which Xid its gauge already showed.
_LEAD_IN_MS = 10 * MINUTE_MS
# A small fleet's week would fit in one stretch, which shows no progress and makes a long transaction.
_LONGEST_STRETCH_MS = 6 * HOUR_MS
_PROGRESS_EVERY_S = 10
_NICENESS = 10


def read_past(database: Database, settings: Settings, due: Sequence[Backfill]) -> None:
    """One pass serves all the clusters, since each query is for the whole fleet."""
    prices, until_ms = settings.price_list(), max(each.until_ms for each in due)
    stores = [BackfillStore(database, prices, each) for each in due]
    clusters = [PastCluster(each, settings.detection) for each in stores]
    with PrometheusApi(settings.prometheus) as api:
        since_ms = _first_stored_ms(api, min(each.since_ms for each in due), until_ms)
        from_ms = max(since_ms - USUAL_INTERVAL_MS, min(each.reached_ms for each in due) - _LEAD_IN_MS)
        progress = _Progress([each.name for each in clusters], since_ms, from_ms, until_ms)
        reader = FleetReader(
            api, settings.prometheus, settings.collect.cluster, user_label=settings.kubernetes.user_label
        )

        def read(after_ms: int, to_ms: int) -> None:
            for reached_ms, events in _stretches(reader, after_ms, to_ms):
                for cluster in clusters:
                    cluster.take(events.get(cluster.name, ()), reached_ms)
                progress.show(reached_ms)

        read(from_ms, until_ms)
        # Only the present tells which faults are not over, and it has moved on meanwhile.
        read(until_ms, max(each.present_ms() for each in stores))
    for cluster in clusters:
        cluster.finish()
    progress.end()


def _first_stored_ms(api: PrometheusApi, since_ms: int, until_ms: int) -> int:
    """The start of the first hour that may have GPU series. A server may keep less than is asked for."""

    def has_series(hour_ms: int) -> bool:
        return any(map(metric_of, api.metric_names(since_ms, hour_ms + HOUR_MS)))

    hours_ms = range(since_ms, until_ms, HOUR_MS)
    return hours_ms[min(bisect_left(hours_ms, True, key=has_series), len(hours_ms) - 1)]


def _stretches(reader: FleetReader, since_ms: int, until_ms: int) -> Iterator[tuple[int, ByCluster]]:
    """Each event is dated at the start of its step, as the present's are, or one step would fall between."""
    step_ms = reader.step_ms
    for start_ms in range(since_ms, until_ms, _LONGEST_STRETCH_MS):
        end_ms = min(start_ms + _LONGEST_STRETCH_MS, until_ms)
        for reached_ms, found in reader.stretches(start_ms + step_ms, end_ms + step_ms):
            dated = {
                name: [each._replace(time_ms=each.time_ms - step_ms) for each in own]
                for name, own in found.items()
            }
            yield reached_ms - step_ms, dated


class _Progress:
    """Lines in the log, since a bar would be torn by the incidents that `watch` prints."""

    def __init__(self, clusters: list[str], since_ms: int, from_ms: int, until_ms: int) -> None:
        self._what = f"the past {duration((until_ms - since_ms) / 1000)} of {listed(clusters)}"
        self._since_ms, self._from_ms, self._until_ms = min(since_ms, from_ms), from_ms, until_ms
        self._started_s = self._shown_s = time.monotonic()
        logger.info("reading %s from Prometheus, at %s", self._what, f"{to_datetime(from_ms + 1):%F %R} UTC")

    def show(self, reached_ms: int) -> None:
        if (now_s := time.monotonic()) - self._shown_s >= _PROGRESS_EVERY_S and reached_ms < self._until_ms:
            self._shown_s = now_s
            done_pct = 100 * (reached_ms - self._since_ms) // (self._until_ms - self._since_ms)
            left_s = (now_s - self._started_s) * (self._until_ms - reached_ms) / (reached_ms - self._from_ms)
            logger.info("reading %s: %d%%, about %s left", self._what, done_pct, duration(left_s))

    def end(self) -> None:
        logger.info("read %s; its cost, charts, incidents and baselines are stored", self._what)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    url, settings, due = pickle.load(sys.stdin.buffer)
    Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(_NICENESS)
    log_to_stderr(settings.service.log_format)
    try:
        with closing(Database(url)) as database:
            read_past(database, settings, due)
    except (UserError, FencedError) as error:
        logger.warning("reading the past: %s", error)
        sys.exit(1)
    except Exception:
        logger.exception("reading the past failed")
        sys.exit(1)


if __name__ == "__main__":
    main()
