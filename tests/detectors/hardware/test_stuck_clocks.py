"""Throttling that is there from the first sample, with nothing healthy to compare with."""

import pytest

from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import analyze
from tests.support.scenarios import TRAINING, Scenario, minute_of
from warpvane.simulator.faults.catalog import fault_scenario
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import A100, H100, T4, Kit
from warpvane.simulator.spec import FleetSpec

STUCK = {"sm_clock_mhz": 210, "power_w": 95, "temperature_c": 41}
LAPTOP = {"max_sm_clock_mhz": 3105, "power_limit_w": 35, "temperature_c": 48}


def jitter(watts):
    return lambda minute: watts + minute * 6 % 3


def from_the_start(gpus=1, minutes=20, every_s=10, **levels):
    return Scenario(minutes, gpus, every_s).set(steady=True, **levels)


HALF = {"sm_clock_mhz": 585, "max_sm_clock_mhz": 1410, "power_w": jitter(130), "power_limit_w": 400}
STUCK_GPUS = {
    "still at under half its clock": (HALF | {"clock_reasons": 0}, "locked clock", "59% below"),
    "nothing but the clock": (STUCK, "locked clock", "close to an idle GPU's clock"),
    "a top clock": (STUCK | {"max_sm_clock_mhz": 1980}, "locked clock", "89% below its top 1,980 MHz"),
    "the idle reason while memory is busy": (
        STUCK | {"clock_reasons": 0x1, "memory_activity_pct": 12},
        "locked clock",
        "210 MHz",
    ),
    "a reading far above the limit": (
        LAPTOP | {"sm_clock_mhz": 210, "power_w": jitter(588), "clock_reasons": 0x24},
        "power sensor",
        "W against a limit of 35 W",
    ),
    "a frozen reading and no limit": (
        STUCK | {"power_w": 752, "clock_reasons": 0x4},
        "power sensor",
        "froze at 752 W",
    ),
    "a limit that starves it": (
        LAPTOP | {"sm_clock_mhz": 210, "power_limit_w": 10, "power_w": 10, "clock_reasons": 0x4},
        "power cap",
        "of 10 W",
    ),
    "the thermal reason while cool": (
        LAPTOP | {"sm_clock_mhz": 210, "power_w": jitter(9), "clock_reasons": 0x20},
        "thermal signal",
        "only 48 °C",
    ),
    "a quarter of its clock with no limit to read": (
        {"sm_clock_mhz": 721, "max_sm_clock_mhz": 3003, "power_w": jitter(14), "clock_reasons": 0},
        "locked clock",
        "76% below",
    ),
    "hot at half its clock": (
        {"sm_clock_mhz": 900, "max_sm_clock_mhz": 1980, "power_w": 330, "power_limit_w": 700}
        | {"temperature_c": 85},
        "thermal",
        "from heat, last at 85 °C",
    ),
}


@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize("name", STUCK_GPUS)
def test_a_stuck_clock_is_critical_and_says_why(name, gpus):
    levels, cause, words = STUCK_GPUS[name]
    (incident,) = from_the_start(gpus, **levels).incidents()
    assert (incident.kind, incident.severity, incident.cause) == ("throttling", "critical", cause)
    assert (len(incident.gpus), minute_of(incident.alerted_at) <= 6) == (gpus, True)
    assert words in incident.summary.replace("their", "its")
    assert ("from heat" in incident.summary) == (cause == "thermal")


def test_a_false_power_reading_is_not_noted_as_work_at_the_limit():
    levels = LAPTOP | {"sm_clock_mhz": 2100, "power_w": 590}
    assert from_the_start(minutes=80, every_s=30, **levels).incidents() == []


def test_a_stuck_clock_never_becomes_the_normal_and_ends_when_it_is_freed():
    (incident,) = from_the_start(minutes=500, every_s=60, **STUCK).set(480, **TRAINING).incidents()
    assert (incident.resolution, round(minute_of(incident.resolved_at))) == ("recovered", 484)


