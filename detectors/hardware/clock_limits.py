"""What holds a busy GPU's clock down: the signs, the wording and the remedy of each cause."""

from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from detectors.window import Readings, Window
from schemas.cross_check import IMPOSSIBLE_POWER, limit_in_force_w

# A reason bit flickers during clock changes, so it counts only when it is on most of the time.
REASON_SHARE = 0.6
# A fall in power or in its limit smaller than this is noise.
POWER_TOLERANCE = 0.05
# Memory that is this hot may be why a GPU with a cool core is slowed.
_HOT_MEMORY_C = 83
# Not even a laptop is set to slow itself while its core is cooler than this.
_COOL_C = 65
# A lightly loaded GPU may clock down to save power, which only peers under the same load would share.
FULL_LOAD_PCT = 80
# Cards idle at 135 to 405 MHz, and work at about the second figure or more.
_IDLE_CLOCK_MHZ, WORKING_CLOCK_MHZ = 420, 1000
# As shares of the top clock, which consumer cards never reach. A card at its power limit can sag to the
# first, but no healthy one does with power to spare. The second needs heat, or a clock that stands still.
_CRAWLING, HALVED = 0.3, 0.5
_SPARE_POWER, _AMPLE_POWER = 0.2, 0.4
# A GPU that is held back by power or heat hunts between clock steps; a locked one never moves.
LOCKED_AFTER_S = 180


class Cause(NamedTuple):
    name: str
    # A template for `Vendor.advise`.
    action: str


BROKEN_SENSOR = Cause(
    "power sensor",
    "The driver lowers the clock because it believes a false power reading (`{read_power_limits}`). "
    "Power the node off and on; if the reading stays, go back to the last driver and firmware "
    "that worked, or contact the vendor.",
)
POWER_BRAKE = Cause(
    "power brake",
    "The chassis is asserting the power brake: check the power supplies and the BMC's event log, and drain "
    "the node until it clears.",
)
THERMAL = Cause(
    "thermal",
    "Check this GPU's airflow, fans and heat sink (`{read_temperatures}`), and move the job if it stays hot.",
)
THERMAL_SIGNAL = Cause(
    "thermal signal",
    "Read its other temperatures (`{read_temperatures}`). If its memory is cool too, "
    "suspect a sensor or the firmware: power the node off and on, and contact the vendor if it returns.",
)
POWER_CAP = Cause(
    "power cap",
    "Compare its enforced and default power limits (`{read_power_limits}`), and restore the "
    "default with `{set_power_limit}`. If they are the same, check its power cables and supply.",
)
LOCKED_CLOCK = Cause(
    "locked clock",
    "Unlock it with `{unlock_clocks}`; if the clock stays put, reset its application "
    "clocks with `{reset_application_clocks}`, and then power the node off and on.",
)
UNKNOWN = Cause(
    "unknown",
    "Read its clock event reasons (`{read_clock_reasons}`), and move the job off this GPU if it stays slow.",
)
CAUSES = (POWER_BRAKE, THERMAL, POWER_CAP, LOCKED_CLOCK, UNKNOWN, BROKEN_SENSOR, THERMAL_SIGNAL)


def is_hot(window: Window) -> Bools:
    return window.readings.busy_temperature_c >= window.node_status.hot_c


def is_cool(now: Readings) -> Bools:
    cool: Bools = (now.busy_temperature_c < _COOL_C) & ~(now.memory_temperature_c >= _HOT_MEMORY_C)
    return cool


def has_impossible_power(now: Readings, limit_w: Floats) -> Bools:
    return now.lowest_power_w > IMPOSSIBLE_POWER * limit_w


def is_at_power_limit(window: Window) -> Bools:
    """Sagging at an uncut power limit is what a healthy GPU does under full load."""
    now = window.readings
    limit_w = limit_in_force_w(now.power_limit_w, window.node_status.assumed_limit_w)
    return (now.busy_power_w >= limit_w * (1 - POWER_TOLERANCE)) & ~has_impossible_power(now, limit_w)


def has_frozen_power(window: Window) -> Bools:
    """A reading in whole watts may stand still by itself, so it takes the driver's acting on it too."""
    now = window.readings
    is_odd = np.where(
        np.isnan(now.power_cap_share), now.highest_power_w % 1 > 0, now.power_cap_share >= REASON_SHARE
    )
    is_limit = np.abs(now.power_w / now.power_limit_w - 1) <= POWER_TOLERANCE
    frozen: Bools = window.has_steady_power(LOCKED_AFTER_S) & is_odd & ~is_limit
    return frozen


