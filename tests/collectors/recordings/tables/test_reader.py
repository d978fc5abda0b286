"""`analyze` on tables as people really save them."""

import gzip
import json
import re
from datetime import datetime

import numpy as np
import pytest

from collectors.recordings import text_file
from collectors.recordings.tables import rows
from tests.support.commands import alerts, analyze, refusal, run
from tests.support.scenarios import H100, IDLE, Scenario

CLEAN = Scenario(12).set(gpus=[1], sm_clock_mhz=1500, power_w=512, steady=True).csv()
HEADER, *LINES = CLEAN.splitlines(keepends=True)
STAMP = r"(?m)^(\d{4})/(\d\d)/(\d\d) ([\d:.]+)"
NO_UNITS = re.sub(r" (%|MiB|MHz|W)\b| %", "", CLEAN)


def as_epoch(match, scale):
    moment = datetime.fromisoformat(f"{match[1]}-{match[2]}-{match[3]}T{match[4]}Z")
    return f"{round(moment.timestamp() * 1000) * scale / 1000:.{3 if scale == 1 else 0}f}"


SAME_TABLE = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no final newline": CLEAN.rstrip(),
    "a BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian UTF-16": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "a BOM inside quotes": CLEAN.replace("timestamp", '"\ufefftimestamp"'),
    "files joined with their BOMs": f"\ufeff{HEADER}{''.join(LINES[:80])}\ufeff{''.join(LINES[80:])}",
    "gzip": gzip.compress(CLEAN.encode()),
    "no units": NO_UNITS,
    "no spaces": CLEAN.replace(", ", ","),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "tabs": CLEAN.replace(", ", "\t"),
    "semicolons and decimal commas": CLEAN.replace(", ", ";").replace(".00 W", ",00 W"),
    "quoted, with thousands": re.sub(r"(\d+)(\d{3}) (MiB|MHz)", r'"\1,\2 \3"', CLEAN),
    "capitals": HEADER.upper() + "".join(LINES),
    "a title and blank rows": "GPU log for March\n\n" + CLEAN.replace("\n", "\n,,,\n", 9),
    "a trailing comma": HEADER + "".join(LINES).replace("\n", ",\n"),
    "an unnamed last column": HEADER + "".join(LINES).replace("\n", ", 7\n"),
    "a repeated header": HEADER + "".join(LINES[:80]) + HEADER + "".join(LINES[80:]),
    "trailing NULs": CLEAN + "\0" * 5000,
    "sorted by GPU": HEADER + "".join(sorted(LINES, key=lambda line: line.split(", ")[1])),
    "newest first": HEADER + "".join(reversed(LINES)),
    "ISO times": re.sub(STAMP, r"\1-\2-\3T\4Z", CLEAN),
    "day first with dots": re.sub(STAMP, r"\3.\2.\1 \4", CLEAN),
    "epoch seconds": re.sub(STAMP, lambda match: as_epoch(match, 1), CLEAN),
    "epoch microseconds": re.sub(STAMP, lambda match: as_epoch(match, 10**6), CLEAN),
    "no GPU column": re.sub(r"(?m)^([^,]*), \w+,", r"\1,", CLEAN),
}


@pytest.mark.parametrize("name", SAME_TABLE)
def test_it_gives_what_the_clean_file_gives(name, write):
    assert SAME_TABLE[name] != CLEAN
    assert analyze(write(SAME_TABLE[name], "saved")) == analyze(write(CLEAN))


def test_the_json_has_the_promised_shape(write):
    result = analyze(write(CLEAN))
    assert (result["samples"], result["skipped_lines"], result["xids"]) == (4 * 73, 0, [])
    last = {
        "utilization_pct": 99,
        "memory_used_mib": 46_000,
        "temperature_c": 58,
        "power_w": 512,
        "sm_clock_mhz": 1500,
    }
    assert result["gpus"][1] == {"node": "local", "index": 1, "uuid": None, "model": H100, "last": last}
    (incident,) = result["incidents"]
    assert (incident["started_at"], incident["resolved_at"]) == ("2026-03-02T09:00:00Z", None)
    assert (incident["workload"], incident["caused_by"], incident["gpus"][0]["index"]) == (None, None, 1)
    assert incident["wasted_usd"] == pytest.approx(4 * 0.2 * 0.21 * 6.88, rel=0.1)
    assert result["cost"]["total_usd"] == result["cost"]["busy_usd"] == pytest.approx(4 * 0.2 * 6.88)
    assert result["not_checked"] == {
        "xid": "a kernel log",
        "logged_fault": "a kernel log",
        "memory_errors": "ecc.errors.uncorrected.volatile.total or the like",
        "link_errors": "pcie.link.width.current or the like",
        "fabric_errors": "fabric.state or the like",
        "needs_recovery": "gpu_recovery_action",
        "gpus_unadvertised": "Kubernetes's state",
    }


