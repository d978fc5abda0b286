"""`collect --dcgm-url`: real exporters' pages, and an exporter in trouble."""

import asyncio
import os
import time
from types import SimpleNamespace

import pytest

from collectors.gpus import dcgm
from collectors.gpus.dcgm import MAX_PAGE_BYTES, DcgmSource
from collectors.gpus.dcgm_page import read_page
from collectors.gpus.reading import Consumer
from tests.support.commands import analyze, spawn
from tests.support.node import collecting, exporter, gpu_uuid
from tests.support.node import dcgm_row as row
from tests.support.requirements import public_data
from tests.support.services import free_ports, wait_for

IDLE = dict.fromkeys(
    ("utilization_pct", "memory_activity_pct", "encoder_pct", "decoder_pct", "memory_used_mib"), 0
)
IDLE_CARD = IDLE | {
    "engine_activity_pct": 0, "tensor_activity_pct": 0, "sm_clock_mhz": 210, "memory_clock_mhz": 405,
    "pcie_replays": 0, "remapped_rows_corrected": 0, "remapped_rows_uncorrected": 0, "remap_failed": 0,
}  # fmt: skip
# Each page's first GPU: its model, bus id and driver, and all its metrics.
PAGES = {
    "dcgm-2.x-sentinel-partial": ((None, None, None), {"sm_clock_mhz": 139, "memory_clock_mhz": 405}),
    "dcgm-a100-mig-old-partial": ((None, None, None), {
        "sm_clock_mhz": 1215, "memory_clock_mhz": 1215, "memory_temperature_c": 69, "temperature_c": 61,
        "power_w": 409.69, "energy_j": 319_159.39, "pcie_replays": 0, "memory_used_mib": 4845,
        "memory_total_mib": 40_535, "nvlink_mib_s": 0, "engine_activity_pct": 99.56, "utilization_pct": 99.56,
        "tensor_activity_pct": 92.93, "dram_activity_pct": 69.08, "pcie_tx_mib_s": 31.48,
        "pcie_rx_mib_s": 93.33,
    }),
    "dcgm-h100-pods-580-partial": (("NVIDIA H100 80GB HBM3", "0000:53:00", "580.105.08"), {
        "temperature_c": 30, "power_w": 113.61, "utilization_pct": 0, "memory_activity_pct": 0,
    }),
    "dcgm-l4-580": (("NVIDIA L4", "0000:31:00", "580.105.08"), IDLE_CARD | {
        "temperature_c": 31, "power_w": 16.36, "energy_j": 4742.78, "memory_total_mib": 23_033,
        "dram_activity_pct": 0, "pcie_tx_mib_s": 0.11, "pcie_rx_mib_s": 0.02,
    }),
    "dcgm-l40s-595": (("NVIDIA L40S", "0000:00:07", "595.58.03"), IDLE_CARD | {
        "temperature_c": 32, "power_w": 35.69, "energy_j": 5_551_899.58, "memory_total_mib": 46_067,
        "dram_activity_pct": 0.01, "pcie_tx_mib_s": 0.17, "pcie_rx_mib_s": 0.02,
    }),
    "dcgm-vgpu-a100-10c-580": (("GRID A100-10C", "0000:03:00", "580.126.09"), IDLE | {
        "sm_clock_mhz": 1410, "memory_clock_mhz": 1215, "memory_total_mib": 10_239,
    }),
}  # fmt: skip


def real_page(name):
    return public_data(f"snapshots/{name}.prom").read_text()


def poll(url, timeout_s=60):
    async def once():
        source = DcgmSource(url, timeout_s, "gpu-1")
        reading = await source.poll()
        await source.close()
        return reading

    return asyncio.run(once())


@pytest.mark.parametrize("name", PAGES)
def test_a_real_page_reads_as_it_is_written(name):
    first = read_page(real_page(name))[0]
    identity, metrics = PAGES[name]
    assert (first.info.model, first.info.pci, first.info.driver) == identity
    assert first.metrics == pytest.approx(metrics, abs=0.011)
    assert f'UUID="{first.info.uuid}"' in real_page(name)
    assert (first.info.index, first.info.minor, first.xid_marks) == (0, None, {})


def test_real_pages_give_their_pods_and_mig_instances():
    devices = read_page(real_page("dcgm-h100-pods-580-partial"))
    assert [device.metrics["temperature_c"] for device in devices] == [30, 29, 26, 29, 28, 26, 28, 26]
    pod = Consumer(None, "dynamo-workload", "vllm-agg-0-vllmdecodeworker-s65j5")
    assert [device.consumers for device in devices] == [[pod]] + [[]] * 7
    assert "memory_activity_pct" not in devices[7].metrics

    ((piece,),) = (device.slices for device in read_page(real_page("dcgm-a100-mig-old-partial")))
    assert (piece.instance, piece.profile, piece.share) == (13, "1g.5gb", 1 / 7)
    assert piece.metrics["dram_activity_pct"] == 80.03


