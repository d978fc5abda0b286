"""What other processes have used, from Linux's /proc, and the tables that show it."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path


def cpu_s(pid: int) -> float:
    """User and system time, with that of its children, living or ended."""
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    seconds = ticks / os.sysconf("SC_CLK_TCK")
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            seconds += sum(cpu_s(int(child)) for child in (task / "children").read_text().split())
    return seconds


def memory_mib(pid: int) -> float:
    """The most that it has had resident."""
    found = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[0]) / 1024


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n## {title}\n")
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)