def capped(clock_mhz, top_mhz, limit_w, **more):
    levels = {"sm_clock_mhz": clock_mhz, "max_sm_clock_mhz": top_mhz, "power_limit_w": limit_w}
    return levels | {"power_w": limit_w - 1, "clock_reasons": 0x4, "temperature_c": 72} | more


HEALTHY = {
    "a laptop whose cap is below the limit that it gives": capped(1200, 3105, 115, power_w=55),
    "a T4 at its cap that gives no reason": capped(585, 1590, 70, clock_reasons=0),
    "latched utilisation at a resting clock": HALF | {"memory_activity_pct": 0},
    "a low clock that moves": HALF | {"sm_clock_mhz": jitter(585)},
    "a T4 at its cap": capped(585, 1590, 70),
    "an L4 at its cap": capped(600, 2040, 72),
    "a laptop at its cap": capped(780, 3105, 35),
    "a hot laptop at its cap": capped(1200, 3105, 80, temperature_c=84),
    "a cool laptop that gives the thermal reason at its cap": capped(
        1200, 3105, 60, clock_reasons=0x24, temperature_c=60
    ),
    "a cool consumer card that gives the thermal reason at speed": capped(
        2520, 3105, 450, clock_reasons=0x20, power_w=250, temperature_c=55
    ),
    "a laptop that doesn't give its limit": {"sm_clock_mhz": 780, "max_sm_clock_mhz": 3105, "power_w": 35},
    "clocks that an operator set": capped(585, 1980, 700, clock_reasons=0x2, power_w=200),
    "a desktop that draws its screen": STUCK | {"utilization_pct": 40},
    "latched utilisation with the idle reason": STUCK | {"clock_reasons": 0x1},
    "latched utilisation with still memory": STUCK | {"memory_activity_pct": 0},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_low_clock_with_a_healthy_reason_is_quiet(name):
    assert from_the_start(**HEALTHY[name]).of_kind("throttling") == []


@pytest.mark.parametrize("kit", [Kit(H100, "gpm"), Kit(A100, "smi"), Kit(T4, "nvml")], ids=str)
@pytest.mark.parametrize("variant", ["stuck at the idle clock", "false power reading"])
def test_the_simulators_stuck_clocks_are_found(variant, kit):
    story = fault_scenario("throttling", variant)._replace(kit=kit)
    fleet = Simulation(FleetSpec(gpus=8, hours=1.5, interval_s=30), [story])
    incidents = MemoryRun("test", DetectionSettings()).run(fleet.records()).incidents()
    (fault,) = fleet.truth.faults
    (alert,) = [each for each in incidents if each.alerted_at and each.workload == fault.workload]
    assert (alert.kind, len(alert.gpus)) == ("throttling", len(fault.culprit_gpus))
    assert (alert.cause == "power sensor") == (variant == "false power reading")


def test_power_is_impossible_against_the_models_limit_where_none_is_recorded():
    scenario = (
        Scenario(40, 4, 30).set(power_limit_w=float("nan")).set(20, gpus=[1], power_w=2000, sm_clock_mhz=345)
    )
    (incident,) = scenario.of_kind("throttling")
    assert (incident.cause, "against a limit of 700 W" in incident.summary) == ("power sensor", True)


@pytest.mark.parametrize(
    ("rows", "causes"),
    [
        (["100, 210, 0x88"], ["power brake"]),
        (["100, 210, 0x48"], ["thermal"]),
        (["0, 210, 0x88"], []),
        (["100, 1410, 0x8"], []),
        (["100, 1410, 0x0", "100, 210, 0x88"], []),
    ],
    ids=["brake", "heat", "idle", "at full speed", "one bad last sample"],
)
def test_a_snapshot_alerts_on_hardware_slowdown_under_load(write, rows, causes):
    header = "timestamp, index, clocks.max.sm, utilization.gpu, clocks.sm, clocks_event_reasons.active"
    lines = [f"2026/03/02 09:0{minute}:00.000, 0, 1410, {row}" for minute, row in enumerate(rows)]
    incidents = analyze(write("\n".join([header, *lines]) + "\n"))["incidents"]
    assert [each["cause"] for each in incidents] == causes
    assert all("210 MHz when the recording ended" in each["summary"] for each in incidents)
