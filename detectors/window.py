"""What a detector sees: one closed window over the whole cluster. Every array has one cell per GPU slot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isnan
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from detectors.arrays.columns import Bools, Column, Columns, Floats, Ints, read_ring, where_true, write_ring
from detectors.arrays.groups import group_count
from schemas.clock import to_datetime
from schemas.cross_check import limit_in_force_w
from schemas.events import IDLE_UTILIZATION_PCT, Engine
from schemas.incidents import Series
from schemas.metrics import METRICS

if TYPE_CHECKING:
    from detectors.base import Stage

_Result = TypeVar("_Result")

HISTORY_WINDOWS = 30
# Hardware slowdown begins this far above a GPU's limit: 2 °C on an H100, 4 on an A100 and more on others.
SLOWDOWN_OVER_LIMIT_C = 4
# Each metric's word and its bit there. A word is a float64, so that it can be missing, and holds 53 bits.
PRESENCE_BITS = {name: (number // 53, 1 << number % 53) for number, name in enumerate(METRICS)}
PRESENCE_WORDS = 1 + max(word for word, _ in PRESENCE_BITS.values())


class Placement(Columns):
    """Each GPU's allocation, as the numbers of the groups that it is compared in; -1 if unallocated."""

    run = Column(np.int32, -1)
    # One run's GPUs of one model: different models are never compared.
    peers = Column(np.int32, -1)
    # One workload's GPUs of one model, over all its runs; and the same for all workloads of its class.
    baseline = Column(np.int32, -1)
    class_baseline = Column(np.int32, -1)
    # The share of the GPU that is allocated, and to how many runs.
    held_share = Column(np.float64)
    sharers = Column(np.int16)
    # Whether the workload has a name, and whether its class is inference or interactive.
    named = Column(np.bool_)
    serving = Column(np.bool_)
    interactive = Column(np.bool_)
    since_ms = Column(np.int64)


class NodeStatus(Columns):
    """What is known of each GPU and its node apart from the samples."""

    node = Column(np.int32, -1)
    # GPUs that could take each other's work: one pool, one model and one way of sharing.
    pool = Column(np.int32, -1)
    model_limit_c = Column(np.float32, np.nan)
    model_limit_w = Column(np.float32, np.nan)
    model_memory_mib = Column(np.float32, np.nan)
    # From the table of vendors: the power limit at which a low clock is routine, the temperature from which
    # heat can explain one, and the memory that the driver itself uses.
    assumed_limit_w = Column(np.float32, np.nan)
    hot_c = Column(np.float32, np.nan)
    driver_memory_mib = Column(np.float32)
    # When the node's last samples arrived, however old they were, and how often it sends them.
    heard_ms = Column(np.float64, np.nan)
    interval_ms = Column(np.float64, np.nan)
    bindings_known = Column(np.bool_)
    sliced = Column(np.bool_)
    # What the collector says: of this GPU, of the driver, of its exporter, and of itself.
    gone = Column(np.bool_)
    driver_down = Column(np.bool_)
    exporter_down = Column(np.bool_)
    paused = Column(np.bool_)
    # Its collector has said goodbye, or Prometheus no longer lists its target.
    stopped = Column(np.bool_)
    # It is read from Prometheus, and whether that is failing.
    is_relayed = Column(np.bool_)
    source_down = Column(np.bool_)
    # A recording ends with this GPU gone, so there is nothing more to wait for.
    ended_gone = Column(np.bool_)
    # What Kubernetes says. A node that it doesn't know is neither ready nor closed to new work.
    ready = Column(np.bool_)
    closed = Column(np.bool_)
    # Closed by a person or by automation, and not merely unready.
    cordoned = Column(np.bool_)
    # The whole GPUs that it offers; infinite where they are divided, and so can't be counted.
    advertised = Column(np.float32, np.nan)
    # Network ports that are worse than they have been, and running totals of their counters.
    bad_ports = Column(np.float32, np.nan)
    port_flaps = Column(np.float64, np.nan)
    port_errors = Column(np.float64, np.nan)


