"""`collect` with the real pynvml bindings, against a driver library that these tests compile."""

import asyncio
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import get_args

import httpx
import pytest

from collectors.agent import gpu_source
from collectors.bindings.processes import ProcessOwners
from collectors.gpus import dcgm_page
from collectors.gpus.expected_gpus import ExpectedGpus
from collectors.gpus.reading import Device, NodeReading
from collectors.host import HostLoad, read_ports
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.cluster import ProblemKind
from schemas.events import GpuInfo, Port
from tests.support.commands import alerts, analyze, run, run_json, service, spawn
from tests.support.node import NAN, build_driver, collecting, dcgm_row, exporter, gpu_uuid, mig_uuid
from tests.support.nvml_polls import poll_nvml
from tests.support.requirements import ROOT
from tests.support.services import wait_for

LOST, MISMATCH, NOT_LOADED = 15, 18, 9


def children(process):
    return [
        pid
        for task in Path(f"/proc/{process.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]


def wait_for_samples_of(node, *indexes):
    start = len(node.events("samples"))
    wanted = [gpu_uuid(index) for index in indexes]
    wait_for(lambda: [event["gpus"] for event in node.events("samples")[start:]][-3:] == [wanted] * 3, wanted)


def test_every_reading_arrives_in_our_units(node):
    node.set(0, minor=5, clique=7, margin=-2, links_down=1, pid0=4021, pid1=4022, drawing0=900)
    first, second = (reading.devices[0] for reading in poll_nvml())
    assert (first.info.uuid, first.info.pci, first.info.minor, first.info.serial) == (
        gpu_uuid(0),
        "0000:1a:00",
        5,
        "1650000000",
    )
    assert (first.info.driver, first.info.vbios) == ("580.105.08", "96.00.99.00.01")
    assert first.info.nvlink_domain == "abababab-abab-abab-abab-abababababab.7"
    assert not {"sm_activity_pct", "nvlink_tx_mib_s"} & first.metrics.keys()
    assert [second.metrics.pop(f"nvlink_{way}_mib_s") for way in ("tx", "rx")] == pytest.approx(
        [5000, 4000], rel=0.5
    )
    assert second.metrics == {
        "utilization_pct": 98, "memory_activity_pct": 49, "engine_activity_pct": 97, "sm_activity_pct": 88.5,
        "tensor_activity_pct": 60, "dram_activity_pct": 41, "memory_used_mib": 46_000,
        "process_utilization_pct": 98, "memory_total_mib": 81_559, "temperature_c": 61,
        "memory_temperature_c": 66,
        "temperature_margin_c": -2, "power_w": 682.5, "power_limit_w": 700, "energy_j": 5e9,
        "sm_clock_mhz": 1890, "max_sm_clock_mhz": 1980, "memory_clock_mhz": 2619, "clock_reasons": 4,
        "pcie_tx_mib_s": 310, "pcie_rx_mib_s": 220, "pcie_width": 16, "max_pcie_width": 16,
        "pcie_generation": 5, "pcie_replays": 0, "nvlinks": 18, "nvlinks_up": 17, "nvlink_replays": 18,
        "nvlink_crc_errors": 36, "nvlink_recoveries": 0, "ecc_corrected": 3, "ecc_uncorrected": 0,
        "remapped_rows_corrected": 0, "remapped_rows_uncorrected": 0, "remap_pending": 0, "remap_failed": 0,
        "recovery_action": 0, "mig_enabled": 0,
    }  # fmt: skip
    assert [(each.pid, each.memory_mib, each.utilization_pct) for each in second.processes] == [
        (900, 3000, 0),
        (4021, 3000, 98),
        (4022, 3000, 0),
    ]
    assert second.graphics_pids == [900]


def test_what_is_unsupported_or_nonsense_is_missing_and_never_zero(node):
    node.set(power_mw=NAN, total_mib=NAN, field82=0, field230=NAN, gpm5=NAN, gpm1=NAN, utilization=4294967295)
    node.set(sm_mhz=4294967295, gpm_nan=10)
    metrics = poll_nvml()[1].devices[0].metrics
    absent = {
        "sm_clock_mhz",
        "dram_activity_pct",
        "power_w",
        "memory_used_mib",
        "memory_temperature_c",
        "recovery_action",
        "tensor_activity_pct",
        "utilization_pct",
    }
    assert not absent & metrics.keys()
    assert metrics["sm_activity_pct"] == 88.5


def test_an_old_driver_is_read_through_its_older_calls(node, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_driver(tmp_path, "-DOLD_DRIVER")))
    node.set(slowdown_c=89)
    metrics = poll_nvml(1)[0].devices[0].metrics
    names = ("temperature_c", "slowdown_temperature_c", "clock_reasons", "memory_used_mib", "pcie_tx_mib_s")
    assert [metrics[name] for name in names] == [61, 89, 4, 46_000, 2]


def test_mig_instances_have_their_own_activity_and_the_gpu_works_while_any_does(node):
    node.set(0, mig=1, mig_slices0=3, mig_slices2=1, mig_activity10=5, mig_activity12=70)
    device = poll_nvml()[1].devices[0]
    found = [
        (each.instance, each.profile, each.share, each.uuids, each.metrics["sm_activity_pct"])
        for each in device.slices
    ]
    assert found == [
        (10, "3g.30gb", 3 / 7, (mig_uuid(0, 0),), 5),
        (12, "1g.10gb", 1 / 7, (mig_uuid(0, 2),), 70),
    ]
    assert device.metrics["utilization_pct"] == 70


def test_a_pod_exits_once_for_an_upgraded_drivers_library_and_alerts_only_if_that_did_not_help(
    node, monkeypatch
):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with collecting(node) as process:
        wait_for_samples_of(node, 0, 1)
        process.send_signal(signal.SIGUSR1)
        wait_for(lambda: ("driver_released", "") in node.problems(), "the driver to be let go")
        node.set(init_error=MISMATCH)
        process.send_signal(signal.SIGUSR2)
        assert process.wait(60) == 0
    assert "driver_mismatch" not in node.output.read_text()
    with collecting(node) as process:
        wait_for(lambda: ("driver_mismatch", "") in node.problems(), "the mismatch")
        polls = len(node.events("samples"))
        wait_for(lambda: len(node.events("samples")) > polls + 2, "more looks")
        assert process.poll() is None


@pytest.mark.parametrize(
    ("state", "kind"),
    [
        ({"init_error": MISMATCH}, "driver_mismatch"),
        ({"init_error": NOT_LOADED}, "driver_missing"),
        ({"count": 0}, "no_gpus"),
    ],
)
def test_a_driver_that_will_not_start_is_reported_while_xids_flow_and_is_taken_up_later(node, state, kind):
    node.set(**state)
    with collecting(node):
        assert node.problems() == {(kind, "")}
        node.log("NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.")
        wait_for(lambda: node.events("xid"), "the Xid")
        node.set(init_error=0, count=2)
        wait_for_samples_of(node, 0, 1)
        assert node.problems() == set()


@pytest.mark.parametrize(
    ("state", "kind"),
    [({"error": LOST}, "gpu_lost"), ({"hang": 1}, "gpu_hung"), ({"crash": 1}, "gpu_unreadable")],
)
def test_a_gpu_in_trouble_is_named_and_the_rest_keep_flowing(node, state, kind):
    node.set(count=3)
    with collecting(node) as process:
        (holding_it,) = children(process)
        node.set(1, **state)
        wait_for_samples_of(node, 0, 2)
        assert holding_it not in children(process)
        assert node.problems() == {(kind, gpu_uuid(1))}
        assert len(node.events("inventory")[-1]["gpus"]) == 3
        assert len(children(process)) <= 2


def test_a_lost_gpu_costs_the_others_no_metric_for_long(node):
    node.set(0, mig=1, mig_slices0=7, mig_activity10=70)
    node.set(1, error=LOST)
    last = poll_nvml(3)[-1]
    assert [problem.kind for problem in last.problems] == ["gpu_lost"]
    assert last.devices[0].metrics["utilization_pct"] == 70


@pytest.mark.parametrize("state", [{"error": LOST}, {"count": 1}], ids=["broken", "unlisted"])
def test_a_gpu_that_is_gone_after_a_reboot_is_still_missed(node, state):
    with collecting(node):
        wait_for_samples_of(node, 0, 1)
    node.output.unlink()
    node.write("proc/sys/kernel/random/boot_id", "boot-2\n")
    node.set(1 if "error" in state else -1, **state)
    with collecting(node):
        wait_for(lambda: node.problems() == {("gpu_lost", gpu_uuid(1))}, node.problems)
    assert {len(event["gpus"]) for event in node.events("inventory")} == {2}


def test_a_missing_gpu_is_forgotten_after_a_week_or_in_another_machine():
    def reading(*cards):
        return NodeReading([Device(GpuInfo(gpu_uuid(card), index)) for index, card in enumerate(cards)])

    spool = Spool(None, 1 << 20, "")
    expected = ExpectedGpus("gpu-1", spool)
    expected.update(reading(0, 1), 0)
    assert [len(expected.update(reading(0), day * 86_400)) for day in (1, 7, 8, 9)] == [1, 1, 0, 0]
    expected.update(reading(0, 1), 0)
    assert ExpectedGpus("gpu-1", spool).update(reading(5), 0) == []


def test_a_hung_gpu_is_tried_again_and_a_hung_start_is_reported(node):
    async def timeline():
        source = gpu_source(CollectSettings(watchdog_s=20))
        await source.poll()
        source._watchdog_s = 0.05
        node.set(1, hang=1)
        node.set(init_hang=1)
        kinds = [{problem.kind for problem in (await source.poll()).problems}]
        source._watchdog_s = 20
        node.set(hang=0, init_hang=0)
        await asyncio.sleep(0.05 * 60)
        kinds.append({problem.kind for problem in (await source.poll()).problems})
        await source.close()
        return kinds

    assert asyncio.run(timeline()) == [{"gpu_hung", "driver_hung"}, set()]


def test_a_gpu_that_drops_from_the_list_is_lost_until_another_takes_its_place(node):
    with collecting(node) as process:
        node.set(count=1)
        process.send_signal(signal.SIGUSR1)
        wait_for(lambda: node.problems() == {("driver_released", "")}, "the release")
        process.send_signal(signal.SIGUSR2)
        wait_for(lambda: node.problems() == {("gpu_lost", gpu_uuid(1))}, "the loss")
        node.set(1, card=9, mig_next=1)
        node.set(0, mig_next=1)
        node.set(count=2)
        wait_for_samples_of(node, 0, 9)
        assert (node.problems(), len(node.events("inventory")[-1]["gpus"])) == (set(), 2)


def test_a_signal_lets_go_of_the_driver_and_stopping_says_so_and_leaves_no_child(node):
    with collecting(node) as process:
        assert len(children(process)) == 1
        process.send_signal(signal.SIGUSR1)
        wait_for(lambda: node.problems() == {("driver_released", "")}, "the release")
        assert children(process) == []
        process.send_signal(signal.SIGUSR2)
        wait_for_samples_of(node, 0, 1)
        (child,) = children(process)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), Path(f"/proc/{child}").exists()) == (0, False)
    assert node.problems() == {("stopped", "")}


