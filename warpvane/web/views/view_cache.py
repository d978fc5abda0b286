"""Keeps each cluster's picture fresh. A large one is retaken behind the requests, which get the last."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import func, select

from schemas.store import StoreUnavailableError
from sinks.database import tables
from sinks.database.connection import Database
from sinks.ledger.prices import Prices
from warpvane.web.views.cluster_view import ClusterView, read_cluster_view

logger = logging.getLogger(__name__)

# A request waits this long for new pictures, and no longer.
_WAITED_S = 0.1
# Behind the requests, pictures take at most a fifth of the time.
_REST_PER_S = 4
# With nobody looking they are still retaken, so that the first visitor's are recent.
_UNWATCHED_S = 60

_Versions = dict[str, tuple[object, ...]]


class _Taken(NamedTuple):
    picture: ClusterView
    version: tuple[object, ...]
    took_s: float


class ViewCache:
    def __init__(self, database: Database, prices: Prices) -> None:
        self._database, self._prices = database, prices
        self._taken: dict[str, _Taken] = {}
        self._taking = threading.Lock()
        self._wanted = threading.Event()
        self._behind = False

    def pictures(self) -> list[ClusterView]:
        """It always asks the database, so one that is down is never hidden by what is kept."""
        versions, taken = self._versions(), self._taken
        outdated = [each for name, each in taken.items() if each.version != versions.get(name, each.version)]
        is_quick = sum(each.took_s for each in outdated) < _WAITED_S
        if versions.keys() - taken.keys() or (outdated and (is_quick or not self._behind)):
            taken = self._retake()
        elif outdated:
            self._wanted.set()
        return [taken[name].picture for name in sorted(versions) if name in taken]

    def _versions(self) -> _Versions:
        row, incident = tables.clusters.c, tables.incidents.c
        # People and the watchdog open and close incidents without moving an offset.
        still_open = select(incident.cluster, func.count()).where(incident.resolved_at.is_(None))
        with self._database.transaction(write=False) as connection:
            counts = dict(connection.execute(still_open.group_by(incident.cluster)).all())
            rows = connection.execute(select(row.name, row.next_offset, row.stored_at))
            return {name: (*version, counts.get(name)) for name, *version in rows}

    def _retake(self) -> dict[str, _Taken]:
        with self._taking:
            fresh = {}
            for name, version in self._versions().items():
                if (taken := self._taken.get(name)) is None or taken.version != version:
                    # CPU time, or one busy moment would make a small fleet look large.
                    began_s = time.thread_time()
                    picture = read_cluster_view(self._database, self._prices, name)
                    taken = _Taken(picture, version, time.thread_time() - began_s)
                fresh[name] = taken
            self._taken = fresh
            return fresh

    def _keep_fresh(self, stop: threading.Event) -> None:
        while not stop.is_set():
            began_s = time.monotonic()
            self._wanted.clear()
            try:
                self._retake()
                self._behind = True
            except Exception as error:
                # Requests then take their own, and meet the error where someone sees it.
                self._behind = False
                if not isinstance(error, StoreUnavailableError):
                    logger.exception("the fleet's picture could not be taken")
            if not stop.wait(min(_REST_PER_S * (time.monotonic() - began_s), _UNWATCHED_S)):
                self._wanted.wait(_UNWATCHED_S)

    @contextmanager
    def kept_fresh(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._keep_fresh, args=(stop,), name="pictures", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            self._wanted.set()
            thread.join()
