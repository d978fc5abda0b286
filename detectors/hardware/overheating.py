"""A GPU is hot for long, or keeps heating up, against the device's own limit."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, Ints, where_true
from detectors.baselines.table import Baselines
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import Celsius, DetectorSettings, Seconds
from detectors.verdicts import (
    CRITICAL,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import HISTORY_WINDOWS, SLOWDOWN_OVER_LIMIT_C, Window
from detectors.windowed import WindowDetector
from schemas.incidents import Incident
from schemas.text import duration

# A cooling failure shows as this on some nodes, and as thermal throttling on others.
HEAT = "heat"
_COOLED_C = 3
# Within this, one sentence holds for two hot GPUs.
_SAME_HEAT_C = 2
# Sensors give whole degrees, so a GPU that is held at its limit often reads one under.
_ROUNDING_C = 0.5
# A climb counts from this close to the limit, if it would get there within as long again as it has lasted.
_CLIMB_FROM_C, _MIN_CLIMB_C = 10, 2
_STEADY_POWER = 0.05
# A checkpoint or an evaluation lets a GPU cool off, which says nothing about its cooling.
_LONGEST_REST_S = 600


@dataclass(frozen=True)
class _Heat:
    core_margin_c: Floats
    memory_margin_c: Floats
    climbing: Bools


class OverheatingSettings(DetectorSettings, frozen=True):
    min_margin_c: Celsius = 0.0
    """How close to the limit counts, to the nearest degree."""
    fallback_limit_c: Celsius = 90.0
    """The limit where none is known."""
    memory_limit_c: Celsius = 95.0
    """The limit for memory."""
    hold_s: Seconds = 480
    """How long it must last."""
    clear_s: Seconds = 900
    """How long it must be 3 °C cooler."""


class Overheating(WindowDetector):
    kind = "overheating"
    settings = OverheatingSettings
    noun = "overheating"
    causes = {
        "throttling": lambda pair: pair.same_gpu() or (pair.same_node() and pair.cause.cause == "thermal")
    }
    precedence = 90
    finds_hardware_faults = True
    faults_by = "gpu"
    scope = "node"
    needs = (("temperature_c",),)
    also_reads = ("temperature_margin_c", "slowdown_temperature_c", "memory_temperature_c", "power_w")

    hot_power_w = Column(np.float32, np.nan)
    since_hot_s = Column(np.float32)

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable:
        return HEAT

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, own_c = window.readings, window.temperature_margin_c
        core_c = np.where(np.isnan(own_c), settings.fallback_limit_c - now.temperature_c, own_c)
        heat = _Heat(
            core_c, settings.memory_limit_c - now.memory_temperature_c, np.zeros(self.capacity, bool)
        )
        if len(near := where_true(core_c <= _CLIMB_FROM_C)):
            heat.climbing[near] = _is_climbing(window, near, core_c[near])
        # Adding zero times a reading keeps a missing one missing.
        least_c = np.fmin(core_c, heat.memory_margin_c) + 0 * now.temperature_c
        hot = least_c <= settings.min_margin_c + _ROUNDING_C
        self.since_hot_s[:] += now.covered_s
        if self.is_quiet(hot | heat.climbing):
            return None
        self.hot_power_w[hot], self.since_hot_s[hot] = now.power_w[hot], 0
        resting = (now.power_w < (1 - _STEADY_POWER) * self.hot_power_w) & (
            self.since_hot_s <= _LONGEST_REST_S
        )
        return Verdicts(
            verdict_levels(
                hot | heat.climbing,
                np.where(own_c <= -SLOWDOWN_OVER_LIMIT_C, CRITICAL, WARNING),
                (least_c >= settings.min_margin_c + _COOLED_C) & ~resting,
            ),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s, clear_weight=1),
            partial(_explain, window, settings, heat),
            figures={"temperature_c": now.temperature_c, "memory_temperature_c": now.memory_temperature_c},
        )


def _is_climbing(window: Window, slots: Ints, left_c: Floats) -> Bools:
    """A GPU that was given more work warms up too, but its power rises, and its climb levels off."""
    history = window.history
    temperature_c, power_w = (
        np.median(window.recent(ring, slots).reshape(len(slots), 3, HISTORY_WINDOWS // 3), axis=2)
        for ring in (history.temperature_c, history.power_w)
    )
    first_c, last_c = np.diff(temperature_c).T
    steady = power_w[:, 2] <= (1 + _STEADY_POWER) * power_w[:, 0]
    climbing: Bools = steady & (np.minimum(first_c, last_c) >= _MIN_CLIMB_C) & (last_c >= 0.7 * first_c)
    climbing &= left_c <= 3 * last_c
    return climbing


def _explain(window: Window, settings: GpuSettings, heat: _Heat, case: Case) -> Explanation:
    now = window.readings
    slot, gpu = case.worst(-np.fmin(heat.core_margin_c, heat.memory_margin_c)[case.slots])
    hot_within_c = settings.min_margin_c + _ROUNDING_C
    each_in_memory = heat.memory_margin_c < np.minimum(heat.core_margin_c, hot_within_c + 1e-6)
    in_memory = bool(each_in_memory[slot])
    metric = "memory_temperature_c" if in_memory else "temperature_c"
    last_c, left_c = getattr(now, metric)[slot], heat.memory_margin_c if in_memory else heat.core_margin_c
    limit_c, is_hot, means_c = last_c + left_c[slot], left_c <= hot_within_c, case.means(metric)
    assumed = in_memory or np.isnan(window.temperature_margin_c[slot])
    limit = f"{'an assumed' if assumed else 'a'} limit of {limit_c:.0f} °C"
    several = len(case.slots) > max(len(case.members) / 2, 1)
    alike = (each_in_memory == in_memory) & (is_hot == is_hot[slot])
    case, others = case.split(slot, alike[case.slots] & (case.distances(means_c, slot) <= _SAME_HEAT_C))
    mean_c, lasted = case.mean(metric), duration(case.lasted_s)
    if is_hot[slot]:
        cause = "hot memory" if in_memory else "hot"
        what = f"been too hot{' in memory' * in_memory}, at {mean_c:.0f} °C on average for {lasted}"
        what += f" and last at {last_c:.0f} °C" * (round(last_c) != round(mean_c))
    else:
        cause, what = "climbing", f"kept heating up under a steady load, to {last_c:.0f} °C"
    return Explanation(
        summary=f"{case.names} {case.verb('has', 'have')} {what}, against {limit}{case.also('hot', others)}.",
        action="Check the node's fans and inlet temperature (`ipmitool sensor`); drain it if it stays hot."
        if several
        else case.advise("Check this GPU's airflow and heat sink (`{read_temperatures}`).", [gpu]),
        blame="hardware",
        reference=f"{limit}{', given by the device or its model' * (not assumed)}",
        cause=cause,
        facts={"temperature_c": case.mean("temperature_c"), metric: mean_c, "limit_c": limit_c},
        evidence=[
            window.series("Temperature", "°C", window.history.temperature_c, np.array([slot])),
            window.series("Power", "W", window.history.power_w, np.array([slot])),
        ],
    )
