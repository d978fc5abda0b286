"""Explains a file that no reader knows, and says what to pass instead."""

import re
from collections import Counter
from contextlib import suppress

from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.cells import DELIMITERS, SPACES, is_missing, is_quantity, split, unit_in
from collectors.recordings.text_file import TextFile
from schemas.text import clean_name, counted

_AMD_COMMAND = "`amd-smi monitor --watch 10 > gpus.txt`"
HOW_TO_RECORD = (
    "record with `nvidia-smi --query-gpu=timestamp,index,name,utilization.gpu,utilization.memory,"
    "memory.used,memory.total,temperature.gpu,power.draw,clocks.sm --format=csv -l 10 -f gpus.csv`, "
    f"on AMD's GPUs with {_AMD_COMMAND}, or for other GPUs write a CSV table with some of those titles"
)
SMI_FAILURE = re.compile(
    r"NVIDIA-SMI has failed|No devices were found|Failed to initialize NVML(?:: [\w /]{1,40})?"
)
_KERNEL_LOG = "`sudo dmesg -T | warpvane analyze -`"
_HELP = "NVIDIA System Management Interface -- v"
_KNOWN_BY = {
    _HELP: f"this has nvidia-smi's help, and no readings that can be told from it; {HOW_TO_RECORD}",
    r"ROCm System Management Interface|\| AMD-SMI \d": "of AMD's tools, this screen is not read; "
    f"record with {_AMD_COMMAND}, or add --csv to rocm-smi",
    r'"resultType" ?: ?"(?:matrix|vector)"': "this is an answer of Prometheus's API; pass --prometheus URL",
    r'(?mi)^"?time"?[,;]"?(?:gpu )?\d+"?(?:[,;]|$)': "its titles name GPUs but no metric; "
    "in Grafana, clear the legend's format before you export",
    r"\A\s*<\?xml": "this is XML, but not from `nvidia-smi -q -x`",
    r"(?m)^# TYPE \w+ (?:gauge|counter)": "no dcgm-exporter metric is near its top, nor one of AMD's; "
    f"keep only the lines that have `DCGM_` or `gpu_id=`, or if none has, {HOW_TO_RECORD}",
}
_TIME = re.compile(r"\d:\d\d:\d\d|\b1\d{9}")


def has_smi_help(file: TextFile) -> bool:
    """Whether the file has nvidia-smi's help, whose lists of fields pass for a table's header."""
    return any(line.startswith(_HELP) for _, line in file.head)


def table_width(file: TextFile) -> int | None:
    """How many cells most of its lines have, if those lines are rows of numbers."""
    lines = [line for _, line in file.head if line[0] != "#"]
    for delimiter in DELIMITERS + SPACES:
        widths = Counter[int]()
        for line in lines:
            with suppress(ValueError):
                cells = [cell.strip() for cell in split(line, delimiter)]
                # Any sentence is words with spaces between them, and may have some numbers.
                least = 0.75 * sum(not is_missing(cell) for cell in cells) if delimiter == SPACES else 1
                if delimiter in line or delimiter == SPACES:
                    widths[len(cells)] += sum(map(_is_reading, cells)) >= max(least, 1)
        for width, count in widths.most_common(1):
            if count > len(lines) / 2:
                return width
    return None


def _is_reading(cell: str) -> bool:
    return is_quantity(cell) and (cell[-1].isdigit() or unit_in(cell) is not None)


def why_unknown(file: TextFile, options: ReadOptions) -> str:
    lines = [line for _, line in file.head]
    text = file.head_text
    if known := next((what for pattern, what in _KNOWN_BY.items() if re.search(pattern, text)), None):
        return known
    if width := table_width(file):
        return _how_to_name_columns(width, options, has_times=bool(_TIME.search(lines[-1])))
    if failure := SMI_FAILURE.search(text):
        cause = f"nvidia-smi gave no readings here, only {clean_name(failure[0])!r}"
        return f"{cause}; the kernel may say why, so run {_KERNEL_LOG} on that node"
    if (
        sum(bool(re.search(r"\d\d:\d\d:\d\d\S* .*[A-Za-z]{4} [a-z]{2}", line)) for line in lines)
        > len(lines) / 2
    ):
        cause = "this log has no line from the kernel and no report from nvidia-smi"
        return f"{cause}; run {_KERNEL_LOG}, or {HOW_TO_RECORD}"
    what = (
        file.first_skip
        or "this is neither a table of GPU readings, a report from nvidia-smi nor a kernel log"
    )
    return f"{what}; {HOW_TO_RECORD}"


def _how_to_name_columns(width: int, options: ReadOptions, *, has_times: bool) -> str:
    if width < len(options.columns):
        return f"its rows have fewer cells than the {len(options.columns)} that --columns names"
    if has_times:
        example = "--columns timestamp,index,utilization.gpu"
    else:
        example = "--interval 1 --columns index,utilization.gpu"
    return (
        f"no header names a GPU metric; if these are GPU readings, name its {counted(width, 'column')} "
        f"in order, as in {example}. If not, {HOW_TO_RECORD}"
    )