class Readings(Struct, frozen=True, dict=True):
    """Means over the window unless named otherwise. Missing is NaN."""

    # The metrics that any GPU had.
    metrics: frozenset[str]
    # For each of `PRESENCE_WORDS`, a row of the bits of the metrics that each GPU had.
    presence: Floats
    # Whether the GPU gave any metric that shows that it still answers.
    was_read: Bools
    # Any of `METRICS`, aggregated as its type says. The fields below are those that built-in detectors read.
    # Ask while the window is being evaluated, since its samples are then dropped.
    metric: Callable[[str], Floats]
    first_ms: Floats
    last_ms: Floats
    # Also above zero for a GPU that its node's samples left out.
    covered_s: Floats
    utilization_pct: Floats
    lowest_utilization_pct: Floats
    highest_utilization_pct: Floats
    sm_activity_pct: Floats
    tensor_activity_pct: Floats
    dram_activity_pct: Floats
    memory_activity_pct: Floats
    memory_floor_mib: Floats
    memory_peak_mib: Floats
    memory_total_mib: Floats
    temperature_c: Floats
    memory_temperature_c: Floats
    temperature_margin_c: Floats
    slowdown_temperature_c: Floats
    power_w: Floats
    lowest_power_w: Floats
    highest_power_w: Floats
    power_limit_w: Floats
    lowest_clock_mhz: Floats
    highest_clock_mhz: Floats
    max_sm_clock_mhz: Floats
    pcie_tx_mib_s: Floats
    pcie_rx_mib_s: Floats
    nvlink_tx_mib_s: Floats
    nvlink_rx_mib_s: Floats
    nvlink_mib_s: Floats
    # The highest in the window.
    pcie_width: Floats
    max_pcie_width: Floats
    pcie_generation: Floats
    pcie_replays: Floats
    nvlinks_up: Floats
    nvlink_crc_errors: Floats
    nvlink_data_crc_errors: Floats
    nvlink_replays: Floats
    nvlink_recoveries: Floats
    ecc_corrected: Floats
    ecc_uncorrected: Floats
    ecc_aggregate_uncorrected: Floats
    remap_pending: Floats
    remap_failed: Floats
    retirement_pending: Floats
    repair_pending: Floats
    sram_threshold_exceeded: Floats
    memory_unrepairable: Floats
    recovery_action: Floats
    fabric_state: Floats
    fabric_health_summary: Floats
    fabric_health_mask: Floats
    mig_enabled: Floats
    busy_share: Floats
    # Of the samples, those that the ledger books as busy.
    working_share: Floats
    # Of the samples, those in which utilisation read 0 and the other readings showed work.
    unmeasured_work_share: Floats
    # Over the samples in which the GPU was busy, since an idle GPU clocks down by design.
    busy_clock_mhz: Floats
    busy_power_w: Floats
    busy_temperature_c: Floats
    thermal_share: Floats
    brake_share: Floats
    hardware_slowdown_share: Floats
    power_cap_share: Floats
    set_clock_share: Floats
    idle_reason_share: Floats

    @cached_property
    def idle(self) -> Bools:
        return (self.utilization_pct <= IDLE_UTILIZATION_PCT) & ~self.working

    @cached_property
    def working(self) -> Bools:
        return (self.utilization_pct > IDLE_UTILIZATION_PCT) | (self.unmeasured_work_share > 0)

    @cached_property
    def clock_mhz(self) -> Floats:
        """While busy or, for a GPU that never was, the middle of its range."""
        middle_mhz = (self.lowest_clock_mhz + self.highest_clock_mhz) / 2
        return np.where(np.isnan(self.busy_clock_mhz), middle_mhz, self.busy_clock_mhz)

    @cached_property
    def activity_pct(self) -> Floats:
        """The highest sign that the GPU moves memory or computes."""
        return np.fmax(self.memory_activity_pct, np.fmax(self.dram_activity_pct, self.tensor_activity_pct))

    @cached_property
    def pcie_traffic_mib_s(self) -> Floats:
        return self.pcie_tx_mib_s + self.pcie_rx_mib_s

    @cached_property
    def nvlink_traffic_mib_s(self) -> Floats:
        both = self.nvlink_tx_mib_s + self.nvlink_rx_mib_s
        return np.where(np.isnan(both), self.nvlink_mib_s, both)


class History(Columns):
    """The last few windows, kept as evidence."""

    utilization_pct = Column(np.float32, np.nan, HISTORY_WINDOWS)
    sm_activity_pct = Column(np.float32, np.nan, HISTORY_WINDOWS)
    busy_clock_mhz = Column(np.float32, np.nan, HISTORY_WINDOWS)
    power_w = Column(np.float32, np.nan, HISTORY_WINDOWS)
    temperature_c = Column(np.float32, np.nan, HISTORY_WINDOWS)
    memory_peak_mib = Column(np.float32, np.nan, HISTORY_WINDOWS)
    presence = Column(np.float64, np.nan, PRESENCE_WORDS * HISTORY_WINDOWS)

    def add(self, window: "Window") -> None:
        for name in self.declared:
            if name != "presence":
                window.write(self.column(name), getattr(window.readings, name))
        for word, bits in enumerate(window.readings.presence):
            window.write(nth_ring(self.presence, word), bits)


def nth_ring(rings: Floats, number: int) -> Floats:
    """One of several ring buffers that lie side by side in one column."""
    return rings[:, number * HISTORY_WINDOWS : (number + 1) * HISTORY_WINDOWS]