def is_stuck(window: Window, top_clock_mhz: Floats, steady_clock: Bools) -> Bools:
    """Under full load at a clock so low that it needs no peers, baseline or clock reason to show."""
    now = window.readings
    share_of_top = now.busy_clock_mhz / top_clock_mhz
    near_idle = now.highest_clock_mhz <= _IDLE_CLOCK_MHZ
    low = (near_idle | (share_of_top <= HALVED)) & (now.utilization_pct >= FULL_LOAD_PCT) & now.working
    if not np.count_nonzero(low):
        return low
    limit_w = limit_in_force_w(now.power_limit_w, window.node_status.assumed_limit_w)
    # Utilisation can latch at 100% on an idle GPU, whose clock is then low with good reason.
    activity_pct = np.fmax(np.fmax(now.memory_activity_pct, now.dram_activity_pct), now.sm_activity_pct)
    held_back = np.fmax(np.fmax(now.power_cap_share, now.thermal_share), now.hardware_slowdown_share) > 0
    rests = np.where(np.isnan(activity_pct), now.idle_reason_share >= REASON_SHARE, activity_pct == 0)
    has_spare_power = np.where(
        np.isnan(now.busy_power_w + limit_w),
        now.power_cap_share == 0,
        now.busy_power_w < (1 - _SPARE_POWER) * limit_w,
    )
    # A laptop's real cap may be below the limit that it gives, and then only the driver's reason shows it.
    locked = steady_clock & (now.busy_power_w < (1 - _AMPLE_POWER) * limit_w)
    locked &= ~rests & ~(now.power_cap_share >= REASON_SHARE)
    crawling = (
        ((share_of_top <= _CRAWLING) | is_hot(window) | locked)
        & (has_spare_power | has_impossible_power(now, window.power_limit_w))
        & ~(now.set_clock_share >= REASON_SHARE)
    )
    stuck: Bools = low & np.where(near_idle, held_back | ~rests, crawling)
    return stuck


def find_causes(window: Window, frozen_power: Bools, limit_cut: Bools, steady_clock: Bools) -> Ints:
    """By position in `CAUSES`. The power-cap bit is routine, so any rarer reason outranks it."""
    now = window.readings
    thermal_bit, capped = now.thermal_share > 0, now.power_cap_share >= REASON_SHARE
    signs = (
        (now.brake_share > 0, POWER_BRAKE),
        (thermal_bit & is_hot(window), THERMAL),
        (has_impossible_power(now, window.power_limit_w) | frozen_power, BROKEN_SENSOR),
        (thermal_bit & ~is_cool(now), THERMAL),
        (limit_cut, POWER_CAP),
        (thermal_bit, THERMAL_SIGNAL),
        (is_hot(window), THERMAL),
        (capped, POWER_CAP),
        (now.hardware_slowdown_share >= REASON_SHARE, UNKNOWN),
        (steady_clock | (now.set_clock_share >= REASON_SHARE), LOCKED_CLOCK),
    )
    positions = [CAUSES.index(cause) for _, cause in signs]
    return np.select([shown for shown, _ in signs], positions, CAUSES.index(UNKNOWN))


def explain_cause(cause: Cause, window: Window, slot: int) -> str:
    """Its figures are the latest, since the cause may be younger than the trouble."""
    now = window.readings
    temperature_c, power_w, limit_w = now.busy_temperature_c[slot], now.power_w[slot], now.power_limit_w[slot]
    if has_impossible_power(now, window.power_limit_w)[slot]:
        reading = f"last read {power_w:.0f} W against a limit of {window.power_limit_w[slot]:.0f} W"
    else:
        reading = f"froze at {power_w:.0f} W"
    return {
        BROKEN_SENSOR: f"because its power sensor is broken and {reading}",
        THERMAL: "from heat" + if_known(", last at {:.0f} °C", temperature_c),
        THERMAL_SIGNAL: f"under a thermal slowdown although its core last read only {temperature_c:.0f} °C",
        POWER_CAP: "under a power cap" + if_known(" of {:.0f} W", limit_w),
        POWER_BRAKE: "under the power brake",
        LOCKED_CLOCK: "with the clock locked",
        UNKNOWN: "for no reported reason",
    }[cause]


def if_known(template: str, value: float) -> str:
    return "" if np.isnan(value) else template.format(value)
