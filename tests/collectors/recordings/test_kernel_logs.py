"""`analyze` on kernel logs: their clocks, their hosts, their storms, and how they join a table."""

import json
import os
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.commands import alerts, analyze, refusal, run
from tests.support.scenarios import Scenario

FAULT = "NVRM: Xid (PCI:0000:3b:00): 31, pid=4021, name=my job, channel 0x00000002, intr 00000000."
LOST = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
EVENT = {"kind": "xid", "code": 31, "pci": "0000:3b:00", "pid": 4021, "process": "my job"}
AT = "2026-03-02T09:05:07Z"


def journal(message, **fields):
    return json.dumps(
        {"__CURSOR": "s=1", "__REALTIME_TIMESTAMP": "1772442307000000", "MESSAGE": message, **fields}
    )


@pytest.fixture
def log(write):
    def log(text, name="kernel.log"):
        path = write(text, name)
        saved_s = datetime(2026, 6, 1, tzinfo=UTC).timestamp()
        os.utime(path, (saved_s, saved_s))
        return path

    return log


@pytest.mark.parametrize(
    ("text", "node"),
    [
        (f"[Mon Mar  2 09:05:07 2026] {FAULT}", "local"),
        (f"Mar  2 09:05:07 gpu-7 kernel: [ 55.1] {FAULT}", "gpu-7"),
        (f"Mär 02 09:05:07 gpu-7 kernel: {FAULT}", "gpu-7"),
        (f"2026-03-02T10:05:07+0100 gpu-7 kernel: {FAULT}", "gpu-7"),
        (f"<4>1 2026-03-02T09:05:07Z gpu-7 kernel - - - {FAULT}", "gpu-7"),
        (f"1772442307.000000 gpu-7 kernel: {FAULT}", "gpu-7"),
        (f"gpu-7: [Mon Mar  2 09:05:07 2026] {FAULT}", "gpu-7"),
        (f"[Mar 2 09:05] usb 1-1: reset\n[  +3.000000] usb 1-1: up\n[  +4.000000] {FAULT}", "local"),
        (journal(FAULT, _HOSTNAME="gpu-7"), "gpu-7"),
        (journal(list(FAULT.encode())), "local"),
        (json.dumps(json.loads(journal(FAULT)), indent=2), "local"),
        (json.dumps({"ts": AT, "note": {"text": FAULT}}), "local"),
        (f"\x1b[32m[Mon Mar  2 09:05:07 2026] \x1b[0m{FAULT}".replace(" ", "\xa0"), "local"),
        (f"a shipper that nobody has heard of | {AT} | {FAULT}", "local"),
    ],
)
def test_the_message_its_time_and_its_host_are_found(text, node, log):
    result = analyze(log(text))
    assert result["xids"] == [EVENT | {"node": node, "count": 1}]
    assert result["incidents"][0]["started_at"] == AT


def test_a_year_is_taken_from_the_file_or_from_the_samples(log, write):
    december = log(f"Dec 30 09:05:07 gpu-7 kernel: {FAULT}")
    assert analyze(december)["incidents"][0]["started_at"].startswith("2025-12-30")
    table = write(Scenario(1).csv().replace("2026/03/02", "2023/01/02"))
    assert analyze(december, table)["incidents"][0]["started_at"].startswith("2022-12-30")


def test_uptime_is_placed_by_the_flag_or_said_to_be_unknown(log):
    dmesg = log(f"[  307.000000] {FAULT}")
    assert analyze(dmesg, "--boot-time", "2026-03-02T09:00")["incidents"][0]["started_at"] == AT
    done = run("analyze", dmesg)
    assert "T+0:05:07" in done.stdout
    assert "--boot-time" in done.stderr


def test_a_bug_report_that_prints_an_error_on_two_clocks_is_one_incident(log):
    report = f"Scanning for NVIDIA kernel messages:\nMar 02 09:05:07 gpu-7 kernel: {LOST}\n[ 91.5] {LOST}\n"
    (incident,) = analyze(log(report))["incidents"]
    assert (incident["started_at"], incident["xids"][0]["last_at"], incident["nodes"]) == (AT, AT, ["gpu-7"])


