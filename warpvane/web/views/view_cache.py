"""Caches each cluster's view. A large one is rebuilt in the background, while requests get the old one."""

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

# A request rebuilds outdated views itself only if that takes less than this.
_WAITED_S = 0.1
# Rebuilding in the background takes at most a fifth of the time.
_REST_PER_S = 4
# Views are rebuilt this often even with no requests, so that the first visitor gets recent ones.
_IDLE_REBUILD_S = 60

_Versions = dict[str, tuple[object, ...]]


class _Entry(NamedTuple):
    cluster_view: ClusterView
    version: tuple[object, ...]
    took_s: float


class ViewCache:
    def __init__(self, database: Database, prices: Prices) -> None:
        self._database, self._prices = database, prices
        self._entries: dict[str, _Entry] = {}
        self._building = threading.Lock()
        self._wanted = threading.Event()
        self._has_background = False

    def cluster_views(self) -> list[ClusterView]:
        """Always asks the database for the versions, so that the cache never hides an outage."""
        versions, entries = self._versions(), self._entries
        outdated = [old for name, old in entries.items() if old.version != versions.get(name, old.version)]
        is_quick = sum(each.took_s for each in outdated) < _WAITED_S
        if versions.keys() - entries.keys() or (outdated and (is_quick or not self._has_background)):
            entries = self._rebuild()
        elif outdated:
            self._wanted.set()
        return [entries[name].cluster_view for name in sorted(versions) if name in entries]

    def _versions(self) -> _Versions:
        row, incident = tables.clusters.c, tables.incidents.c
        # People and the watchdog open and close incidents without moving an offset.
        still_open = select(incident.cluster, func.count()).where(incident.resolved_at.is_(None))
        with self._database.transaction(write=False) as connection:
            counts = dict(connection.execute(still_open.group_by(incident.cluster)).all())
            rows = connection.execute(select(row.name, row.next_offset, row.stored_at))
            return {name: (*version, counts.get(name)) for name, *version in rows}

    def _rebuild(self) -> dict[str, _Entry]:
        with self._building:
            fresh = {}
            for name, version in self._versions().items():
                if (entry := self._entries.get(name)) is None or entry.version != version:
                    # CPU time, or one busy moment would make a small fleet look large.
                    began_s = time.thread_time()
                    cluster_view = read_cluster_view(self._database, self._prices, name)
                    entry = _Entry(cluster_view, version, time.thread_time() - began_s)
                fresh[name] = entry
            self._entries = fresh
            return fresh

    def _keep_fresh(self, stop: threading.Event) -> None:
        while not stop.is_set():
            began_s = time.monotonic()
            self._wanted.clear()
            try:
                self._rebuild()
                self._has_background = True
            except Exception as error:
                # Requests then rebuild the views themselves, so that the error reaches a user.
                self._has_background = False
                if not isinstance(error, StoreUnavailableError):
                    logger.exception("the cluster views could not be built")
            if not stop.wait(min(_REST_PER_S * (time.monotonic() - began_s), _IDLE_REBUILD_S)):
                self._wanted.wait(_IDLE_REBUILD_S)

    @contextmanager
    def kept_fresh(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._keep_fresh, args=(stop,), name="view-cache", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            self._wanted.set()
            thread.join()