def test_the_node_around_the_gpus_is_read(node):
    node.write("proc/meminfo", "MemTotal: 2097152 kB\nMemAvailable: 1048576 kB\n")
    node.write("proc/pressure/memory", "some avg10=12.50 avg60=1.00 avg300=0.10 total=5\n")
    port = {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
    counters = {
        "port_xmit_data": "1000",
        "link_downed": "2",
        "symbol_error": "65535",
        "port_rcv_errors": "N/A (no PMA)",
    }
    for name, text in (port | {f"counters/{name}": text for name, text in counters.items()}).items():
        node.write(f"sys/class/infiniband/mlx5_0/ports/1/{name}", f"{text}\n")
    with collecting(node):
        wait_for_samples_of(node, 0, 1)
    first, second, *_ = node.events("samples")
    assert first["host"] == {
        "memory_total_mib": 2048,
        "memory_available_mib": 1024,
        "memory_pressure_pct": 12.5,
    }
    expected = {"name": "mlx5_0/1", "link_layer": "InfiniBand", "state": "active", "rate_gbit_s": 400}
    assert first["ports"] == [expected | {"counters": {"link_downed": 2, "sent_bytes": 4000}}]
    assert "ports" not in second


def test_cpu_use_is_the_share_of_time_since_the_last_poll(node):
    load = HostLoad(node.folder / "proc")
    node.write("proc/stat", "cpu  100 0 100 700 100 0 0 0 55 0\ncpu0 1 2 3 4\n")
    assert load.read() == {}
    node.write("proc/stat", "cpu  160 0 115 720 105 0 0 0 99 0\n")
    node.write("proc/pressure/cpu", "some avg10=3.25 avg60=1.00 avg300=0.10 total=5\n")
    assert load.read() == {"cpu_busy_pct": 75, "cpu_pressure_pct": 3.25}


def test_a_poll_of_the_host_and_its_processes_interns_no_string(node, monkeypatch):
    node.process(100, "python")
    load, owners, interned = HostLoad(node.folder / "proc"), ProcessOwners("n1", node.folder / "proc"), []
    monkeypatch.setattr(sys, "intern", lambda text: interned.append(text) or text)
    for _ in range(2):
        load.read()
        owners.update([100], [])
    assert (owners.get(100).program, interned) == ("python", [])


def test_a_port_that_is_down_or_will_not_answer_is_read_as_far_as_it_goes(node):
    port = "sys/class/infiniband/mlx5_1/ports/1"
    node.write(f"{port}/state", "1: DOWN\n")
    node.write(f"{port}/link_layer", "Ethernet\n")
    node.write(f"{port}/hw_counters/rnr_nak_retry_err", "7\n")
    node.write(f"{port}/counters/link_downed/unreadable", "")
    assert read_ports(node.folder / "sys") == (
        Port("mlx5_1/1", "Ethernet", "down", None, {"rnr_nak_retry_err": 7}),
    )


def test_analyze_reads_the_output_and_finds_an_xids_gpu_and_job(node):
    node.process(4021, "train.py")
    node.set(1, pid0=4021)
    with collecting(node):
        node.log("NVRM: Xid (PCI:0000:1b:00): 31, pid=4021, name=train.py, channel 2")
        wait_for(lambda: node.events("xid"), "the Xid")
        wait_for_samples_of(node, 0, 1)
    assert "hunter2" not in node.output.read_text()
    result = analyze(node.output)
    assert (alerts(result), result["incidents"][0]["workload"]) == ([("xid", [1])], "train.py")
    assert (result["gpus"][0]["last"]["power_w"], list(result["not_checked"])) == (
        682.5,
        ["fabric_errors", "gpus_unadvertised"],
    )
    assert result["cost"]["busy_usd"] == result["cost"]["total_usd"] > 0

    twice = node.folder / "twice.jsonl"
    twice.write_text(node.output.read_text() * 2 + '{"time_ms":17')
    assert analyze(twice) == result | {"skipped_lines": 1}


def test_output_is_never_appended_to_another_kind_of_file_nor_spooled_by_two(node, write):
    assert "not a collector's output" in spawn("collect", "--output", write("my notes"), expect=2).stderr
    with collecting(node):
        assert "another collector is using it" in spawn("collect", "--output", node.output, expect=2).stderr


def test_the_manual_lists_every_metric_and_problem(node):
    names = {*poll_nvml()[1].devices[0].metrics, *get_args(ProblemKind)}
    names.update(*(dcgm_page.read_page(dcgm_row(name, 1))[0].metrics for name in dcgm_page.METRICS_BY_FIELD))
    assert names - set(re.findall(r"`(\w+)`", (ROOT / "docs/collectors.md").read_text())) == set()


def test_the_collector_loads_no_heavy_library(node):
    heavy = "{'numpy', 'scipy', 'sqlalchemy', 'kubernetes', 'rich', 'pynvml', 'pydantic'}"
    code = f"""
import atexit, sys, warpvane.cli, collectors.publishing.kafka
atexit.register(lambda: print(sys.modules.keys() & {heavy}))
warpvane.cli.main()"""
    with exporter(dcgm_row("GPU_UTIL", 5)) as server:
        (shared := node.output.with_name("shared.toml")).write_text("[detection.hang]\nhold_s = 300\n")
        flags = ["--dcgm-url", server.url, f"--output={node.output}", "--duration", "0", f"--config={shared}"]
        done = subprocess.run([sys.executable, "-c", code, "collect", *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "set()\n")
    assert node.events("samples")


def test_watch_alerts_and_stores_and_goes_on_after_a_crash(node, webhook, tmp_path, monkeypatch):
    log = tmp_path / "watch.log"
    node.process(4021, "train.py")
    node.set(pid0=4021)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("WARPVANE_WEB_PORT", port := str(taken.getsockname()[1]))
        assert "pass another --port" in spawn("watch", "--port", port, expect=2).stderr
        with service(log, "watch", "--webhook", webhook.url):
            wait_for(lambda: "collecting on" in log.read_text(), log.read_text)
            node.log("NVRM: Xid (PCI:0000:1b:00): 48, An uncorrectable double bit error")
            wait_for(lambda: "sent event" in log.read_text(), log.read_text)
            url = re.search(r"dashboard is at (\S+)", log.read_text())[1]
            (shown,) = httpx.get(f"{url}/api/v1/incidents").json()["items"]
    assert "CRITICAL xid" in log.read_text()
    monkeypatch.setenv("WARPVANE_WEB_VIEWER_TOKEN", "short")
    assert "no dashboard" in spawn("watch", "--webhook", webhook.url, "--duration", 3).stderr
    (incident,) = run_json("incidents")["incidents"]
    assert shown["id"] == incident["id"]
    assert (len(webhook.received), incident["xids"][0]["count"], incident["gpus"][0]["index"]) == (1, 1, 1)
    assert "root/train.py" in spawn("cost").stdout


def test_watch_with_no_gpu_points_to_the_demo(node):
    node.set(init_error=NOT_LOADED)
    (line,) = spawn("watch", expect=2).stderr.splitlines()
    assert "no GPU to watch" in line
    assert "warpvane demo" in line


def test_mig_with_no_activity_and_a_spool_with_no_disk_are_reported(node, write):
    node.set(0, mig=1, mig_slices0=3, gpm=0)
    node.set(1, mig=1, mig_slices0=3)
    with collecting(node, "--state-dir", write("", "a-file")):
        wanted = {("utilization_unknown", gpu_uuid(0)), ("spool_unwritable", "")}
        wait_for(lambda: node.problems() == wanted, node.problems)


def test_each_gpu_that_was_lost_before_the_first_start_is_logged(node):
    node.set(error=LOST)
    with collecting(node):
        log = (node.folder / "collect.log").read_text()
    assert re.findall(r"gpu_lost: GPU (\d)", log) == ["0", "1"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--interval", "soon"], "--interval"),
        (["--duration=-1"], "--duration"),
        (["--kafka"], "requires an argument"),
        (["--dcgm_url", "x"], "--dcgm-url"),
    ],
)
def test_a_mistake_in_the_options_is_explained(flags, cause):
    done = run("collect", *flags)
    assert (done.returncode, cause in done.stderr) == (2, True)
