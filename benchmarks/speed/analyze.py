"""`warpvane analyze` on one 8-GPU node's nvidia-smi table, against only parsing it."""

import json
import subprocess
import sys
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.fleet import one_node
from benchmarks.speed.meters import show, show_targets
from schemas.clock import HOUR_MS, to_datetime
from schemas.events import Samples

_COLUMNS = {
    "temperature_c": "temperature.gpu",
    "sm_clock_mhz": "clocks.current.sm [MHz]",
    "power_w": "power.draw [W]",
    "utilization_pct": "utilization.gpu [%]",
    "memory_used_mib": "memory.used [MiB]",
}
# The simulator is slower than what is measured, so the same hours are repeated.
_SIMULATED_HOURS = 6
_PARSE = """
import csv, sys
rows = csv.reader(open(sys.argv[1]))
next(rows)
for row in rows:
    [float(cell) for cell in row[1:]]
"""
# A child's peak starts from its parent's size, so a small parent stands between.
_METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], stdout=open(sys.argv[1], "w"), check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def _write_table(path: Path, rows: int, interval_s: int) -> None:
    ticks = [
        (time_ms, event)
        for time_ms, message in one_node(_SIMULATED_HOURS, interval_s)
        if isinstance(event := message.event, Samples)
    ]
    width, columns = len(ticks[0][1].metrics), [ticks[0][1].metrics.index(name) for name in _COLUMNS]
    lines = (
        ", ".join(
            [
                f"{to_datetime(time_ms + lap * _SIMULATED_HOURS * HOUR_MS + gpu):%Y/%m/%d %H:%M:%S.%f}"[:-3],
                str(gpu),
                *(f"{event.values[gpu * width + column] or 0:g}" for column in columns),
            ]
        )
        for lap in count()
        for time_ms, event in ticks
        for gpu in range(len(event.gpus))
    )
    with path.open("w") as file:
        file.write(", ".join(["timestamp", "index", *_COLUMNS.values()]) + "\n")
        file.writelines(f"{line}\n" for line in islice(lines, rows))


def _python(output: Path, *arguments: object) -> tuple[float, float]:
    """Its CPU-seconds and peak MiB."""
    command: list[str | Path] = [sys.executable, "-c", _METER, output, sys.executable, *map(str, arguments)]
    used_s, peak_kib = subprocess.run(command, capture_output=True, check=True).stdout.split()
    return float(used_s), int(peak_kib) / 1024


def _measure(rows: int, interval_s: int) -> tuple[float, float, float]:
    """The CPU-seconds of parsing and of `analyze`, and the latter's peak MiB."""
    with TemporaryDirectory() as folder:
        table, output = Path(folder, "gpus.csv"), Path(folder, "output")
        _write_table(table, rows, interval_s)
        before_s, _ = _python(output, "-c", _PARSE, table)
        used_s, peak_mib = _python(output, "-m", "warpvane", "analyze", table, "--json")
        if (read := json.loads(output.read_text())["samples"]) != rows:
            raise RuntimeError(f"analyze read {read:,} of {rows:,} rows")
        after_s, _ = _python(output, "-c", _PARSE, table)
    return (before_s + after_s) / 2, used_s, peak_mib


def run(rows: int, days: int) -> None:
    cases = [(rows // 4, 1), (rows, 1), (days * 8 * 8640, 10)]
    quarter, whole, week = found = [_measure(*case) for case in cases]
    show(
        "analyze",
        ["Rows", "Interval, s", "csv and float, CPU-seconds", "analyze, CPU-seconds", "Peak MiB"],
        [
            (f"{size:,}", str(interval_s), f"{parse_s:.2f}", f"{used_s:.1f}", f"{peak_mib:.0f}")
            for (size, interval_s), (parse_s, used_s, peak_mib) in zip(cases, found, strict=True)
        ],
    )
    row_bytes = (whole[2] - quarter[2]) * 2**20 / (rows - rows // 4)
    show_targets(
        ("within 5 times csv and float", f"{whole[1] / whole[0]:.1f}", whole[1] <= 5 * whole[0]),
        (
            "memory that doesn't grow with the rows",
            f"{row_bytes:.0f} bytes a row",
            whole[2] <= 1.1 * quarter[2],
        ),
        (
            f"a week of a node in 30 s, so {days} days in {30 * days / 7:.0f}",
            f"{week[1]:.1f} s",
            week[1] < 30 * days / 7,
        ),
    )
