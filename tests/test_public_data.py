"""Real recordings and real log lines, which other projects have published."""

import json
from collections import Counter
from datetime import datetime, timedelta

import pytest

from tests.support.commands import alerts, analyze, refusal, run
from tests.support.needs import public_data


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


@pytest.mark.parametrize(
    ("name", "columns", "samples", "gpus"),
    [
        (
            "no-header.csv",
            "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,temperature.gpu,power.draw",
            1923,
            1,
        ),
        ("2gpu-two-days.csv", "timestamp,index,name,temperature.gpu,utilization.gpu,clocks.gr", 4334, 2),
        (
            "no-time-no-header.log",
            "power.draw,temperature.gpu,temperature.memory,utilization.gpu,utilization.memory",
            7915,
            1,
        ),
        ("8gpu-custom-header.csv", "timestamp,index,temperature.gpu,utilization.gpu,power.draw", 5112, 8),
    ],
)
def test_tables_whose_columns_must_be_named(name, columns, samples, gpus):
    path = public_data(f"recordings/{name}")
    result = analyze(path, "--columns", columns, "--interval", 1)
    assert (result["samples"], result["skipped_lines"], len(result["gpus"]), alerts(result)) == (
        samples,
        0,
        gpus,
        [],
    )
    assert "--columns" in refusal("analyze", path)


def test_every_xid_case_gives_its_events(write):
    fields = ("kind", "code", "pci", "pid", "process")
    cases = [json.loads(line) for line in public_data("xid-cases.jsonl").read_text().splitlines()]
    assert len(cases) > 80
    for case in cases:
        result = analyze(write(case["text"], "kernel.log"))
        expected = Counter(tuple(event[field] for field in fields) for event in case["expect"])
        found = Counter({tuple(xid[field] for field in fields): xid["count"] for xid in result["xids"]})
        assert found == expected, case["id"]
        assert bool(result["incidents"]) == bool(expected), case["id"]
