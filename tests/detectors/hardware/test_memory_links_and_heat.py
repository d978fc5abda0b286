"""Memory errors, links and heat."""

import numpy as np
import pytest

from schemas.events import Boot, Port
from tests.support.scenarios import IDLE, Scenario, minute_of

SOUND = {
    **dict.fromkeys(("ecc_corrected", "ecc_uncorrected", "remap_pending", "remap_failed"), 0),
    **dict.fromkeys(("pcie_replays", "nvlink_crc_errors", "nvlink_recoveries"), 7),
    "pcie_width": 16,
    "max_pcie_width": 16,
    "pcie_generation": 5,
    "nvlinks_up": 18,
}


def node(minutes=30):
    return Scenario(minutes, every_s=30).set(**SOUND)


def rising(per_minute, start=10):
    return lambda minute: 7 + per_minute * np.maximum(minute - start, 0)


FAULTS = {
    "uncorrectable ECC": ("memory_errors", "critical", 1, {"ecc_uncorrected": 1}),
    "row remap failed": ("memory_errors", "critical", 1, {"remap_failed": 1}),
    "row remap pending": ("memory_errors", "warning", 1, {"remap_pending": 1}),
    "corrected ECC storm": ("memory_errors", "warning", 5, {"ecc_corrected": rising(300)}),
    "PCIe replays": ("link_errors", "warning", 6, {"pcie_replays": rising(200)}),
    "narrow PCIe link": ("link_errors", "warning", 5, {"pcie_width": 8}),
    "slow PCIe link": ("link_errors", "warning", 5, {"pcie_generation": 1}),
    "NVLink down": ("link_errors", "warning", 5, {"nvlinks_up": 16}),
    "NVLink errors": ("link_errors", "warning", 5, {"nvlink_crc_errors": rising(500)}),
    "NVLink flaps": ("link_errors", "warning", 12, {"nvlink_recoveries": rising(0.5)}),
    "hot": ("overheating", "warning", 9, {"temperature_c": 88}),
    "hot memory": ("overheating", "warning", 9, {"memory_temperature_c": 97}),
    "climbing": ("overheating", "warning", 30, {"temperature_c": lambda m: np.minimum(62 + 0.6 * m, 86)}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_is_one_alert_on_its_gpu(cause):
    kind, severity, within, levels = FAULTS[cause]
    (incident,) = node(40).set(10, gpus=[2], **levels).incidents()
    assert (incident.kind, incident.cause, incident.severity) == (kind, cause, severity)
    assert ([gpu.index for gpu in incident.gpus], incident.job) == ([2], "ml/train")
    assert 10 <= minute_of(incident.alerted_at) <= 10 + within
    assert "nan" not in incident.summary


LOOK_ALIKES = {
    "errors from before we came": lambda s: s.set(ecc_aggregate_uncorrected=3, ecc_corrected=90_000),
    "one burst of corrected errors": lambda s: s.set(10, ecc_corrected=50_000),
    "a sentinel for a count": lambda s: s.set(10, 12, ecc_uncorrected=4294967295, pcie_replays=-1),
    "counters that a reset clears": lambda s: s.set(0, 10, ecc_corrected=9_000, pcie_replays=9_000),
    "a few replays": lambda s: s.set(pcie_replays=rising(5)),
    "one link recovery": lambda s: s.set(10, nvlink_recoveries=8),
    "a link that naps while idle": lambda s: s.set(10, 19, **IDLE, pcie_width=8, pcie_generation=1),
    "links that train after a boot": lambda s: (
        s.event(0, Boot("n1", "a")).event(10, Boot("n1", "b")).set(10, 16, nvlinks_up=0)
    ),
    "a narrow slot": lambda s: s.set(pcie_width=8),
    "hot under its limit": lambda s: s.set(temperature_c=86),
    "hot under a limit of its own": lambda s: s.set(temperature_c=89, temperature_margin_c=4),
    "warming up": lambda s: s.set(0, 5, **IDLE).set(5, temperature_c=lambda m: 85 - 50 * np.exp((5 - m) / 4)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_page_nobody(name):
    assert LOOK_ALIKES[name](node()).alerts() == []


def test_an_uncorrectable_error_outlasts_the_job_and_ends_with_the_reset():
    (incident,) = node().set(5, 20, [1], ecc_uncorrected=2).held_by("next-1", 10).incidents()
    assert (incident.resolution, minute_of(incident.resolved_at)) == ("recovered", 20.5)


def test_a_link_that_was_already_narrow_is_told_by_its_neighbours():
    assert node().set(gpus=[3], pcie_width=4).alerts() == [("link_errors", [3])]


def test_past_the_slowdown_temperature_it_is_critical():
    (incident,) = node().set(temperature_margin_c=20).set(10, gpus=[0], temperature_margin_c=-5).incidents()
    assert incident.severity == "critical"


PORT_FAULTS = {
    "port down": lambda m: Port("mlx5_1/1", state="down" if m >= 10 else "active", rate_gbit_s=400),
    "port flaps": lambda m: Port("mlx5_1/1", "", "active", 400, {"link_downed": int(max(m - 10, 0) // 3)}),
    "port errors": lambda m: Port("mlx5_1/1", "", "active", 400, {"symbol_error": int(rising(90)(m))}),
}


@pytest.mark.parametrize("cause", PORT_FAULTS)
def test_a_bad_port_is_named_and_an_uncabled_one_is_not(cause):
    scenario = Scenario(30, every_s=30)
    scenario.ports = lambda m: (Port("mlx5_0/1", state="down"), PORT_FAULTS[cause](m)) if m % 1 == 0 else ()
    (incident,) = scenario.incidents()
    assert (incident.cause, incident.gpus, incident.nodes) == (cause, (), ("n1",))
    assert incident.summary.startswith("Network port mlx5_1/1 on n1 has")


def test_power_held_at_its_limit_is_noted_and_a_later_slowdown_still_alerts():
    scenario = Scenario(80, every_s=30).set(power_limit_w=700, power_w=692)
    note, slow = scenario.set(70, gpus=[1], sm_clock_mhz=1400, power_w=500).incidents()
    assert (note.kind, note.cause, note.severity) == ("throttling", "at power limit", "info")
    assert (slow.is_alert, [gpu.index for gpu in slow.gpus]) == (True, [1])


@pytest.mark.parametrize(("usual_c", "alerts"), [(87, [("overheating", [2])]), (86, [])])
def test_a_gpu_held_at_its_limit_is_hot_though_some_readings_round_down(usual_c, alerts):
    scenario = Scenario(40, every_s=10).set(10, gpus=[2], temperature_c=lambda m: usual_c - (m % 0.5 < 0.1))
    assert scenario.alerts() == alerts


def test_cooling_off_in_a_pause_does_not_undo_the_wait():
    scenario = node(60).set(10, gpus=[2], temperature_c=88)
    for minute in range(14, 60, 8):
        scenario.set(minute, minute + 4, **IDLE)
    (incident,) = scenario.of_kind("overheating")
    assert minute_of(incident.alerted_at) == pytest.approx(22, abs=1)


def test_it_resolves_once_the_work_has_stopped_for_good():
    (incident,) = node(60).set(5, gpus=[2], temperature_c=88).set(20, **IDLE).of_kind("overheating")
    assert incident.resolution == "recovered"
