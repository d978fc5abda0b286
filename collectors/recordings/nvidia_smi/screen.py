"""The table that plain `nvidia-smi` shows, which has two or three lines for each GPU."""

import re
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from collectors.kernel.driver_messages import pci_address
from collectors.recordings.tables.cells import is_missing
from collectors.recordings.tables.columns import Column
from collectors.recordings.tables.fields import Meaning
from collectors.recordings.tables.readings import Readings
from collectors.recordings.tables.unreadable_gpus import fault_in
from schemas.events import HELD_MIB, GpuInfo
from schemas.text import clean_name

BANNER = re.compile(r"NVIDIA-SMI \d{3}\.\d")
# No pattern is tied to the start of a line, where a log may have put its own prefix.
FIRST_LINE = re.compile(
    r"\| *(?P<index>\d{1,3}) (?P<name>[^|]{1,60})\| *(?P<bus>\w{4,8}:\w\w:\w\w\.\w)[^|]*\|(?P<ecc>[^|]*)\|"
)
SECOND_LINE = re.compile(
    r"\| *(\S+) +(\S+) +(\S+) +(N/A|[^\s/|]+) */ *(N/A|[^\s/|]+) *\|([^|]*)\| *([^\s|]+)[^|]*\|"
)
_PROCESS = re.compile(
    r"\| +(?P<index>\d{1,3}) +(?:(?:N/A|\d+) +){0,2}\d+ +(?P<type>[CGMO](?:\+[CGMO])*) "
    r"(?:.* (?P<mib>\d{1,7})MiB *\|)?"
)
_MEMORY = re.compile(r" *(\S+) */ +(\S+) *| *(\d+MiB)/(\d+MiB) *")
# Persistence mode, or on Windows the driver model.
_MODE = re.compile(r"\s*(?<![^\s.])(?:On|Off|N/A|ERR!|WDDM|TCC|MCDM)\s*$")
# These come in two sizes at two prices, and the size is in the part of the name that is cut off.
_TWO_SIZES = re.compile(r"\b[AV]100\b")
_CUT = "..."
_FIELDS = (
    "temperature_c",
    "power_w",
    "power_limit_w",
    "memory_used_mib",
    "memory_total_mib",
    "utilization_pct",
    "ecc_uncorrected",
)


class Heading(NamedTuple):
    """What a GPU's first line says."""

    info: GpuInfo
    name: str
    ecc: str


class Row(NamedTuple):
    cells: tuple[str, ...]
    fault: int | None
    # The titles of the cells that say `ERR!`.
    failed: list[str]

    @property
    def memory_total(self) -> str:
        return self.cells[_FIELDS.index("memory_total_mib")]


class Process(NamedTuple):
    gpu_index: int
    is_graphics: bool
    memory_mib: int


def read_process(line: str) -> Process | None:
    match = _PROCESS.search(line)
    return Process(int(match["index"]), match["type"] == "G", int(match["mib"] or 0)) if match else None


def without_desktop(values: list[float], processes: list[Process]) -> list[float]:
    """Where a desktop alone uses enough memory to pass for a job, its memory is left out.

    The rest stays, since it may be that of a job which a container or WSL doesn't list.
    """
    at = _FIELDS.index("memory_used_mib")
    if values[at] > HELD_MIB and all(each.is_graphics for each in processes):
        rest_mib = max(values[at] - sum(each.memory_mib for each in processes), 0)
        return [*values[:at], rest_mib, *values[at + 1 :]]
    return values


def screen_readings() -> Readings:
    return Readings([Column(at, field, Meaning(field)) for at, field in enumerate(_FIELDS)], ",")


@lru_cache(maxsize=4096)
def read_heading(line: str) -> Heading | None:
    if not (match := FIRST_LINE.search(line)):
        return None
    index, pci = int(match["index"]), pci_address(match["bus"])
    name = clean_name(_MODE.sub("", match["name"]).strip())
    return Heading(GpuInfo(pci or str(index), index, pci=pci), name, match["ecc"].strip())


def read_row(heading: Heading, second: str, third: str) -> Row:
    """`third` is whichever line came next, since drivers before 450 print only two."""
    if not (match := SECOND_LINE.search(second)):
        raise ValueError(f"the row of GPU {heading.info.index} has no second line")
    fan, temperature, state, power, limit, memory, utilization = match.groups()
    # A GPU that shares the host's memory says `Not Supported`.
    used, total = filter(None, sizes.groups()) if (sizes := _MEMORY.fullmatch(memory)) else ("", "")
    # In place of a count there may be `Off`, or `On` under MIG.
    ecc = heading.ecc if heading.ecc.isdecimal() else ""
    cells = temperature, power, limit, used, total, utilization, ecc
    if "ERR!" not in f"{heading.name}{heading.ecc}{second}{third}":
        return Row(cells, None, [])
    shown = {
        "Name": heading.name,
        "Fan": fan,
        "Temp": temperature,
        "Perf": state,
        "Pwr": power if power == "ERR!" else limit,
        "Memory-Usage": memory,
        "GPU-Util": utilization,
        "ECC": heading.ecc,
        "MIG M.": third if re.search(r"\| +\| +\| *ERR!", third) else "",
    }
    failed = [title for title, cell in shown.items() if "ERR!" in cell]
    return Row(cells, fault_in(["ERR!"] * len(failed), vital=(utilization, power)), failed)


def model_of(name: str, memory_total: str, given: str | None) -> str | None:
    """`given` is the user's word, which is better than part of a name.

    >>> model_of("NVIDIA A100-SXM...", "81251MiB", None), model_of("NVIDIA GeForce ...", "", "RTX 3090")
    ('NVIDIA A100-SXM... 80GB', 'RTX 3090')
    """
    if is_missing(name):
        return given
    if not name.endswith(_CUT):
        return name
    if _TWO_SIZES.search(name) and (size := re.fullmatch(r"(\d{1,7})MiB", memory_total)):
        name = f"{name} {ceil(int(size[1]) / 1024)}GB"
    return given or name
