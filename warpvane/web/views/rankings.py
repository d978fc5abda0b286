"""Caches the ranking of the fleet's nodes, which reads a month of runs and changes slowly."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from schemas.store import StoreUnavailableError
from sinks.clock import wall_clock
from sinks.database.connection import Database
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.reliability.lemons import USUAL_PERIOD, find_ranking
from warpvane.reliability.ranking import Ranking

logger = logging.getLogger(__name__)

# A ranking is kept for this many times as long as it took, so a small fleet's is always fresh.
_KEPT_TIMES, _MOST_KEPT_S, _MOST_KEPT = 100, 900, 4
# Once the usual ranking has taken this long, it is made anew in the background before it expires.
_SLOW_S, _CHECK_S, _AHEAD_S = 0.5, 10, 30


class Rankings:
    def __init__(self, database: Database, settings: DetectionSettings) -> None:
        self._database, self._settings = database, settings
        self._made: dict[int, tuple[float, Ranking]] = {}
        self._making = threading.Lock()
        self._renew_at_s: float | None = None

    def until_now(self, since: datetime, until: datetime) -> Ranking:
        """Periods of the same number of days share one."""
        days = round((until - since) / timedelta(days=1))
        if kept := self._kept(days):
            return kept
        with self._making:
            return self._kept(days) or self._make(days, since, until)

    def _kept(self, days: int) -> Ranking | None:
        until_s, ranking = self._made.get(days, (0, None))
        return ranking if until_s > time.monotonic() else None

    def _make(self, days: int, since: datetime, until: datetime) -> Ranking:
        began_s = time.monotonic()
        ranking = find_ranking(self._database, since, until, self._settings)
        now_s = time.monotonic()
        until_s = now_s + min(_KEPT_TIMES * (now_s - began_s), _MOST_KEPT_S)
        others = [each for each in self._made.items() if each[0] != days and each[1][0] > now_s]
        self._made = dict([*others[-_MOST_KEPT:], (days, (until_s, ranking))])
        if days == USUAL_PERIOD.days:
            self._renew_at_s = until_s - _AHEAD_S if now_s - began_s >= _SLOW_S else None
        return ranking

    def renew(self) -> None:
        """After a failure it is left to the next request, so that the error reaches a user."""
        with self._making:
            if self._renew_at_s is None or time.monotonic() < self._renew_at_s:
                return
            self._renew_at_s, now = None, wall_clock()
            try:
                self._make(USUAL_PERIOD.days, now - USUAL_PERIOD, now)
            except Exception as error:
                if not isinstance(error, StoreUnavailableError):
                    logger.exception("the nodes could not be ranked")

    @contextmanager
    def kept_fresh(self) -> Iterator[None]:
        def keep_renewing() -> None:
            while not stop.wait(_CHECK_S):
                self.renew()

        stop = threading.Event()
        thread = threading.Thread(target=keep_renewing, name="rankings", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