@pytest.mark.parametrize(
    ("old", "new", "value", "metric", "ours"),
    [
        ("GPU_UTIL", "GPU_UTIL_RATIO", 87, "utilization_pct", 87),
        ("GPU_TEMP", "GPU_TEMP_CELSIUS", 61, "temperature_c", 61),
        ("GPU_TEMP_LIMIT", "GPU_TEMP_MARGIN_CELSIUS", -2, "temperature_margin_c", -2),
        ("POWER_USAGE", "BOARD_POWER_WATTS", 682.5, "power_w", 682.5),
        ("POWER_MGMT_LIMIT", "BOARD_POWER_LIMIT_REQUESTED_WATTS", 700, "power_limit_w", 700),
        ("CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS", 72, "clock_reasons", 72),
        ("ROW_REMAP_FAILURE", "ROW_REMAP_FAILED", 1, "remap_failed", 1),
        ("DCGM_FI_PROF_SM_ACTIVE", "DCGM_FI_PROF_SM_UTIL_RATIO", 0.42, "sm_activity_pct", 42),
    ],
)
def test_names_from_before_and_since_dcgm_4_6_mean_the_same(old, new, value, metric, ours):
    assert [read_page(row(name, value))[0].metrics for name in (old, new)] == [{metric: ours}] * 2


def test_the_old_namespace_has_labels_of_its_own():
    (device,) = read_page('DCGM_FI_DEV_GPU_UTIL{gpu="3",uuid="GPU-a",pod_name="web",pod_namespace="shop"} 5')
    assert (device.info.uuid, device.info.index, device.consumers) == (
        "GPU-a",
        3,
        [Consumer(None, "shop", "web")],
    )


@pytest.mark.parametrize(
    "value", [0x7FFFFFF2, 4294967295, 2.0**47 + 2, 2**63 - 14, "NaN", "ERROR - FAILED TO CONVERT TO STRING"]
)
def test_a_blank_is_missing_and_the_rest_of_the_page_is_kept(value):
    page = row("GPU_UTIL", value) + row("XID_ERRORS", value) + "DCGM_FI_DEV_FB_USED{gpu=\n"
    (device,) = read_page(
        page + row("GPU_TEMP", 50, modelName='a "quoted", name', DCGM_FI_DEV_SERIAL="<<<NULL>>>")
    )
    assert (device.metrics, device.xid_marks) == ({"temperature_c": 50}, {})
    assert (device.info.model, device.info.serial) == ('a "quoted", name', None)


def test_a_64_bit_counter_may_pass_the_32_bit_blanks():
    (device,) = read_page(row("TOTAL_ENERGY_CONSUMPTION", 0x7FFFFFF0) + row("ECC_SBE_VOL_TOTAL", 2**33))
    assert device.metrics == {"energy_j": 2147483.63, "ecc_corrected": 2**33}


def test_mig_rows_repeat_the_boards_values_and_own_their_memory():
    page = ""
    for instance, profile, used_mib, active in [(2, "3g.40gb", 30_000, 0.8), (9, "1g.10gb", 500, 0)]:
        labels = {"GPU_I_ID": instance, "GPU_I_PROFILE": profile}
        page += row("POWER_USAGE", 300, **labels) + row("FB_USED", used_mib, **labels)
        page += row("DCGM_FI_PROF_GR_ENGINE_ACTIVE", active, **labels)
    (device,) = read_page(page)
    assert device.metrics == {"power_w": 300, "memory_used_mib": 30_500, "utilization_pct": 80}
    assert [(each.share, each.metrics["engine_activity_pct"]) for each in device.slices] == [
        (3 / 7, 80),
        (1 / 7, 0),
    ]


def test_the_rows_of_a_shared_gpu_are_never_summed():
    pods = [{"pod": name, "namespace": "ml", "vgpu": replica} for replica, name in enumerate("ab")]
    copies = "".join(row("GPU_UTIL", 60, **pod) for pod in pods)
    parts = row("GPU_UTIL", 45, **pods[0]) + row("GPU_UTIL", 60) + row("GPU_UTIL", 15, **pods[1])
    for page in (copies, parts):
        (device,) = read_page(page)
        assert (device.metrics, len(device.consumers)) == ({"utilization_pct": 60}, 2)


