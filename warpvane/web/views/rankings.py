"""Caches the ranking of the fleet's nodes, which reads a month of runs and changes slowly."""

import threading
import time
from datetime import datetime, timedelta

from sinks.database.connection import Database
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.reliability.lemons import find_ranking
from warpvane.reliability.ranking import Ranking

# A ranking is kept for this many times as long as it took, so a small fleet's is always fresh.
_KEPT_TIMES, _MOST_KEPT_S, _MOST_KEPT = 100, 900, 4


class Rankings:
    def __init__(self, database: Database, settings: DetectionSettings) -> None:
        self._database, self._settings = database, settings
        self._made: dict[int, tuple[float, Ranking]] = {}
        self._making = threading.Lock()

    def until_now(self, since: datetime, until: datetime) -> Ranking:
        """Periods of the same number of days share one."""
        with self._making:
            began_s, days = time.monotonic(), round((until - since) / timedelta(days=1))
            self._made = dict([each for each in self._made.items() if each[1][0] > began_s][-_MOST_KEPT:])
            if days not in self._made:
                ranking = find_ranking(self._database, since, until, self._settings)
                now_s = time.monotonic()
                self._made[days] = now_s + min(_KEPT_TIMES * (now_s - began_s), _MOST_KEPT_S), ranking
            return self._made[days][1]
