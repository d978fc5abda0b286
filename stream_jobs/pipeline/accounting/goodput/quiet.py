"""A server with no requests is idle, though its GPUs may poll at 100%.

A scrape tells of the time since the one before, so what looked useful waits here for the next scrape.
"""

import numpy as np

from detectors.arrays.columns import Bools, Column, Columns, Floats, where_true
from detectors.window import Window
from detectors.workload.progress import WorkloadProgress
from stream_jobs.pipeline.accounting.goodput.spans import SPAN_CELLS, Spans, drop, extend, take
from stream_jobs.pipeline.accounting.goodput.stalls import Activity


class QuietServers(Columns):
    unscraped = Column(np.float64, 0, SPAN_CELLS)

    def idle_in(self, window: Window, seen: Activity, useful_ms: Floats, is_doubted: Bools) -> Spans | None:
        """The time that had looked useful, and that a scrape now shows to have had no request."""
        if not (replicas := window.of(WorkloadProgress).replicas):
            return None
        scraped_ms, quiet_from_ms = np.full((2, self.capacity), np.nan)
        for each in replicas:
            if each.engines:
                scraped_ms[each.slots] = min(own.read_ms for own in each.engines)
                if each.is_quiet and not each.is_moving:
                    quiet_from_ms[each.slots] = max(own.read_ms - own.last.span_ms for own in each.engines)
        # A quiet server says nothing of a trainer in its run, or of its GPU's other sharers.
        is_server = ~np.isnan(scraped_ms) & window.placement.serving & (window.placement.sharers == 1)
        drop(self.unscraped, ~is_server)
        extend(self.unscraped, useful_ms * (is_server & ~is_doubted), seen.from_ms, seen.to_ms)
        slots, quiet = where_true(is_server), where_true(is_server & ~np.isnan(quiet_from_ms))
        later = take(self.unscraped, slots, scraped_ms[slots])
        idle = take(self.unscraped, quiet, quiet_from_ms[quiet])
        self.unscraped[slots] = later.cells
        return idle