class EngineReading(NamedTuple):
    # The run that leads the replica.
    run: str
    time_ms: int
    engine: Engine


@dataclass(frozen=True)
class Window:
    end_ms: int
    previous_end_ms: int
    length_s: int
    readings: Readings
    placement: Placement
    node_status: NodeStatus
    history: History
    # Workloads' own counters, in the order in which they came.
    engines: Sequence[EngineReading] = ()
    # What each stage has worked out, by the stage's class.
    results: dict[type, Any] = field(default_factory=dict)

    def of(self, stage: "type[Stage[_Result]]") -> _Result:
        result: _Result = self.results[stage]
        return result

    @cached_property
    def memory_total_mib(self) -> Floats:
        total_mib = self.readings.memory_total_mib
        return np.where(np.isnan(total_mib), self.node_status.model_memory_mib, total_mib)

    @cached_property
    def power_limit_w(self) -> Floats:
        return limit_in_force_w(self.readings.power_limit_w, self.node_status.model_limit_w)

    @cached_property
    def temperature_margin_c(self) -> Floats:
        """How far each GPU is below its own limit; NaN where that isn't known."""
        now, limit_c = self.readings, self.node_status.model_limit_c
        if self.has("slowdown_temperature_c"):
            own_c = now.slowdown_temperature_c - SLOWDOWN_OVER_LIMIT_C
            limit_c = np.where(np.isnan(own_c), limit_c, own_c)
        return np.where(
            np.isnan(now.temperature_margin_c), limit_c - now.temperature_c, now.temperature_margin_c
        )

    @cached_property
    def allocated(self) -> Bools:
        return self.placement.run >= 0

    @cached_property
    def programs_memory_mib(self) -> Floats:
        """The least that was in use, without the driver's own."""
        return self.readings.memory_floor_mib - self.node_status.driver_memory_mib

    @cached_property
    def run_sizes(self) -> Floats:
        return group_count(self.allocated, self.placement.run)

    def has_steady_power(self, span_s: float) -> Bools:
        """Whether each GPU's power has read exactly the same for that long, as a latched sensor's does."""
        now = self.readings
        steady: Bools = now.lowest_power_w == now.highest_power_w
        if len(slots := where_true(steady)):
            cells = self.recent(self.history.power_w, slots, round(span_s / self.length_s) + 1)
            is_same = np.fmin.reduce(cells, axis=1) == np.fmax.reduce(cells, axis=1)
            steady[slots] = is_same & ~np.isnan(cells[:, : max(cells.shape[1] // 2, 1)]).all(axis=1)
        return steady

    def has(self, *metrics: str) -> bool:
        return not self.readings.metrics.isdisjoint(metrics)

    def write(self, ring: Floats, values: Floats) -> None:
        write_ring(ring, self.length_s * 1000, self.previous_end_ms, self.end_ms, values)

    def recent(self, ring: Floats, slots: Ints, windows: int = HISTORY_WINDOWS) -> Floats:
        """Those slots' last cells, oldest first."""
        return read_ring(ring, self.length_s * 1000, self.end_ms, slots, windows)

    def ends_period(self, period_s: int, early_s: int = 0) -> bool:
        """Whether a period of the log's time has ended since the last window. Each ends `early_s` early."""
        before_s, now_s = self.previous_end_ms // 1000 + early_s, self.end_ms // 1000 + early_s
        return now_s // period_s > before_s // period_s

    def series(self, name: str, unit: str, ring: Floats, slots: Ints, step_s: int | None = None) -> Series:
        """The median of those slots' rows in a ring."""
        step_s = step_s or self.length_s
        rows = np.sort(read_ring(ring, step_s * 1000, self.end_ms, slots), axis=0)
        middle = np.add.reduce(rows == rows) // 2
        medians = rows[middle, np.arange(rows.shape[1])].tolist()
        values = tuple(None if isnan(value) else round(value, 1) for value in medians)
        return Series(name, unit, to_datetime(self.end_ms), step_s, values)

    def utilization_series(self, slots: Ints, name: str = "Utilisation") -> Series:
        return self.series(name, "%", self.history.utilization_pct, slots)

    def coverage(self, metrics: tuple[str, ...], slots: Ints) -> dict[str, float]:
        """The share of recent windows, since those GPUs' first, in which they had each metric."""
        words = np.stack(
            [self.recent(nth_ring(self.history.presence, n), slots) for n in range(PRESENCE_WORDS)]
        )
        had = np.fmax(words[:, :, np.argmax(~np.isnan(words[0]).all(axis=0)) :], 0).astype(np.int64)
        counts = {
            name: np.count_nonzero(had[PRESENCE_BITS[name][0]] & PRESENCE_BITS[name][1]) for name in metrics
        }
        return {name: round(int(count) / had[0].size, 2) for name, count in counts.items()}