@pytest.mark.parametrize(
    "cell", ["[N/A]", "N/A", "[Not Supported]", "[Unknown Error]", "-", "-1", "", "4294967295"]
)
def test_a_missing_value_is_null_and_never_zero(cell, write):
    result = analyze(write(CLEAN.replace("99 %", cell)))
    assert (result["skipped_lines"], result["gpus"][0]["last"]["utilization_pct"]) == (0, None)
    assert result["cost"]["unmeasured_usd"] == result["cost"]["total_usd"]
    assert result["not_checked"]["idle_holding"] == "utilization.gpu"


@pytest.mark.parametrize(
    "torn",
    [
        CLEAN + LINES[-1][:30],
        CLEAN + LINES[-1][:-7],
        HEADER + LINES[0][:20] + "".join(LINES),
        CLEAN.replace("2026/03/02", "2026/13/45", 1),
        CLEAN.replace("46000 MiB", "46000 W", 1),
        CLEAN.replace(H100, f'"{H100}', 1),
        HEADER
        + "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error\n"
        + "".join(LINES),
    ],
)
def test_a_torn_line_is_skipped_and_counted(torn, write):
    done = run("analyze", write(torn), "--json")
    result = json.loads(done.stdout)
    assert (result["skipped_lines"], len(result["gpus"]), alerts(result)) == (1, 4, [("throttling", [1])])
    assert re.search(r"skipped 1 line; line \d+", done.stderr)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        (b"\0" * 3_000_000, "empty"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        (b"PK\x03\x04" + bytes(99), "spreadsheet"),
        (b"\x1f\x8b" + b"broken" * 9, "can't be read"),
        ("Dear diary,\nnothing here.\n", "neither"),
        ("2026-03-02 09:00:01 INFO trainer: epoch one done\n", "no line from the kernel"),
        ("Hint: You are currently not seeing messages from other users.\n-- No entries --", "sudo"),
        ('{"a": 1, "b": 2}\n', "neither"),
        ("".join(LINES), "--columns"),
        (HEADER, "no rows"),
        ("index, utilization.gpu\n0, 5\n", "--interval"),
        (HEADER + "a, b\n" * 30 + LINES[0], "most lines don't fit"),
        (CLEAN.replace("[W]", "[hp]"), "'hp'"),
        (re.sub(STAMP, r"\2/\3/\1 \4", CLEAN), "day-first or month-first"),
        ("x" * (text_file.MAX_LINE_CHARS + 1), "longer than the limit"),
        (HEADER.strip() + ", more" * 600 + "\n", "limit of 512"),
        (HEADER + "".join(LINES[0].replace(", 0,", f", {n},") for n in range(200)), "limit of 128"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_cannot_be_read_gets_one_line(content, cause, write):
    line = refusal("analyze", write(CLEAN, "good.csv"), write(content, "bad.csv"))
    assert "bad.csv: " in line
    assert cause in line


def test_a_gzip_file_that_is_cut_short_is_read_to_its_last_row(write):
    done = run("analyze", write(gzip.compress(CLEAN.encode())[:-4]), "--json")
    assert json.loads(done.stdout)["samples"] == len(LINES)
    assert "the gzip stream is cut short" in done.stderr


def test_paths_and_flags_that_are_wrong_get_one_line(write, tmp_path):
    assert "No such file" in refusal("analyze", "nowhere.csv")
    assert "directory" in refusal("analyze", tmp_path)
    for flag, value in [
        ("--timezone", "Mars/Base"),
        ("--interval", 0),
        ("--price", "cheap"),
        ("--boot-time", "noon"),
    ]:
        assert flag in refusal("analyze", write(CLEAN), flag, value)


def test_too_many_rows_are_refused(write, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROWS", 100)
    assert "limit of 100 rows" in refusal("analyze", write(CLEAN))


def test_times_without_a_zone_follow_the_flag_through_the_clocks_going_back(write):
    clocks = [f"{hour:02}:{minute:02}" for hour in (1, 2, 2, 3) for minute in range(60)]
    table = "timestamp, index, utilization.gpu\n" + "".join(
        f"2026/10/25 {at}:00.000, 0, 50\n" for at in clocks
    )
    cost = analyze(write(table), "--timezone", "Europe/Paris")["cost"]
    assert cost["total_usd"] == cost["busy_usd"] == pytest.approx(239 / 60)


def test_reason_columns_name_the_cause(write):
    table = HEADER.strip() + ", clocks_throttle_reasons.hw_power_brake_slowdown\n"
    table += "".join(f"{line.strip()}, {'Active' if ', 1,' in line else 'Not Active'}\n" for line in LINES)
    assert analyze(write(table))["incidents"][0]["cause"] == "power brake"


def test_an_empty_workload_cell_is_unallocated_and_a_gap_is_unmeasured(write):
    scenario = Scenario(60, 2).set(gpus=[1], **IDLE, memory_used_mib=0).held_by(None, gpus=[1]).silent(20, 50)
    result = analyze(write(scenario.csv(workload=True)), "--price", 1)
    states = [result["cost"][f"{state}_usd"] for state in ("busy", "unallocated", "unmeasured", "total")]
    assert states == pytest.approx([0.5, 0.5, 1, 2])
    assert result["incidents"] == []


def test_hosts_that_follow_one_another_in_a_file_are_merged_by_time(write):
    table = "hostname, " + Scenario(1, 1).csv(workload=True).splitlines(keepends=True)[0]
    for host, load_pct in [("a", 99), ("b", 45), ("c", 99)]:
        lines = Scenario(15, 1).set(utilization_pct=load_pct).csv(workload=True).splitlines(keepends=True)[1:]
        table += "".join(f"{host}, {line}" for line in lines)
    (incident,) = analyze(write(table))["incidents"]
    assert (incident["kind"], incident["workload"], incident["gpus"][0]["node"]) == (
        "imbalance",
        "train",
        "b",
    )


def test_tables_with_no_hostname_are_nodes_unless_told_otherwise(write):
    halves = write(HEADER + "".join(LINES[:144]), "one.csv"), write(HEADER + "".join(LINES[144:]), "two.csv")
    assert {gpu["node"] for gpu in analyze(*halves)["gpus"]} == {"one", "two"}
    assert analyze(*halves, "--node", "local") == analyze(write(CLEAN))


UNNAMED_RUNS = {
    "a free GPU beside a job": (lambda s: s.set(gpus=[3], **IDLE, memory_used_mib=1200), []),
    "a forgotten notebook beside a job": (lambda s: s.set(gpus=[3], **IDLE), [("idle_holding", [3])]),
    "a lighter job beside it": (lambda s: s.set(gpus=[3], utilization_pct=35, memory_used_mib=9000), []),
    "a lighter job that starts later": (
        lambda s: s.set(gpus=[3], utilization_pct=35).set(0, 9, [3], **IDLE, memory_used_mib=0),
        [],
    ),
    "two jobs of about one size": (lambda s: s.set(gpus=[3], utilization_pct=35, memory_used_mib=42_000), []),
    "servers that preallocate alike": (
        lambda s: (
            s.set(gpus=[1], utilization_pct=30)
            .set(gpus=[2], utilization_pct=85)
            .set(gpus=[3], utilization_pct=60)
        ),
        [],
    ),
    "a slow rank 0 with more memory": (
        lambda s: s.set(gpus=[0], memory_used_mib=57_000, sm_clock_mhz=1500, power_w=520),
        [("throttling", [0])],
    ),
    "a starved rank": (lambda s: s.set(gpus=[3], utilization_pct=35), [("imbalance", [3])]),
    "a stage with less memory that pauses with the rest": (
        lambda s: s.set(gpus=[3], memory_used_mib=9000, sm_clock_mhz=1400, power_w=500).set(5, 6, **IDLE),
        [("throttling", [3])],
    ),
    "pauses, with no memory column": (
        lambda s: (
            s.set(gpus=[3], sm_clock_mhz=1400, power_w=500).set(8, 8.5, **IDLE).without("memory_used_mib")
        ),
        [("throttling", [3])],
    ),
    "a desktop's flicker": (
        lambda s: s.set(memory_used_mib=1200, utilization_pct=lambda m: 4 * (m % 1 < 0.1)),
        [],
    ),
}


@pytest.mark.parametrize("name", UNNAMED_RUNS)
def test_runs_are_worked_out_where_no_column_names_them(name, write):
    shape, expected = UNNAMED_RUNS[name]
    assert alerts(analyze(write(shape(Scenario(45)).csv()))) == expected


def test_names_stay_text_in_the_report(write):
    table = Scenario(35, 1).set(**IDLE).held_by("[red]x[/bold]\x1b[2J:smile:-1").csv(workload=True)
    assert "[red]x[/bold]\ufffd[2J:smile:" in run("analyze", write(table)).stdout


def test_fail_on_counts_that_severity_and_above(write):
    assert [
        run("analyze", write(CLEAN), "--fail-on", level).returncode
        for level in ("info", "warning", "critical")
    ] == [1, 1, 0]


def test_long_work_shows_progress_on_standard_error(write, monkeypatch):
    monkeypatch.setattr("warpvane.cli.shared.progress._QUIET_S", 0)
    done = run("analyze", write(CLEAN), "--json")
    assert re.search(r"Reading: \d+%\n.*: read timestamp.*\nJudging: \d+%", done.stderr)
    assert json.loads(done.stdout)["samples"] == len(LINES)


def test_rows_that_two_exports_share_count_once(write):
    overlapping = analyze(write(CLEAN + "".join(LINES[100:200])))
    assert overlapping == analyze(write(CLEAN)) | {"samples": len(LINES) + 100}