def test_an_exporter_in_trouble_is_reported_with_its_cause():
    def causes(url, **options):
        reading = poll(url, **options)
        assert not reading.devices
        return [(problem.kind, problem.detail.rpartition(": ")[2]) for problem in reading.problems]

    with exporter(row("GPU_UTIL", 5)) as server:
        assert len(poll(server.url.removesuffix("/metrics")).devices) == 1
        server.status = 500
        assert causes(server.url) == [("exporter_unreachable", "HTTP 500")]
        server.status, server.page = 200, "#" * (MAX_PAGE_BYTES + 1)
        assert causes(server.url) == [("exporter_unreachable", "the page is over the limit of 16 MiB")]
        server.page = "node_load1 0.5\n"
        assert causes(server.url)[0][0] == "no_gpus"
        server.answering.clear()
        assert causes(server.url, timeout_s=0.2) == [("exporter_unreachable", "no whole page within 0.2 s")]
    (problem,) = poll(f"http://me:hunter2@127.0.0.1:{free_ports(1)[0]}/metrics").problems
    assert problem.detail.endswith("can't connect")
    assert "hunter2" not in problem.detail


def test_values_that_have_stopped_are_not_taken_for_health(monkeypatch):
    async def timeline(server):
        source, found = DcgmSource(server.url, 60, "gpu-1"), []
        for now_s, energies in [(0, [5, 5]), (200, [6, 5]), (400, [7, 5]), (800, [7, 5]), (810, [8, 2**63])]:
            monkeypatch.setattr(dcgm, "time", SimpleNamespace(monotonic=lambda now_s=now_s: now_s))
            server.page = "".join(
                row("TOTAL_ENERGY_CONSUMPTION", 1000 * joules, gpu) for gpu, joules in enumerate(energies)
            )
            reading = await source.poll()
            found.append((len(reading.devices), [(each.kind, each.gpu) for each in reading.problems]))
        await source.close()
        return found

    one_dead = 1, [("gpu_unreadable", gpu_uuid(1))]
    with exporter("") as server:
        assert asyncio.run(timeline(server)) == [
            (2, []),
            (2, []),
            one_dead,
            (0, [("exporter_unreachable", "")]),
            one_dead,
        ]


def show(node, server, page):
    """Until the collector has dealt with it."""
    mark = time.monotonic_ns() % 10**6
    server.page = page + row("FB_USED", mark)
    wait_for(lambda: sum(mark in event["values"] for event in node.events("samples")) >= 2, "the page")


def test_the_sticky_xid_gauge_gives_one_event_for_each_change(node):
    node.kernel_log.unlink()
    with exporter(row("XID_ERRORS", 13)) as server:
        with collecting(node, "--dcgm-url", server.url):
            assert node.problems() == {("kernel_log_unreadable", ""), ("earlier_xid", gpu_uuid(0))}
            show(node, server, row("XID_ERRORS", 79, err_code=79, err_msg="GPU has fallen off the bus"))
        with collecting(node, "--dcgm-url", server.url):
            show(node, server, row("XID_ERRORS", 79))
            for count in (1, 2, 1):
                show(node, server, row("DCGM_EXP_XID_ERRORS_COUNT", count, xid=31) + row("XID_ERRORS", 31))
    assert [(each["code"], each["pci"]) for each in node.events("xid")] == [
        (code, "0000:1a:00") for code in (79, 31, 31)
    ]


def test_the_gauge_stays_quiet_where_the_kernel_log_tells_of_the_same_xid(node):
    with exporter(row("XID_ERRORS", 0)) as server, collecting(node, "--dcgm-url", server.url):
        node.log("NVRM: Xid (PCI:0000:1a:00): 48, An uncorrectable double bit error")
        show(node, server, row("XID_ERRORS", 48))
        wait_for(lambda: node.events("xid"), "the Xid")
    assert [each["text"] for each in node.events("xid")] == ["An uncorrectable double bit error"]


def test_it_runs_with_no_settings_kubelet_or_kernel_log_and_analyze_reads_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("WARPVANE_COLLECT_KUBELET_SOCKET", str(tmp_path / "absent.sock"))
    with exporter(real_page("dcgm-h100-pods-580-partial")) as server:
        flags = ["--kernel-log", os.devnull, "--interval", 0.2, "--duration", 1]
        done = spawn("collect", "--dcgm-url", server.url, "--output", "node.jsonl", *flags)
    assert "Xids can't be seen" in done.stderr
    result = analyze("node.jsonl")
    assert [gpu["last"]["temperature_c"] for gpu in result["gpus"]] == [30, 29, 26, 29, 28, 26, 28, 26]
    assert "xid" in result["not_checked"]
