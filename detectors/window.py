"""What a detector sees: one closed window over the whole cluster. Every array has one cell per GPU slot."""

from dataclasses import dataclass

import numpy as np

from detectors.columns import Bools, Column, Columns, Floats, Ints, read_ring, write_ring
from schemas.clock import to_datetime
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.incidents import Series

_HISTORY_WINDOWS = 30


class Placement(Columns):
    """Who holds each GPU, as group numbers; -1 for a GPU that nobody holds."""

    run = Column(np.int32, -1)
    # One run's GPUs of one model: different models are never compared.
    peers = Column(np.int32, -1)
    # One workload's GPUs of one model, over all its runs.
    baseline = Column(np.int32, -1)
    held_share = Column(np.float64)
    named = Column(np.bool_)
    serving = Column(np.bool_)
    since_ms = Column(np.int64)


@dataclass(frozen=True)
class Readings:
    """Means over the window unless named otherwise. Missing is NaN."""

    first_ms: Floats
    covered_s: Floats
    utilization_pct: Floats
    memory_floor_mib: Floats
    memory_total_mib: Floats
    power_w: Floats
    power_limit_w: Floats
    lowest_clock_mhz: Floats
    highest_clock_mhz: Floats
    max_sm_clock_mhz: Floats
    busy_share: Floats
    # Over the samples in which the GPU was busy, since an idle GPU clocks down by design.
    busy_clock_mhz: Floats
    busy_power_w: Floats
    busy_temperature_c: Floats
    thermal_share: Floats
    brake_share: Floats
    hardware_slowdown_share: Floats
    power_cap_share: Floats
    set_clock_share: Floats

    @property
    def working(self) -> Bools:
        return self.utilization_pct > IDLE_UTILIZATION_PCT

    @property
    def idle(self) -> Bools:
        return self.utilization_pct <= IDLE_UTILIZATION_PCT


class History(Columns):
    """The last few windows, kept as evidence."""

    utilization_pct = Column(np.float32, np.nan, _HISTORY_WINDOWS)
    busy_clock_mhz = Column(np.float32, np.nan, _HISTORY_WINDOWS)
    power_w = Column(np.float32, np.nan, _HISTORY_WINDOWS)

    def add(self, window: "Window") -> None:
        for name, ring in self.arrays().items():
            values = getattr(window.readings, name)
            write_ring(ring, window.length_s * 1000, window.previous_end_ms, window.end_ms, values)


@dataclass(frozen=True)
class Window:
    end_ms: int
    previous_end_ms: int
    length_s: int
    readings: Readings
    placement: Placement
    history: History

    def series(self, name: str, unit: str, ring: Floats, slots: Ints, step_s: int | None = None) -> Series:
        """The median of those slots' rows in a ring."""
        step_s = step_s or self.length_s
        rows = np.sort(read_ring(ring, step_s * 1000, self.end_ms, slots), axis=0)
        middle = np.count_nonzero(~np.isnan(rows), axis=0) // 2
        medians = rows[middle, np.arange(rows.shape[1])].tolist()
        values = tuple(None if np.isnan(value) else round(value, 1) for value in medians)
        return Series(name, unit, to_datetime(self.end_ms), step_s, values)
