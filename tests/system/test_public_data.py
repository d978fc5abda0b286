"""Real recordings and real log lines, which other projects have published."""

import json
from collections import Counter
from datetime import datetime, timedelta

import pytest

from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from schemas.events import Samples
from tests.support.commands import alerts, analyze, refusal, run
from tests.support.requirements import public_data


def rewritten(name, write, every_s=1, phase=0, swap=0):
    """The recording with one sample in `every_s` kept, and GPU 0 trading places with GPU `swap`."""
    header, *lines = public_data(f"recordings/{name}").read_text().splitlines()
    gpus = len({line.split(", ")[1] for line in lines})
    traded = {"0": str(swap), str(swap): "0"}
    kept = []
    for number, line in enumerate(lines):
        if number // gpus % every_s == phase:
            stamp, index, rest = line.split(", ", 2)
            kept.append(f"{stamp}, {traded.get(index, index)}, {rest}\n")
    return write("".join([f"{header}\n", *kept]))


THINNINGS = [(1, 0), *((10, phase) for phase in range(10)), (30, 0), (30, 11), (30, 23)]


@pytest.mark.parametrize(("every_s", "phase"), THINNINGS)
@pytest.mark.parametrize("slow_gpu", range(4))
def test_the_locked_gpu_is_the_only_incident(write, slow_gpu, every_s, phase):
    result = analyze(rewritten("4xh100-slow-gpu.csv", write, every_s, phase, slow_gpu))
    assert alerts(result) == [("throttling", [slow_gpu])]
    (incident,) = result["incidents"]
    assert incident["cause"] == "locked clock"
    job_busy_at = datetime.fromisoformat("2026-04-22T04:57:30Z")
    assert datetime.fromisoformat(incident["opened_at"]) - job_busy_at <= timedelta(minutes=10)


@pytest.mark.parametrize(("every_s", "phase"), THINNINGS)
@pytest.mark.parametrize("name", ["4xh100-healthy.csv", "8xh100-healthy.csv"])
def test_healthy_jobs_raise_nothing(write, name, every_s, phase):
    assert analyze(rewritten(name, write, every_s, phase))["incidents"] == []


def test_the_report_names_the_gpu_its_cost_and_what_to_do():
    done = run(
        "analyze",
        public_data("recordings/4xh100-slow-gpu.csv"),
        "--gpu-model",
        "H100",
        "--fail-on",
        "warning",
    )
    assert done.returncode == 1
    for expected in (
        "6,904 samples of 4 GPUs",
        "GPU 0 on local",
        "1,590 MHz",
        "--reset-gpu-clocks",
        "1 alert, which cost",
    ):
        assert expected in done.stdout


