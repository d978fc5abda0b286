"""AMD's device-metrics-exporter: what one page says, and a collector that reads it."""

import re

import pytest

from collectors.gpus.dcgm_page import read_page
from collectors.gpus.reading import Consumer
from schemas.health import MARKED_UNHEALTHY
from schemas.vendors import SLOWDOWN_REASONS
from tests.support.amd import MI300X, NVIDIA_WORDS, VRAM_MIB, row, serial
from tests.support.commands import alerts, analyze
from tests.support.doctor import doctor, own_places, said  # noqa: F401
from tests.support.node import FakeKubelet, collecting, exporter
from tests.support.services import wait_for

READINGS = {
    "gpu_gfx_activity": 97, "gpu_umc_activity": 41, "gpu_package_power": 712, "gpu_power_usage": 712,
    "gpu_energy_consumed": "3.5e+15", "gpu_junction_temperature": 81, "gpu_memory_temperature": 60,
    "gpu_used_vram": 150_000, "gpu_total_vram": VRAM_MIB, "gpu_ecc_correct_total": 3,
    "gpu_ecc_uncorrect_total": 0, "pcie_replay_count": 2, "gpu_health": 1,
    "gpu_violation_ppt_residency_percentage": 90, "gpu_violation_hbm_thermal_residency_percentage": 1,
}  # fmt: skip


@pytest.mark.parametrize("prefix", ["", "amd_"])
@pytest.mark.parametrize("system", ["system", "GPU_CLOCK_TYPE_SYSTEM"])
def test_every_reading_is_in_our_units(prefix, system):
    page = "".join(row(prefix + name, value) for name, value in READINGS.items())
    for index, (kind, mhz) in enumerate([(system, 1300), (system, 1400), ("memory", 900), ("video", 29)]):
        page += row(f"{prefix}gpu_clock", mhz, clock_index=index, clock_type=kind)
    (device,) = read_page(page)
    assert (device.info.model, device.info.serial, device.info.index) == (MI300X, serial("gpu-1", 0), 0)
    assert device.metrics == {
        "utilization_pct": 97, "memory_activity_pct": 41, "power_w": 712, "energy_j": 3.5e9,
        "temperature_c": 81, "memory_temperature_c": 60, "memory_used_mib": 150_000,
        "memory_total_mib": VRAM_MIB, "ecc_corrected": 3, "ecc_uncorrected": 0, "pcie_replays": 2,
        "recovery_action": 0, "sm_clock_mhz": 1350, "clock_reasons": SLOWDOWN_REASONS["sw_power_cap"],
    }  # fmt: skip


def test_blanks_and_unsupported_zeros_are_no_readings():
    blanks = {"gpu_gfx_activity": 65535, "gpu_umc_activity": 255, "gpu_ecc_uncorrect_total": 2**64 - 1}
    blanks |= {"pcie_replay_count": 2**32 - 1, "gpu_junction_temperature": 0, "gpu_power_usage": 0}
    page = "".join(row(*each) for each in blanks.items())
    (device,) = read_page(page + row("gpu_edge_temperature", 44) + row("gpu_health", 0))
    assert device.metrics == {"temperature_c": 44, "recovery_action": MARKED_UNHEALTHY}


@pytest.mark.parametrize("filler", ["", "0", "ffffffffffffffff"])
def test_a_guests_gpus_are_told_apart_without_serials(filler):
    page = "".join(
        row("gpu_gfx_activity", gpu, gpu, serial_number=filler, card_model="0x74b5") for gpu in (0, 1)
    )
    assert [(each.info.index, each.info.serial, each.info.model) for each in read_page(page)] == [
        (gpu, None, "AMD Instinct MI300X VF") for gpu in (0, 1)
    ]


def test_an_mi250s_two_dies_are_two_gpus():
    shared = {"serial_number": "692221000867", "card_model": "0x740c"}
    page = "".join(row("gpu_gfx_activity", 50 * gpu, gpu, "none", **shared) for gpu in (0, 1))
    assert [each.metrics["utilization_pct"] for each in read_page(page)] == [0, 50]


def test_partitions_are_slices_of_one_gpu():
    page = row("gpu_power_usage", 400, 1, "cpx") + row("gpu_junction_temperature", 60, 1, "cpx")
    for partition in range(8):
        holder = {"job_id": "77", "job_user": "ada"} if partition == 3 else {}
        own = {"gpu_gfx_busy_instantaneous": 90 * bool(holder), "gpu_used_vram": 10, "gpu_total_vram": 24_574}
        own |= {"gpu_power_usage": 0} if partition else {}
        page += "".join(row(name, value, 1, "cpx", partition, **holder) for name, value in own.items())
    (device,) = read_page(page)
    assert device.metrics == {
        "power_w": 400, "temperature_c": 60, "utilization_pct": 90,
        "memory_used_mib": 80, "memory_total_mib": VRAM_MIB,
    }  # fmt: skip
    assert [(each.instance, each.share) for each in device.slices] == [(8 + n, 0.125) for n in range(8)]
    assert device.consumers == [Consumer(11, slurm_job="77", slurm_user="ada")]


def test_another_exporters_series_of_the_same_name_is_no_gpu():
    assert read_page('gpu_power_usage{gpu_id="0",name="x"} 200\ngpu_health{serial_number="123456"} 0\n') == []


def with_amdgpu(node):
    for gpu in (0, 1):
        node.write(f"sys/bus/pci/drivers/amdgpu/0000:1{gpu}:00.0/serial_number", f"{serial('gpu-1', gpu)}\n")
    return "".join(row(name, value, gpu) for name, value in READINGS.items() for gpu in (0, 1))


def test_a_collector_ties_the_kernels_line_and_kubelets_device_to_the_exporters_gpu(node):
    kubelet = FakeKubelet()
    kubelet.pods["ml", "train-0"] = "amd.com/gpu", ["0000:11:00.0"]
    with (
        kubelet.serving(node.socket),
        exporter(with_amdgpu(node)) as server,
        collecting(node, "--dcgm-url", server.url),
    ):
        wait_for(lambda: node.events("bindings"), "the pod")
        node.log("amdgpu 0000:11:00.0: amdgpu: Saved bad pages 176 reaches threshold value 128")
        wait_for(lambda: node.events("logged_fault"), "the line")
        server.status = 503
        wait_for(lambda: ("exporter_unreachable", "") in node.problems(), "the outage")
    result = analyze(node.output)
    assert alerts(result) == [("logged_fault", [1])]
    assert result["incidents"][0]["workload"].startswith("train")
    assert "device-metrics-exporter at" in (node.folder / "collect.log").read_text()


def test_doctor_speaks_of_amds_exporter(node, monkeypatch):
    with exporter(with_amdgpu(node)) as server:
        monkeypatch.setenv("WARPVANE_COLLECT_DCGM_URL", server.url)
        checks = doctor("driver", "kernel-log")
        assert f"device-metrics-exporter reads 2 {MI300X}" in said(checks, "driver")
        assert not re.search(NVIDIA_WORDS, " ".join(each["detail"].split("/")[-1] for each in checks))
        server.status = 503
        assert "see that AMD's device-metrics-exporter runs" in said(doctor("driver"), "driver")
