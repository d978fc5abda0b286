"""What the live sources read of a GPU's health."""

import pytest

from collectors.gpus.dcgm_page import read_page
from tests.support.node import NAN, build_driver, dcgm_row
from tests.support.nvml_polls import poll_nvml


def read(*names):
    return [[device.metrics.get(name) for name in names] for device in poll_nvml(1)[0].devices]


FABRIC = "fabric_state", "fabric_health_mask", "fabric_health_summary"


@pytest.mark.parametrize(
    ("version", "expected"), [(3, [3, 0x1A9, 3]), (2, [3, 0x1A9, None]), (1, [3, None, None])]
)
def test_the_fabric_is_read_through_the_newest_call_that_the_driver_has(node, version, expected):
    node.set(fabric_version=version, clique=7, fabric_state=3, fabric_mask=0x1A9, fabric_summary=3)
    assert read(*FABRIC) == [expected] * 2


def test_the_status_counts_only_once_registration_is_complete(node):
    node.set(count=4, clique=0, fabric_status=23)
    for gpu, state in enumerate((0, 1, 2, 3)):
        node.set(gpu, fabric_state=state)
    assert read(*FABRIC) == [[state, None, None] for state in (None, 1, 2, 4)]


def test_memory_states_and_large_counts_are_read_and_blanks_are_not(node):
    node.set(0, retirement_pending=1, tpc_repair=1, unrepairable=1, sram_exceeded=1, ecc_single=2**40 + 1)
    node.set(1, ecc_single=2**32 - 1, field163=2**32 - 1)
    names = "retirement_pending", "repair_pending", "memory_unrepairable", "sram_threshold_exceeded"
    assert read(*names, "ecc_corrected", "nvlink_crc_errors") == [[1, 1, 1, 1, 2**40 + 1, 36], [None] * 6]


def test_an_old_drivers_reset_flags_stand_for_the_recovery_action(node, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_driver(tmp_path, "-DOLD_DRIVER")))
    node.set(count=3, field230=NAN, field226=0, field227=0)
    node.set(1, field226=1)
    node.set(2, field227=1)
    assert read("recovery_action", "mig_enabled") == [[0, None], [1, None], [4, None]]


def test_mig_mode_is_read_before_there_is_any_instance(node):
    node.set(1, mig=1)
    assert read("mig_enabled") == [[0], [1]]


@pytest.mark.parametrize(
    "labels",
    [
        ("DCGM_FI_DRIVER_VERSION", "DCGM_FI_DEV_SERIAL", "DCGM_FI_DEV_MINOR_NUMBER"),
        ("DCGM_FI_SYSTEM_DRIVER_VERSION", "DCGM_FI_DEV_BOARD_SERIAL", "DCGM_FI_DEV_GPU_MINOR_NUMBER"),
    ],
)
def test_the_exporters_labels_are_read_under_either_name(labels):
    (device,) = read_page(dcgm_row("GPU_UTIL", 5, **dict(zip(labels, ("580.1", "165", "3"), strict=True))))
    assert (device.info.driver, device.info.serial, device.info.minor) == ("580.1", "165", 3)
