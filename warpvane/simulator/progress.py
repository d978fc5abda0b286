"""How much of the time that runs held their GPUs really advanced their work.

It goes by what scripts have asked of each GPU, and by what faults do to its pace. It uses no detector.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warpvane.simulator.gpus import Column, Gpus, Slots
from warpvane.simulator.truth import GpuTime, Truth


@dataclass
class _Holding:
    workload: str
    slots: Slots
    share: float
    # Its GPUs' running totals when it began, and at its last checkpoint.
    held_s: float
    useful_s: float
    saved_s: float
    redone_s: float = 0


class Progress:
    def __init__(self, gpus: Gpus, truth: Truth) -> None:
        self._gpus, self._truth = gpus, truth
        self._held_s, self._useful_s = np.zeros((2, len(gpus.duty)))
        self._runs: dict[str, _Holding] = {}
        # The GPUs that a fault has set back now. Healthy ranks differ too, by design, and lose nothing.
        self.is_slowed = np.zeros(len(gpus.duty), bool)

    def start(self, run: str, workload: str, slots: Slots, share: float) -> None:
        held_s, useful_s = self._held_s[slots].sum(), self._useful_s[slots].sum()
        self._runs[run] = _Holding(workload, slots, share, held_s, useful_s, useful_s)

    def save(self, run: str) -> None:
        if own := self._runs.get(run):
            own.saved_s = self._useful_s[own.slots].sum()

    def fail(self, run: str) -> None:
        if own := self._runs.get(run):
            own.redone_s += self._useful_s[own.slots].sum() - own.saved_s
            self.save(run)

    def end(self, run: str) -> None:
        if own := self._runs.pop(run, None):
            total = self._truth.gpu_time.setdefault(own.workload, GpuTime())
            total.held_s += float(own.share * (self._held_s[own.slots].sum() - own.held_s))
            worked_s = self._useful_s[own.slots].sum() - own.useful_s
            total.useful_s += float(own.share * (worked_s - own.redone_s))

    def end_all(self) -> None:
        for run in list(self._runs):
            self.end(run)

    def advance(self, seconds: float) -> None:
        """Call once the GPUs have been read, for their clocks."""
        self._held_s += seconds
        computes = self._gpus.computes()
        self._useful_s += seconds * computes * self._pace(computes)

    def _pace(self, computes: NDArray[np.bool_]) -> Column:
        """A job keeps the pace of the ranks that have to wait, or where none does, of its slowest clock."""
        pace = np.ones(len(self.is_slowed))
        for own in self._runs.values() if self.is_slowed.any() else ():
            if self.is_slowed[own.slots[0]]:
                duty = self._gpus.duty[own.slots].min()
                clock = self._gpus.clock_kept(own.slots).min(where=computes[own.slots], initial=1)
                pace[own.slots] = duty if duty < 1 else clock
        return pace
