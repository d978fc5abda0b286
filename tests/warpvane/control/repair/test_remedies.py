"""The remedy follows the fault, and repair's settings are checked."""

import inspect

import pytest

from detectors.hardware import fabric_errors, gpu_lost, logged_fault_catalog, memory_errors, needs_recovery
from tests.support.commands import refusal
from tests.support.scenarios import Scenario
from warpvane.control.hardware_faults import hardware_faults
from warpvane.control.repair.remedies import BY_CAUSE, repairable


@pytest.mark.parametrize(
    ("code", "remedy"),
    [(48, "reset"), (119, "reset"), (79, "reboot"), (64, "replace"), (63, None), (31, None)],
)
def test_an_xid_calls_for_its_own_remedy(code, remedy):
    faults = hardware_faults(Scenario(3, every_s=30).xid(1, code, gpu=2).incidents())
    found = [(each.remedy, each.gpus[0].index) for each in repairable(faults.get("n1", ()))]
    assert found == [(remedy, 2)] * bool(remedy)


def test_a_node_gets_the_strongest_remedy_and_work_stays_on_gpus_that_only_echo_the_fault():
    scenario = Scenario(3, every_s=30).xid(1, 48, gpu=1).xid(1.1, 79, gpu=2)
    scenario.xid(
        1.2, 154, gpu=3, text="GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
    )
    faults = repairable(hardware_faults(scenario.incidents())["n1"])
    assert (faults[0].cause, faults[0].remedy) == ("Xid 79", "reboot")
    assert {gpu.index for each in faults if each.breaks_work for gpu in each.gpus} == {1, 2}


def test_every_cause_is_one_that_its_detector_gives():
    modules = fabric_errors, gpu_lost, logged_fault_catalog, memory_errors, needs_recovery
    for kind, causes in BY_CAUSE.items():
        (source,) = (inspect.getsource(each) for each in modules if f".{kind}" in each.__name__)
        assert [each for each in causes if f'"{each}"' not in source.replace("_", " ")] == []


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ('condition = "Ready=False"', "one that Kubernetes itself writes"),
        ('condition = "GpuBroken"', "a type and its bad status"),
        ('remedy_job = "reboot"', "a CronJob's namespace and name"),
        ('remedy_job = "a/b"\nremedy_command = ["reboot"]', "and not both"),
    ],
)
def test_a_wrong_setting_is_named(write, settings, why):
    assert why in refusal("repair", "--config", write(f"[repair]\n{settings}", "warpvane.toml"))
