"""Runs scripts: generators that change the fleet and yield the seconds until they next act."""

import heapq
from collections.abc import Generator
from itertools import count

Script = Generator[float, None, None]

MINUTE_S = 60
HOUR_S = 3600
DAY_S = 86_400


class Timeline:
    """`now_s` is the scripts' own time, which doesn't depend on how often the fleet is sampled."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._due: list[tuple[float, int, Script]] = []
        self._order = count()

    def spawn(self, script: Script) -> Script:
        """Close the script to stop it."""
        heapq.heappush(self._due, (self.now_s, next(self._order), script))
        return script

    def run_until(self, time_s: float) -> None:
        while self._due and self._due[0][0] <= time_s:
            self.now_s, _, script = heapq.heappop(self._due)
            if (wait_s := next(script, None)) is not None:
                heapq.heappush(self._due, (self.now_s + max(wait_s, 0), next(self._order), script))
