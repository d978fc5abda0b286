"""A wait at a barrier begins and ends within a window, which as a whole then looks like work.

Utilisation reads 100% throughout, but the window's mean power lies between a spinning GPU's and a working
one's, and says how much of it was spent waiting. Without this each checkpoint would hide half a minute.
"""

import numpy as np

from detectors.arrays.columns import Column, Columns, Floats, where_true
from detectors.window import Window
from detectors.workload.ranks import Barriers
from stream_jobs.pipeline.accounting.goodput.stalls import Activity


class Edges(Columns):
    # Of the last window.
    power_w = Column(np.float32, np.nan)
    lowest_power_w = Column(np.float32, np.nan)
    working_ms = Column(np.float32)
    was_waiting = Column(np.bool_)

    def waits_ms(self, window: Window, seen: Activity) -> tuple[Floats, Floats] | None:
        """How long each GPU waited at the end of the last window, and at the start of this one."""
        now, ranks, is_waiting, found = window.readings, window.of(Barriers).ranks, seen.waiting_ms > 0, None
        if ranks and len(slots := where_true(is_waiting != self.was_waiting)):
            begins, working_w = is_waiting[slots], ranks.working_power_w[slots]
            before_w, now_w = self.power_w[slots], now.power_w[slots]
            spin_w, mean_w = np.where(begins, now_w, before_w), np.where(begins, before_w, now_w)
            lowest_w = np.where(begins, self.lowest_power_w[slots], now.lowest_power_w[slots])
            # Work varies too, so some sample must have been nearer to spinning than to work.
            share = (working_w - mean_w) / np.maximum(working_w - spin_w, 1)
            share = np.where(2 * lowest_w < working_w + spin_w, np.clip(share, 0, 1), 0)
            found = np.zeros(self.capacity), np.zeros(self.capacity)
            found[0][slots] = share * self.working_ms[slots] * begins
            found[1][slots] = share * seen.working_ms[slots] * ~begins
        self.power_w[:], self.lowest_power_w[:] = now.power_w, now.lowest_power_w
        self.working_ms[:], self.was_waiting[:] = seen.working_ms - (found[1] if found else 0), is_waiting
        return found