@pytest.mark.parametrize(
    "text",
    [
        f"Mar  2 09:05:07 gpu-7 kernel: {LOST}\nMar  2 09:30:00 gpu-7 kernel: Linux version 6.8.0",
        f"Mar  2 09:05:07 gpu-7 kernel: {LOST}\n-- Boot ab12 --\nMar  2 09:30:00 gpu-7 kernel: up",
        journal(LOST, _BOOT_ID="a")
        + "\n"
        + journal("up", _BOOT_ID="b", __REALTIME_TIMESTAMP="1772443800000000"),
    ],
)
def test_a_reboot_in_the_log_ends_the_fault(log, text):
    (incident,) = analyze(log(text))["incidents"]
    assert (incident["resolution"], incident["resolved_at"]) == ("rebooted", "2026-03-02T09:30:00Z")


def test_a_zone_abbreviation_must_be_named(log):
    path = log(f"Mon 2026-03-02 01:05:07 PST gpu-7 kernel: {FAULT}")
    assert "--timezone" in refusal("analyze", path)
    assert analyze(path, "--timezone", "America/Los_Angeles")["incidents"][0]["started_at"] == AT


def table_with_bus_ids():
    header, *lines = Scenario(10, 2).csv(workload=True).splitlines()
    return "\n".join(
        [
            f"{header}, pci.bus_id",
            *(f"{line}, 00000000:{'1A' if n % 2 == 0 else '3B'}:00.0" for n, line in enumerate(lines)),
        ]
    )


def test_an_xid_finds_its_gpu_and_workload_in_the_table(log, write):
    files = log(f"Mar  2 09:05:07 gpu-7.example.org kernel: {FAULT}"), write(table_with_bus_ids())
    result = analyze(*files)
    (incident,) = result["incidents"]
    assert (alerts(result), incident["workload"]) == ([("xid", [1])], "train")
    assert {gpu["node"] for gpu in result["gpus"]} == {"gpu-7.example.org"}
    assert analyze(*reversed(files)) == result


def test_an_undated_xid_is_pinned_on_no_workload(log, write):
    (incident,) = analyze(log(f"[ 5.0] {LOST}"), write(table_with_bus_ids()))["incidents"]
    assert (incident["workload"], incident["gpus"][0]["index"], incident["resolved_at"]) == (None, 1, None)


def test_800000_repeats_are_one_incident(log):
    result = analyze(log("".join(f"[{number / 10:.6f}] {FAULT}\n" for number in range(800_000))))
    (incident,) = result["incidents"]
    assert (result["xids"][0]["count"], incident["revision"]) == (800_000, 1)
    assert "800,000 lines" in incident["summary"]


def test_syslogs_own_repeat_count_is_honoured(log):
    text = f"Mar  2 09:05:07 gpu-7 kernel: message repeated 40 times: [ {FAULT}]"
    assert analyze(log(text))["xids"][0]["count"] == 40


@pytest.mark.parametrize("torn", ["[ 9.0] NVRM: Xid (PCI:0000:3", journal(FAULT)[:60]])
def test_a_torn_line_is_skipped_and_counted(torn, log):
    result = analyze(log(f"{journal(FAULT)}\n{torn}"))
    assert (result["skipped_lines"], len(result["xids"])) == (1, 1)


@pytest.mark.parametrize(
    "text", ["[ 0.1] ACPI: Core revision\n[ 0.2] x86: up", "-- No entries --", journal("eth0 up")]
)
def test_a_log_with_no_xid_is_good_news(text, log):
    done = run("analyze", log(text))
    assert (done.returncode, "0 Xid lines" in done.stdout, "No alerts." in done.stdout) == (0, True, True)


SEEDS = [
    f"Mar  2 09:05:07 gpu-7 kernel: [1.5] {FAULT}\n{journal(LOST)}\n[ +1.0] {LOST}\n".encode(),
    Scenario(1, 2).csv(True).encode(),
]
EDITS = st.tuples(
    st.integers(0, 900),
    st.integers(0, 30),
    st.binary(max_size=4) | st.text('0123456789,.:\n"-e ', max_size=22).map(str.encode),
)


@settings(max_examples=300)
@given(st.sampled_from(SEEDS), st.lists(EDITS, min_size=1, max_size=5))
def test_damaged_files_are_read_or_refused_but_never_crash(write, content, edits):
    for position, cut, inserted in edits:
        position %= len(content) + 1
        content = content[:position] + inserted + content[position + cut :]
    done = run("analyze", write(content))
    assert done.returncode == 0 or (done.returncode, len(done.stderr.splitlines())) == (2, 1)
