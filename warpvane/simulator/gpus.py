"""Every GPU's state as columns, and the physics that turns what software asks for into readings."""

from collections.abc import Sequence
from math import exp, sin, sqrt, tau
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.health import FabricState
from warpvane.simulator.hardware import ALL_METRICS, GpuModel

Column = NDArray[np.float64]
Slots = NDArray[np.intp]

IDLE_BIT, APPLICATION_CLOCKS_BIT, POWER_CAP_BIT, SW_THERMAL_BIT = 0x1, 0x2, 0x4, 0x20
POWER_BRAKE_BITS = 0x88
HEALTHY_FABRIC_MASK = 0x1AA
COUNTERS = ("pcie_replays", "ecc_corrected", "nvlink_replays", "nvlink_crc_errors", "nvlink_recoveries")

# Power above idle goes as the clock to this power: a locked H100 drew 583 W at 1,590 MHz, beside 690 W.
_POWER_EXPONENT = 1.5
# A capped H100 averages 690 W of its 700.
_CAP_HEADROOM = 0.985
_HEAT_LAG_S = 25
_CLOCK_STEP_MHZ = 15


class Activity(NamedTuple):
    """`load` is the power that it wants at full clock, from 0 when idle to 1 at the default limit."""

    utilization_pct: float
    sm_pct: float
    tensor_pct: float
    dram_pct: float
    load: float
    pcie_mib_s: float
    nvlink_mib_s: float
    # The spread of one instant's work about the mean, as a share of it.
    burst: float = 0.008


IDLE = Activity(0, 0, 0, 0, 0, 0.2, 0)
# A collective that spins on a few SMs. H100s that wait like this draw 118-154 W.
WAITING = Activity(100, 12, 0, 0.1, 0.035, 15, 0, 0)


