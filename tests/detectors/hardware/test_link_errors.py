"""Faulty links, links that only look faulty, and the figures that a link's sentence gives."""

import numpy as np
import pytest

from schemas.events import Boot, Port
from tests.support.hardware_faults import assert_one_alert, healthy_node, rising
from tests.support.scenarios import IDLE, Scenario

SOUND = {"pcie_width": 16, "max_pcie_width": 16, "pcie_replays": 0, "nvlink_recoveries": 0}


def node(minutes=30, model=None):
    scenario = Scenario(minutes, every_s=30).set(**SOUND, nvlinks_up=12, mig_enabled=0)
    scenario.model = model or scenario.model
    return scenario


def mig_on_gpu_0(scenario):
    return scenario.set(10, gpus=[0], mig_enabled=1, nvlinks_up=0)


def test_turning_mig_on_takes_no_link_down_on_that_gpu_or_its_peers():
    assert mig_on_gpu_0(node().set(10, nvlinks_up=8)).incidents() == []


def test_on_a_fabric_a_neighbours_mig_hides_nothing():
    scenario = mig_on_gpu_0(node().set(fabric_state=3)).set(15, gpus=[2], nvlinks_up=10)
    assert scenario.alerts() == [("link_errors", [2])]


def test_links_that_stay_down_once_mig_is_off_are_a_fault():
    assert mig_on_gpu_0(node()).set(20, mig_enabled=0).alerts() == [("link_errors", [0])]


@pytest.mark.parametrize("model", ["Tesla T4", "NVIDIA L40S", "NVIDIA A10G", "NVIDIA L4", "NVIDIA RTX A1000"])
def test_eight_lanes_by_design_are_no_incident_but_losing_lanes_is(model):
    assert node(model=model).set(pcie_width=8).incidents() == []
    for before, after in ((16, 8), (8, 4)):
        (incident,) = node(model=model).set(pcie_width=before).set(10, gpus=[1], pcie_width=after).incidents()
        assert (incident.is_alert, "have the card reseated;" in incident.action) == (True, True)


@pytest.mark.parametrize(("model", "width"), [("Tesla T4", 4), ("NVIDIA H100 80GB HBM3", 8)])
def test_a_card_that_is_oddly_narrow_from_the_start_is_noted_with_a_check_of_its_slot(model, width):
    (incident,) = node(model=model).set(pcie_width=width).incidents()
    assert (incident.severity, incident.action.startswith("Check whether the slot")) == ("info", True)


def test_a_card_with_fewer_lanes_by_its_make_is_not_compared_with_its_neighbours():
    assert node().set(gpus=[3], pcie_width=8, max_pcie_width=8).incidents() == []


def replays(minute):
    return 2**40 + 2000 * np.clip(minute - 10, 0, 10) + 200 * np.maximum(minute - 20, 0)


SENTENCES = {
    "has had 800 PCIe replays a minute for 30 min.": lambda s: s.set(gpus=[2], pcie_replays=replays),
    "has lost an NVLink 10 times in 28 min.": lambda s: s.set(
        gpus=[2], nvlink_recoveries=lambda minute: np.maximum(minute - 9.5, 0) // 3
    ),
    "has had only 6 of 12 NVLinks up for 10 min.": lambda s: s.set(10, gpus=[2], nvlinks_up=10).set(
        30.5, gpus=[2], nvlinks_up=6
    ),
    "has worked over a PCIe link of 4 lanes for 10 min, where 16 are possible.": lambda s: s.set(
        gpus=[2], pcie_replays=replays
    ).set(30.5, gpus=[2], pcie_width=4),
}


@pytest.mark.parametrize("sentence", SENTENCES)
def test_each_figure_is_true_of_the_time_that_is_named(sentence):
    (incident,) = SENTENCES[sentence](node(40)).incidents()
    assert incident.summary == f"GPU 2 on n1 {sentence}"


def test_two_gpus_keep_their_own_causes_and_remedies():
    (incident,) = node().set(10, gpus=[1], pcie_width=8).set(10, gpus=[3], nvlinks_up=10).incidents()
    assert incident.summary.startswith(
        "GPU 3 on n1 has had only 10 of 12 NVLinks up for 20 min. GPU 1 on n1 has"
    )
    nvlink, pcie = incident.action.split("GPU 1: ")
    assert ("reseated" in nvlink, "reseated" in pcie) == (False, True)


def test_one_lane_is_singular():
    (incident,) = node().set(10, gpus=[1], pcie_width=1).incidents()
    assert "link of 1 lane for" in incident.summary


def test_a_link_that_was_already_narrow_is_shown_by_its_neighbours():
    assert healthy_node().set(gpus=[3], pcie_width=4).alerts() == [("link_errors", [3])]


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


FAULTS = {
    "PCIe replays": ("warning", 6, {"pcie_replays": rising(200)}),
    "narrow PCIe link": ("warning", 5, {"pcie_width": 8}),
    "slow PCIe link": ("warning", 5, {"pcie_generation": 1}),
    "NVLink down": ("warning", 5, {"nvlinks_up": 16}),
    "NVLink errors": ("warning", 5, {"nvlink_crc_errors": rising(500)}),
    "NVLink flaps": ("warning", 12, {"nvlink_recoveries": rising(0.5)}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_is_one_alert_on_its_gpu(cause):
    assert_one_alert("link_errors", cause, *FAULTS[cause])


LOOK_ALIKES = {
    "a sentinel for a count": lambda s: s.set(10, 12, pcie_replays=-1),
    "counters that a reset clears": lambda s: s.set(0, 10, pcie_replays=9_000),
    "a few replays": lambda s: s.set(pcie_replays=rising(5)),
    "one link recovery": lambda s: s.set(10, nvlink_recoveries=8),
    "a link that naps while idle": lambda s: s.set(10, 19, **IDLE, pcie_width=8, pcie_generation=1),
    "links that train after a boot": lambda s: (
        s.event(0, Boot("n1", "a")).event(10, Boot("n1", "b")).set(10, 16, nvlinks_up=0)
    ),
    "a narrow slot": lambda s: s.set(pcie_width=8),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_page_nobody(name):
    assert LOOK_ALIKES[name](healthy_node()).alerts() == []
