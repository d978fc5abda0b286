"""`warpvane analyze` on a node's table and on a fleet's past in Prometheus, against only parsing them."""

import json
import subprocess
import sys
import time
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.fleet import FIELDS, one_node
from benchmarks.speed.meters import show
from benchmarks.speed.stored_fleet import STEP_S, store_fleet
from schemas.clock import HOUR_MS, to_datetime
from schemas.events import Samples
from tests.support.prometheus import PASSWORD, USER, prometheus_on
from tests.support.services import scratch_folder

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
# It asks for as many steps at once as `analyze` does for a fleet of a few hundred GPUs.
_FETCH = """
import httpx, json, sys
url, user, password, since_s, until_s, step_s, *names = sys.argv[1:]
steps_s, points = range(int(since_s), int(until_s) + 1, int(step_s)), 0
with httpx.Client(base_url=url, auth=(user, password), timeout=150) as client:
    for first in range(0, len(steps_s), 720):
        some_s = steps_s[first : first + 720]
        for name in names:
            query = f"last_over_time({name}[{step_s}s])"
            asked = {"query": query, "start": some_s[0], "end": some_s[-1], "step": step_s}
            answer = client.get("/api/v1/query_range", params=asked).content
            for series in json.loads(answer)["data"]["result"]:
                points += len([float(value) for _, value in series["values"]])
print(points)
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
    found = [_measure(*case) for case in cases]
    show(
        "analyze on a table",
        ["Rows", "Interval, s", "csv and float, CPU-seconds", "analyze, CPU-seconds", "Ratio", "Peak MiB"],
        [
            (
                f"{size:,}",
                str(interval_s),
                f"{parse_s:.2f}",
                f"{used_s:.1f}",
                f"{used_s / parse_s:.1f}",
                f"{peak_mib:.0f}",
            )
            for (size, interval_s), (parse_s, used_s, peak_mib) in zip(cases, found, strict=True)
        ],
    )


def _timed(output: Path, *arguments: object) -> tuple[float, float, float]:
    """Its CPU-seconds, its peak MiB, and the seconds that it took, with Prometheus's work."""
    started_s = time.monotonic()
    return *_python(output, *arguments), time.monotonic() - started_s


def run_on_prometheus(gpus: int, hours: int) -> None:
    with scratch_folder() as folder:
        since_ms, until_ms = store_fleet(folder, gpus, hours)
        output, password = folder / "output", folder / "password"
        password.write_text(PASSWORD)
        # Otherwise it would spend the run on merging its blocks.
        with prometheus_on(folder, "--storage.tsdb.max-block-duration=2h") as url:
            steps = since_ms // 1000, until_ms // 1000, STEP_S
            fetched = _timed(output, "-c", _FETCH, url, USER, PASSWORD, *steps, *FIELDS.values())
            points = int(output.read_text())
            source = "--prometheus", url, "--user", USER, "--password-file", password
            period = (
                "--since",
                to_datetime(since_ms).isoformat(),
                "--until",
                to_datetime(until_ms).isoformat(),
            )
            analyzed = _timed(output, "-m", "warpvane", "analyze", *source, *period, "--json")
        if (read := len(json.loads(output.read_text())["gpus"])) < gpus:
            raise RuntimeError(f"analyze read {read:,} of {gpus:,} GPUs")
    show(
        f"analyze --prometheus on {hours} h of {gpus:,} GPUs, which are {points:,} values",
        ["Program", "CPU-seconds", "Ratio", "Peak MiB", "Seconds in all"],
        [
            (name, f"{used_s:.1f}", f"{used_s / fetched[0]:.2f}", f"{peak_mib:.0f}", f"{took_s:.0f}")
            for name, (used_s, peak_mib, took_s) in {"json and float": fetched, "analyze": analyzed}.items()
        ],
    )