# Each recording's flags, rows and GPUs.
RECORDINGS = {
    "4xh100-slow-gpu.csv": ("", 6904, 4),
    "4xh100-healthy.csv": ("", 6880, 4),
    "8xh100-healthy.csv": ("", 15_920, 8),
    "8gpu-custom-header.csv": ("", 5112, 8),
    "3xv100-dmon.log": ("--interval 1", 225, 3),
    "no-header.csv": (
        "--columns timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,"
        "temperature.gpu,power.draw",
        1923,
        1,
    ),
    "2gpu-two-days.csv": (
        "--columns timestamp,index,name,temperature.gpu,utilization.gpu,clocks.gr",
        4334,
        2,
    ),
    "a100-dcgm-short-names.csv": ("", 10_112, 1),
    "no-time-no-header.log": (
        "--interval 1 --columns power.draw,temperature.gpu,temperature.memory,"
        "utilization.gpu,utilization.memory",
        7915,
        1,
    ),
    "rtx6000-desktop-idle.csv": ("", 4333, 1),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_each_recording_is_read_whole_and_only_the_slow_one_alerts(name):
    path, (flags, samples, gpus) = public_data(f"recordings/{name}"), RECORDINGS[name]
    result = analyze(path, *flags.split())
    assert (result["samples"], result["skipped_lines"], len(result["gpus"])) == (samples, 0, gpus)
    assert alerts(result) == ([("throttling", [0])] if "slow" in name else [])
    assert "memory_leak" not in {incident["kind"] for incident in result["incidents"]}
    if flags:
        assert ("--columns" if "--columns" in flags else "--interval") in refusal("analyze", path)


def readings(name, metric):
    records = Recording([public_data(f"recordings/{name}")], ReadOptions()).records()
    samples = [record.message.event for record in records if isinstance(record.message.event, Samples)]
    return [each.values[each.metrics.index(metric)] for each in samples if metric in each.metrics]


def test_gract_is_a_ratio_and_minus_one_is_no_ecc_count():
    assert max(readings("a100-dcgm-short-names.csv", "utilization_pct")) == 100
    assert readings("rtx6000-desktop-idle.csv", "ecc_uncorrected") == []
    assert readings("rtx6000-desktop-idle.csv", "sm_clock_mhz")[:2] == [210, 2505]


def test_every_xid_case_gives_its_events(write):
    fields = ("kind", "code", "pci", "pid", "process")
    cases = [json.loads(line) for line in public_data("xid-cases.jsonl").read_text().splitlines()]
    assert len(cases) > 80
    for case in cases:
        result = analyze(write(case["text"], "kernel.log"))
        expected = Counter(tuple(event[field] for field in fields) for event in case["expect"])
        found = Counter({tuple(xid[field] for field in fields): xid["count"] for xid in result["xids"]})
        assert found == expected, case["id"]
        kinds = {"logged_fault"} if "RmInitAdapter" in case["text"] else set()
        found_kinds = {each["kind"] for each in result["incidents"]}
        assert "xid" in found_kinds if expected else found_kinds == kinds, case["id"]


# Each snapshot's GPUs, and words of their model.
SNAPSHOTS = {
    "smi-nvidia-a100.xml": (1, "A100-SXM4-40GB"),
    "smi-nvidia-h100.xml": (8, "H100 80GB HBM3"),
    "smi-nvidia-gb200.xml": (4, "GB200"),
    "smi-nvidia-l40s.xml": (1, "L40S"),
    "smi-telegraf-a100-sxm4-v12.xml": (1, "A100-SXM4-80GB"),
    "smi-telegraf-a10g.xml": (1, "A10G"),
    "smi-telegraf-quadro-p400.xml": (1, "Quadro P400"),
    "smi-telegraf-rtx-3090-v12.xml": (1, "RTX 3090"),
    "dcgm-l4-580.prom": (1, "L4"),
    "dcgm-l40s-595.prom": (1, "L40S"),
    "dcgm-vgpu-a100-10c-580.prom": (1, "GRID A100-10C"),
    "dcgm-h100-pods-580-partial.prom": (8, "H100"),
    "dcgm-a100-mig-old-partial.prom": (1, ""),
    "dcgm-2.x-sentinel-partial.prom": (1, ""),
}


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_each_snapshot_gives_its_gpus_with_sane_readings_and_no_alert(name):
    result, (count, model) = analyze(public_data(f"snapshots/{name}")), SNAPSHOTS[name]
    assert (result["samples"], result["skipped_lines"], alerts(result)) == (count, 0, [])
    assert [model in (gpu["model"] or "") for gpu in result["gpus"]] == [True] * count
    for readings in (gpu["last"] for gpu in result["gpus"]):
        assert any(value is not None for value in readings.values())
        assert readings["temperature_c"] is None or 10 < readings["temperature_c"] < 100


def test_the_folder_of_snapshots_is_read_but_for_the_bundles_of_text():
    done = run("analyze", public_data("snapshots"))
    assert f"of {sum(count for count, _ in SNAPSHOTS.values())} GPUs on 14 nodes" in done.stdout
    assert done.stderr.count("there are fuller recordings") == 2
