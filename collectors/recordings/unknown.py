"""Says what a file is, when no reader knows it, and what to pass instead."""

import re

from collectors.recordings.cells import DELIMITERS
from collectors.recordings.options import ReadOptions
from collectors.recordings.text_file import TextFile

_RECORD = "record with `nvidia-smi --query-gpu=... --format=csv -l 10`, or `nvidia-smi -q -x -l 10`"
_HELP = "NVIDIA System Management Interface -- v"
_KNOWN_BY = {
    _HELP: "this has nvidia-smi's help, perhaps among other outputs; save each recording to its own file",
    r"=+NVSMI LOG=+|\| NVIDIA-SMI \d": f"this is nvidia-smi's display for people; {_RECORD}",
    r'"resultType" ?: ?"(?:matrix|vector)"': "this is an answer of Prometheus's API; pass --prometheus URL",
    r'(?mi)^"?time"?[,;]"?(?:gpu )?\d+"?(?:[,;]|$)': "its titles name GPUs but no metric; "
    "in Grafana, clear the legend's format before you export",
    r"\A\s*<\?xml": "this is XML, but not from `nvidia-smi -q -x`",
    r"(?m)^# TYPE \w+ (?:gauge|counter)": "no dcgm-exporter metric is near its top; try `grep DCGM_`",
}


def has_smi_help(file: TextFile) -> bool:
    """Its lists of fields pass for a table's header."""
    return any(line.startswith(_HELP) for _, line in file.head)


def why_unknown(file: TextFile, options: ReadOptions) -> str:
    lines = [line for _, line in file.head]
    text = "".join(lines)
    if known := next((what for pattern, what in _KNOWN_BY.items() if re.search(pattern, text)), None):
        return known
    if (
        sum(bool(re.search(r"\d\d:\d\d:\d\d\S* .*[A-Za-z]{4} [a-z]{2}", line)) for line in lines)
        > len(lines) / 2
    ):
        return "this log has no line from the kernel, so it can't show Xids"
    tabular = any(
        sum(mark in line and bool(re.search(r"\d", line)) for line in lines) >= len(lines) / 2
        for mark in DELIMITERS
    )
    if options.columns and tabular:
        return f"its rows have fewer cells than the {len(options.columns)} that --columns names"
    if tabular and not re.search(r"^\s*[\[<]|{", lines[0]):
        return "no header names a GPU metric; pass the names, as in --columns timestamp,utilization.gpu"
    return "this is neither a table of GPU readings, a kernel log nor a collector's output"
