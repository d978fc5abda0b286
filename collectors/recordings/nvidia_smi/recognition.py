"""Finds out whether a file has nvidia-smi's screen or `-q` text in it, among whatever else.

What `watch` draws with cursor movements can't be read, and `-q` text must keep its indentation.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from collectors.kernel.driver_messages import mentions_driver
from collectors.recordings.nvidia_smi.query import GPU_LINE, TITLE
from collectors.recordings.nvidia_smi.screen import BANNER, FIRST_LINE
from collectors.recordings.tables.unreadable_gpus import gpu_without_handle

# Far enough for nvidia-bug-report.log, which has its `nvidia-smi -q` near the end.
MAX_LINES_SEARCHED = 1_000_000
# nvidia-smi's own have under 100, and the rest is room for a log's prefix.
MAX_LINE_CHARS = 500
_REPORTS_OF_A_LOOP = 10

# pdsh puts the host before each line, and `srun -l` the task's number.
_LABEL = re.compile(r" *(?!(?i:info|debug|warning|error|stdout|stderr|output):)([\w.-]{1,253}): ")
# Other vendors' tools, and nvitop, copy nvidia-smi's layout.
_IMITATION = re.compile(r"\b(?!nvidia-)[a-z]{2,8}-smi\b|\bnvitop \d", re.IGNORECASE)


class SmiText(NamedTuple):
    """`has_report` is false where nvidia-smi says only that it has lost a GPU."""

    has_report: bool
    is_loop: bool
    names_host: bool
    in_kernel_log: bool


def split_label(line: str) -> tuple[str, str]:
    return (match[1], line[match.end() :]) if (match := _LABEL.match(line)) else ("", line)


def find_smi_text(lines: Iterable[tuple[int, str]]) -> SmiText | None:
    first_line, reports = "", Counter[str]()
    in_kernel_log = imitated = is_loop = False
    for number, line in lines:
        if number > MAX_LINES_SEARCHED or is_loop:
            break
        in_kernel_log = in_kernel_log or mentions_driver(line) or "NVIDIA bug report" in line
        if len(line) > MAX_LINE_CHARS or not ("|" in line or "SMI" in line or "GPU" in line or "gpu" in line):
            continue
        # No banner is needed, since an excerpt may have none.
        is_banner = TITLE in line or BANNER.search(line)
        imitated = not is_banner and (imitated or bool(_IMITATION.search(line)))
        if not imitated and (gpu := FIRST_LINE.search(line) or GPU_LINE.search(line)):
            reports[gpu["bus"]] += 1
            first_line, is_loop = first_line or line, reports[gpu["bus"]] >= _REPORTS_OF_A_LOOP
        elif (lost := gpu_without_handle(line)) and lost.id:
            first_line = first_line or line
    if not first_line:
        return None
    return SmiText(bool(reports), is_loop, bool(split_label(first_line)[0]), in_kernel_log)