class Gpus:
    def __init__(self, models: Sequence[GpuModel], inlet_c: Column, rng: np.random.Generator) -> None:
        self._rng = rng
        count = len(models)

        def of_model(field: str) -> Column:
            return np.array([getattr(model, field) for model in models], float)

        self._empty_w, self._loaded_w = of_model("empty_w"), of_model("loaded_w")
        self._default_limit_w = of_model("limit_w")
        self._idle_clock_mhz, self._max_operating_c = of_model("idle_clock_mhz"), of_model("max_operating_c")
        self._pcie_generation, self._inlet_c = of_model("pcie_generation"), inlet_c
        self._mean_inlet_c = inlet_c
        # Leaky chips need more power for the same work, which puts healthy clocks 8-9% apart at the cap.
        silicon = 1 + rng.normal(0, 0.04, count).clip(-0.065, 0.065)
        self._span_w = (of_model("limit_w") - self._loaded_w) * silicon
        self._demand, self._healthy_memory_rise = of_model("demand"), of_model("memory_rise")
        self._driver_mib, self._whole_watts = of_model("driver_mib"), of_model("reads_whole_watts") > 0
        self._reason_bits = of_model("reason_bits").astype(int)
        self._healthy_c_per_w = of_model("rise_c") / of_model("limit_w") * rng.uniform(0.82, 1.18, count)
        self._temperature_c: Column | None = None

        # What workloads set.
        self.activity = np.tile(np.array(IDLE, float)[:, None], count)
        self.traffic = np.ones(count)
        self.memory_mib = np.zeros(count)
        # What faults set. A rank computes for `duty` of the time, and for the rest it spins or sleeps.
        self.duty, self.spins = np.ones(count), np.ones(count)
        self.leaked_mib, self.stray_mib = np.zeros(count), np.zeros(count)
        self.clock_ceiling, self.forced_reasons = np.ones(count), np.zeros(count)
        # What a broken sensor says in place of the true power.
        self.false_power_w = np.full(count, np.nan)
        self.c_per_w, self.memory_rise = self._healthy_c_per_w.copy(), self._healthy_memory_rise.copy()
        self.counts_per_s = {name: np.zeros(count) for name in COUNTERS}
        self.pcie_gain = np.ones(count)

        self._readings = np.zeros((len(ALL_METRICS), count))
        self._rows = dict(zip(ALL_METRICS, self._readings, strict=True))
        for metric, field in (
            ("memory_total_mib", "memory_mib"),
            ("power_limit_w", "limit_w"),
            ("max_sm_clock_mhz", "max_clock_mhz"),
            ("memory_clock_mhz", "memory_clock_mhz"),
            ("slowdown_temperature_c", "slowdown_c"),
            ("nvlinks", "nvlinks"),
            ("nvlinks_up", "nvlinks"),
        ):
            self[metric][:] = of_model(field)
        self["pcie_width"][:] = self["max_pcie_width"][:] = 16
        self["fabric_state"][:], self["fabric_health_mask"][:] = FabricState.JOINED, HEALTHY_FABRIC_MASK
        # Healthy GPUs carry old counts, and add to them now and then.
        for metric, most in (("pcie_replays", 40), ("ecc_corrected", 200), ("remapped_rows_corrected", 3)):
            self[metric][:] = rng.integers(1, most, count) * (rng.random(count) < 0.1)
        for metric in ("pcie_replays", "ecc_corrected", "nvlink_replays"):
            self.counts_per_s[metric][rng.random(count) < 0.05] = 1 / 7200

    def __getitem__(self, metric: str) -> Column:
        return self._rows[metric]

    def _wanted_w(self, slots: Slots | slice, load: float | Column) -> Column:
        """Only heavy work has the model's whole demand."""
        demand = 1 + (self._demand[slots] - 1) * np.minimum(load, 1) ** 2
        wanted_w: Column = self._span_w[slots] * load * demand
        return wanted_w

    def normal_clock(self, slots: Slots, load: float) -> Column:
        """As a share of the highest clock, under this load and the present power limit."""
        allowed_w = self["power_limit_w"][slots] * _CAP_HEADROOM - self._loaded_w[slots]
        clock: Column = (allowed_w / self._wanted_w(slots, load)).clip(max=1) ** (1 / _POWER_EXPONENT)
        return clock

    def computes(self) -> NDArray[np.bool_]:
        """Whether each is asked for real work, and not to rest, spin or copy a checkpoint out."""
        asked = Activity(*self.activity)
        spins = (asked.sm_pct == WAITING.sm_pct) & (asked.dram_pct == WAITING.dram_pct)
        return np.where(spins, False, (asked.tensor_pct > 0) | (asked.utilization_pct > 10))

    def clock_kept(self, slots: Slots) -> Column:
        """The share of the clock that they would have at their present work, with the default power limit."""
        allowed_w = self._default_limit_w[slots] * _CAP_HEADROOM - self._loaded_w[slots]
        wanted_w = np.maximum(self._wanted_w(slots, Activity(*self.activity[:, slots]).load), 1)
        healthy_mhz = self["max_sm_clock_mhz"][slots] * (allowed_w / wanted_w).clip(max=1) ** (
            1 / _POWER_EXPONENT
        )
        kept: Column = np.minimum(self["sm_clock_mhz"][slots] / healthy_mhz, 1)
        return kept

    def power_at(self, slots: Slots, load: float, clock: Column) -> Column:
        return self._loaded_w[slots] + self._wanted_w(slots, load) * clock**_POWER_EXPONENT

    def cooling_for(self, slots: Slots, power_w: Column, margin_c: float = 0) -> Column:
        """The `c_per_w` at which this power settles this far under the highest operating temperature."""
        return (self._max_operating_c[slots] - margin_c - self._inlet_c[slots]) / power_w

    def memory_rise_for(self, slots: Slots, power_w: Column, temperature_c: float) -> Column:
        return (temperature_c - self._inlet_c[slots]) / (self.c_per_w[slots] * power_w)

    def mend_cooling(self, slots: Slots) -> None:
        self.c_per_w[slots], self.memory_rise[slots] = (
            self._healthy_c_per_w[slots],
            self._healthy_memory_rise[slots],
        )

    def read(self, time_s: float, interval_s: int) -> Column:
        """Moves on by one interval. Returns a row of `ALL_METRICS` for each GPU."""
        count = len(self.duty)
        noise, chance = self._rng.standard_normal((4, count)), self._rng.random(count)
        used_mib = self.memory_mib + self.leaked_mib + self.stray_mib + self._driver_mib
        np.floor(np.minimum(used_mib, self["memory_total_mib"]), out=self["memory_used_mib"])
        loaded = self.memory_mib > 0
        self["pcie_generation"][:] = np.where(loaded, self._pcie_generation, 1)
        load = self._work(noise, interval_s)
        # One sample in fifty falls between steps, and one in a hundred on a kernel that draws more than most.
        load *= 1 + 0.04 * noise[1] - 20 * np.maximum(0.02 - chance, 0) + 50 * np.maximum(chance - 0.99, 0)
        self._power(self._wanted_w(slice(None), load), loaded, noise, chance, time_s, interval_s)
        for metric, per_s in self.counts_per_s.items():
            if len(rising := per_s.nonzero()[0]):
                self[metric][rising] += self._rng.poisson(per_s[rising] * interval_s)
        return np.ascontiguousarray(self._readings.T)

    def _work(self, noise: Column, interval_s: int) -> Column:
        """Sets the readings of activity, and returns the load."""
        utilization, sm, tensor, dram, load, pcie, nvlink, burst = self.activity
        duty = np.where(load > 2 * WAITING.load, self.duty, 1)
        waiting = (1 - duty) * self.spins
        spread = (burst + 0.2 * (1 - duty - waiting)) * noise[0]
        level, full = duty * self.traffic, 100 / np.maximum(utilization, 1)
        # Utilisation and power are of the last instant; profiling counters are means over the interval.
        instant = np.minimum(level * np.maximum(1 + spread, 0), full)
        mean = np.minimum(level * np.maximum(1 + (spread + 0.03 * noise[1]) / sqrt(interval_s), 0), full)
        self["utilization_pct"][:] = np.minimum(utilization * (instant + waiting), 100).round()
        self["memory_activity_pct"][:] = np.minimum(dram * instant * (1.2 + 0.06 * noise[2]), 100).round()
        self["engine_activity_pct"][:] = np.minimum(utilization * (mean + waiting), 100).round(2)
        self["sm_activity_pct"][:] = np.minimum(sm * mean + WAITING.sm_pct * waiting, 100).round(2)
        self["tensor_activity_pct"][:] = (tensor * mean).round(2)
        self["dram_activity_pct"][:] = (dram * mean).round(2)
        moved = mean * np.exp(0.15 * noise[2])
        self["pcie_rx_mib_s"][:] = (pcie * moved * self.pcie_gain).round(2)
        self["pcie_tx_mib_s"][:] = (0.3 * self["pcie_rx_mib_s"]).round(2)
        self["nvlink_tx_mib_s"][:] = self["nvlink_rx_mib_s"][:] = (nvlink * moved).round(2)
        self["nvlink_mib_s"][:] = 2 * self["nvlink_tx_mib_s"]
        wanted: Column = load * instant + WAITING.load * waiting
        return wanted

    def _power(
        self,
        wanted_w: Column,
        loaded: NDArray[np.bool_],
        noise: Column,
        chance: Column,
        time_s: float,
        step_s: int,
    ) -> None:
        wanted_w = np.maximum(wanted_w, 1e-3)
        base_w = np.where(loaded, self._loaded_w, self._empty_w)
        self._inlet_c = inlet_c = self._mean_inlet_c + 1.5 * sin(tau * (time_s / 86_400 - 0.375))
        # Each limit as the share of the wanted power that it lets through.
        by_cap = (self["power_limit_w"] * _CAP_HEADROOM - base_w) / wanted_w
        by_ceiling = self.clock_ceiling**_POWER_EXPONENT
        share = np.minimum(by_cap, by_ceiling)

        settled_c = inlet_c + self.c_per_w * (base_w + wanted_w * share)
        before_c = settled_c if self._temperature_c is None else self._temperature_c
        temperature_c = settled_c + (before_c - settled_c) * exp(-step_s / _HEAT_LAG_S)
        hot = temperature_c >= self._max_operating_c
        by_heat = ((self._max_operating_c - inlet_c) / self.c_per_w - base_w) / wanted_w
        share = np.where(hot, np.minimum(share, by_heat), share).clip(np.minimum(by_ceiling, 0.05))
        self._temperature_c = temperature_c = np.minimum(temperature_c, self._max_operating_c)

        capped = by_cap <= share
        overshoot = np.where(capped & (chance > 0.9997), 1.2, 1)
        power_w = (base_w + wanted_w * share) * (overshoot + 0.008 * noise[3])
        clock_mhz = self["max_sm_clock_mhz"] * share ** (1 / _POWER_EXPONENT)
        clock_mhz = (clock_mhz / _CLOCK_STEP_MHZ).round() * _CLOCK_STEP_MHZ
        self["sm_clock_mhz"][:] = np.where(loaded | (self.clock_ceiling < 1), clock_mhz, self._idle_clock_mhz)
        reasons = self.forced_reasons + IDLE_BIT * ~loaded + POWER_CAP_BIT * capped + SW_THERMAL_BIT * hot
        self["clock_reasons"][:] = reasons.astype(int) & self._reason_bits
        self["power_w"][:] = np.where(np.isnan(self.false_power_w), power_w, self.false_power_w).round(2)
        np.rint(self["power_w"], out=self["power_w"], where=self._whole_watts)
        self["energy_j"][:] += (power_w * step_s).round()
        self["temperature_c"][:] = (temperature_c + 0.4 * noise[2]).round()
        self["temperature_margin_c"][:] = self._max_operating_c - self["temperature_c"]
        memory_c = inlet_c + (temperature_c - inlet_c) * self.memory_rise
        # Memory is cooled by the same plate, but its own fault aside it stays under its limit of 95.
        self["memory_temperature_c"][:] = np.where(
            self.memory_rise > self._healthy_memory_rise, memory_c, np.minimum(memory_c, temperature_c + 5)
        ).round()
