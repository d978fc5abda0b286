"""Discards a reading that is impossible, or that the rest of its sample contradicts.

Counters die and latch. Utilisation stays at 100% after a crash, or at 0 under some drivers, and DCGM's
profiling counters fall to 0 after an Xid 31. Every rule here reads one sample alone, so the ledger, the
detectors and the file readers come to the same answer however they batch their samples.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from schemas.array_types import Bools, Floats
from schemas.events import EMPTY_MIB, IDLE_UTILIZATION_PCT
from schemas.gpu_models import most_idle_power_w
from schemas.metrics import METRICS

_PROFILING = ("engine_activity_pct", "sm_activity_pct", "tensor_activity_pct", "dram_activity_pct")
# All that decides a sample's utilisation.
CHECKED_METRICS = (
    *("utilization_pct", "process_utilization_pct", "engine_activity_pct", "sm_activity_pct"),
    *("memory_activity_pct", "memory_used_mib", "power_w", "power_limit_w", "temperature_c", "sm_clock_mhz"),
    *("encoder_pct", "decoder_pct"),
)

# Healthy cards overshoot their limit by up to a quarter, for single readings.
IMPOSSIBLE_POWER = 1.5
# Shares of the limit. An idle H100 that holds a model stays under the first. No card that only idles or
# spins in a collective reaches the second.
LOW_POWER, WORKING_POWER = 0.25, 0.7
# No idle card draws this much. It is enough where no other reading says whether the GPU works.
_HIGH_POWER = 0.5
# Even a liquid-cooled GPU is above _WARM_C under heavy load, and above _COLD_C under any load.
_WARM_C, _COLD_C = 45, 33
# A kernel on a single SM of the largest GPU still reads 0.6%.
_NO_ACTIVITY_PCT = 0.1
_CLEAR_ACTIVITY_PCT, _BUSY_PCT = 10, 50
_PARKED_CLOCK_MHZ, _WORKING_CLOCK_MHZ = 350, 1000
_MISSING: Any = np.float64(np.nan)


@lru_cache(maxsize=256)
def _ranges(metrics: tuple[str, ...], dimensions: int) -> tuple[Floats, Floats]:
    shape = (-1,) + (1,) * (dimensions - 1)
    floors = np.array([METRICS[name].minimum for name in metrics], float)
    return floors.reshape(shape), np.array([METRICS[name].maximum for name in metrics], float).reshape(shape)


def cross_check(metrics: tuple[str, ...], cells: Floats, model_limit_w: Floats | float) -> Bools:
    """Corrects `cells`, which has a row for each metric, in place. What can't be believed becomes NaN.

    Utilisation takes the value of a reading that means the same, where others confirm it. Returns the samples
    in which the GPU plainly works, though no reading says how much.
    """
    floors, limits = _ranges(metrics, cells.ndim)
    np.putmask(cells, (cells < floors) | (cells > limits), np.nan)
    if "utilization_pct" not in metrics:
        return np.zeros(cells.shape[1:], bool)
    read: dict[str, Floats] = defaultdict(lambda: _MISSING, zip(metrics, cells, strict=True))
    utilization_pct = read["utilization_pct"]
    limit_w = limit_in_force_w(read["power_limit_w"], model_limit_w)
    power_w = believable_power_w(read["power_w"], limit_w)
    reads_idle, reads_busy = utilization_pct <= IDLE_UTILIZATION_PCT, utilization_pct >= _BUSY_PCT
    raised_w = most_idle_power_w(limit_w)
    raised = power_w >= raised_w

    if np.count_nonzero(doubted := reads_busy & ~raised):
        np.putmask(utilization_pct, doubted & _is_at_rest(read, power_w, limit_w, raised_w), 0)
    if np.count_nonzero(reads_idle):
        _correct_idle(read, reads_idle, power_w, limit_w, raised)
    video_pct = np.fmax(read["encoder_pct"], read["decoder_pct"])
    if np.count_nonzero(transcodes := video_pct >= _CLEAR_ACTIVITY_PCT):
        np.fmax(utilization_pct, video_pct, out=utilization_pct, where=transcodes)
    works_unmeasured: Bools = reads_idle & np.isnan(utilization_pct)
    works = (utilization_pct > IDLE_UTILIZATION_PCT) | works_unmeasured
    if np.count_nonzero(dead := works & (_least_profiled_pct(read) < _NO_ACTIVITY_PCT)):
        for name in set(_PROFILING).intersection(metrics):
            np.putmask(read[name], dead & (read[name] < _NO_ACTIVITY_PCT), np.nan)
    if "memory_used_mib" in metrics:
        empty = read["memory_used_mib"] < EMPTY_MIB
        np.putmask(read["memory_used_mib"], empty & (utilization_pct >= _BUSY_PCT), np.nan)
    return works_unmeasured


def limit_in_force_w(reported_w: Floats, model_limit_w: Floats | float) -> Floats:
    return np.where(np.isnan(reported_w), model_limit_w, reported_w)


def believable_power_w(power_w: Floats, limit_w: Floats) -> Floats:
    return np.where((power_w <= 0) | (power_w > IMPOSSIBLE_POWER * limit_w), np.nan, power_w)


def _least_profiled_pct(read: dict[str, Floats]) -> Floats:
    least: Floats = np.fmin(read["engine_activity_pct"], read["sm_activity_pct"])
    return least


def _other_utilization_pct(read: dict[str, Floats]) -> Floats:
    profiled_pct = np.fmax(read["engine_activity_pct"], read["sm_activity_pct"])
    highest: Floats = np.fmax(profiled_pct, read["process_utilization_pct"])
    return highest


def _is_at_rest(read: dict[str, Floats], power_w: Floats, limit_w: Floats, raised_w: Floats) -> Bools:
    """Whether two other readings say that no kernel runs, and no measure of activity says that one does."""
    memory_pct, other_pct = read["memory_activity_pct"], _other_utilization_pct(read)
    low, still = power_w < LOW_POWER * limit_w, memory_pct < _NO_ACTIVITY_PCT
    says_rest = (
        ((other_pct < _NO_ACTIVITY_PCT) & (low | still))
        | ((read["memory_used_mib"] < EMPTY_MIB) & (power_w < raised_w))
        | ((read["sm_clock_mhz"] <= _PARKED_CLOCK_MHZ) & low & still)
    )
    says_work = (memory_pct > IDLE_UTILIZATION_PCT) | (other_pct >= _NO_ACTIVITY_PCT)
    at_rest: Bools = says_rest & ~says_work
    return at_rest


def _correct_idle(
    read: dict[str, Floats], reads_idle: Bools, power_w: Floats, limit_w: Floats, raised: Bools
) -> None:
    # Profiling counters are means over half a minute, so in bursty work they differ from a true 0 as well.
    # Power and memory activity are of the same moment as utilisation, and so they settle it.
    traffic, other_pct = read["memory_activity_pct"] >= _CLEAR_ACTIVITY_PCT, _other_utilization_pct(read)
    is_replaced = (other_pct >= _CLEAR_ACTIVITY_PCT) & (raised | traffic)
    is_replaced |= (other_pct >= _BUSY_PCT) & np.isnan(power_w + limit_w)
    # At a parked clock, a display alone makes that much memory traffic.
    moves_memory = traffic & (raised | (read["sm_clock_mhz"] >= _WORKING_CLOCK_MHZ))
    runs_hot = (power_w >= WORKING_POWER * limit_w) & (read["temperature_c"] >= _WARM_C)
    has_no_activity = np.isnan(read["memory_activity_pct"]) & np.isnan(other_pct)
    draws_much = raised & (power_w >= _HIGH_POWER * limit_w) & (read["temperature_c"] >= _COLD_C)
    is_unknown = moves_memory | runs_hot | (has_no_activity & draws_much)
    np.copyto(
        read["utilization_pct"],
        np.where(is_replaced, other_pct, np.nan),
        where=reads_idle & (is_replaced | is_unknown),
    )
