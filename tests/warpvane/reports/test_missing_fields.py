"""Which of dcgm-exporter's fields are asked for."""

import csv

import msgspec
import pytest

from collectors.gpus.dcgm_page import read_page
from schemas.events import Slice
from schemas.vendors import NVIDIA, VENDORS
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.node import dcgm_row
from warpvane.reports.exported_fields import exported
from warpvane.reports.missing_fields import find_missing

H100 = "NVIDIA H100 80GB HBM3"
USUAL = "utilization_pct", "power_w", "temperature_c", "memory_used_mib", "memory_total_mib", "sm_clock_mhz"


def missing(*gpus, **settings):
    return find_missing("prod", gpus, msgspec.convert(settings, DetectionSettings))


def asked(model, metrics=USUAL, slices=()):
    return "\n".join(missing(exported(model, metrics, slices)).lines)


@pytest.mark.parametrize("model", [H100, "NVIDIA B200", "Tesla T4", "NVIDIA GeForce RTX 4090", ""])
def test_with_the_lines_added_nothing_is_missing(model):
    lines = missing(exported(model, ["memory_clock_mhz"], ())).lines
    rows = list(csv.reader(line.removeprefix("# ") for line in lines if "Read by" in line))
    assert {(len(row), row[1]) for row in rows} == {(3, " gauge"), (3, " counter")}
    (device,) = read_page("".join(dcgm_row(row[0], 1, modelName=model) for row in rows))
    assert missing(exported(model, device.metrics, ())).gaps == ()


@pytest.mark.parametrize(
    ("model", "has", "lacks"),
    [
        (H100, "ROW_REMAP_PENDING NVLINK_CRC FABRIC_MANAGER PROF_SM_ACTIVE PCIE_RX_BYTES", "RETIRED"),
        ("NVIDIA H100 PCIe", "MEMORY_TEMP", "NVLINK FABRIC"),
        ("NVIDIA A100-SXM4-80GB", "NVLINK_CRC", "FABRIC TEMP_LIMIT"),
        ("NVIDIA L4", "ECC_DBE ROW_REMAP", "NVLINK FABRIC MEMORY_TEMP"),
        ("Tesla T4", "RETIRED_PENDING", "ROW_REMAP"),
        ("Tesla P40", "ECC_DBE", "PROF"),
        ("NVIDIA GeForce RTX 4090", "CLOCKS_EVENT_REASONS", "ECC PROF REMAP NVLINK"),
        ("GRID A100-10C", "MEM_COPY_UTIL", "ECC PROF POWER TEMP PCIE REASONS"),
    ],
)
def test_a_gpu_is_asked_only_for_what_it_can_have(model, has, lacks):
    text = asked(model)
    assert [word for word in f"{has} {lacks}".split() if word in text] == has.split()


def test_another_vendors_gpus_are_neither_asked_for_dcgms_fields_nor_counted(monkeypatch):
    monkeypatch.setitem(VENDORS, "other", NVIDIA._replace(model_pattern="INSTINCT"))
    other, own = exported("AMD Instinct MI300X", USUAL, ()), exported(H100, USUAL, ())
    assert (missing(other).lines, missing(other, own)) == ((), missing(own))


def test_a_field_that_may_stop_an_older_exporter_is_commented_out():
    assert "\n# DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION, gauge" in asked(H100)


def test_under_mig_engine_activity_is_asked_for_and_the_instances_own_metrics_count():
    instance = Slice("GPU-1", 1, 0.5, "3g.40gb", (), {"sm_activity_pct": 5})
    text = asked(H100, USUAL[1:], [instance])
    assert [word in text for word in ("GR_ENGINE_ACTIVE", "GPU_UTIL", "SM_ACTIVE")] == [True, False, False]


def test_rules_count_where_they_apply_and_a_detector_that_is_off_needs_nothing():
    rules = [
        {"name": "video", "when": "encoder_pct > 90", "gpu_model": "L4"},
        {"name": "links", "when": "nvlinks_up < 18", "gpu_model": "H100"},
        {"name": "elsewhere", "when": "decoder_pct > 90", "cluster": "lab"},
    ]
    gpus = exported(H100, USUAL, ()), exported("NVIDIA L4", USUAL, ())
    found = missing(*gpus, rules=rules, memory_errors={"severity": "off"})
    sentences = list(found.sentences())
    assert "rule video is off on 1 of 2 GPUs without DCGM_FI_DEV_ENC_UTIL" in sentences
    assert "rule links is off on 1 of 2 GPUs without nvlinks_up (no exporter has it)" in sentences
    assert "DCGM_FI_DEV_ENC_UTIL, gauge, Read by rule video." in found.lines
    assert [word in str(found) for word in ("elsewhere", "ECC")] == [False, False]
