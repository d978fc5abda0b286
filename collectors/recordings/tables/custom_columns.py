"""Works out a column's meaning from the words and the unit in its name.

Every word must be known, so that `cpu_temp` or `peak_memory` is ignored and not taken for the GPU's.
"""

import re
from functools import lru_cache

from collectors.recordings.tables.fields import Meaning
from collectors.recordings.tables.units import UNITS, Unit, unit_kind

# Each idea's spellings. Those of "" add nothing to a name.
_SPELLINGS = {
    "": "nvidia nv smi nvml dcgm fi dev prof current curr cur now instant inst avg average mean value "
    "reading of in per the deg degrees stats metrics cycle",
    "gpu": "gpu gpus device card cuda",
    "util": "util utils utl utilization utilisation utilized load busy duty",
    "active": "active activity act",
    "usage": "usage use",
    "used": "used occupied consumed",
    "allocated": "allocated alloc",
    "free": "free avail available",
    "total": "total tot",
    "capacity": "capacity size",
    "memory": "memory mem",
    "vram": "vram fb framebuffer gmem hbm",
    "dram": "dram",
    "copy": "copy controller ctrl bandwidth bw io",
    "temp": "temp temps temperature tmp",
    "thermal": "thermal therm",
    "margin": "margin headroom tlimit",
    "slowdown": "slowdown",
    "threshold": "threshold thresh",
    "power": "power pwr pow wattage",
    "draw": "draw drawn consumption board",
    "limit": "limit lim cap",
    "enforced": "enforced",
    "mgmt": "mgmt management",
    "energy": "energy",
    "clock": "clock clocks clk sclk pclk freq frequency",
    "mclk": "mclk",
    "speed": "speed rate",
    "sm": "sm",
    "core": "core graphics graphic gr gfx compute edge",
    "engine": "engine",
    "tensor": "tensor",
    "pipe": "pipe",
    "max": "max maximum",
    "throttle": "throttle throttling throttled capped",
    "reason": "reason reasons mask bitmask bits flags event events hex",
    "sw": "sw",
    "hw": "hw",
    "brake": "brake",
    "pcie": "pcie pci",
    "nvlink": "nvlink nvl",
    "link": "link",
    "width": "width lanes",
    "gen": "gen generation",
    "tx": "tx sent transmit",
    "rx": "rx recv received receive",
    "traffic": "throughput traffic",
    "replay": "replay replays",
    "crc": "crc flit",
    "data": "data",
    "recovery": "recovery recoveries",
    "count": "count counter cnt num",
    "errors": "errors error errs err",
    "ecc": "ecc",
    "corrected": "corrected correctable corr sbe ce single",
    "uncorrected": "uncorrected uncorrectable uncorr dbe ue double",
    "bit": "bit",
    "volatile": "volatile vol",
    "aggregate": "aggregate agg",
    "remap": "remap remaps remapped remapping",
    "row": "row rows",
    "retired": "retired retirement retirements",
    "page": "page pages",
    "pending": "pending",
    "failed": "failed failure fail",
    "time": "time timestamp datetime date ts t stamp",
    "when": "utc iso local unix wall sample sampled collected recorded created logged at",
    "epoch": "epoch",
    "elapsed": "elapsed rel relative offset uptime monotonic mono runtime",
    "id": "id idx index number no minor",
    "entity": "entity rank",
    "uuid": "uuid",
    "bus": "bus bdf",
    "host": "host hostname node server machine",
    "instance": "instance",
    "name": "name",
    "model": "model type product",
    "job": "job workload pod",
    "scheduler": "slurm hpc exported",
    "namespace": "namespace",
}
_IDEAS = {word: idea for idea, words in _SPELLINGS.items() for word in words.split()}
# A unit says what is measured, so `gpu_w` needs no other word.
_IMPLIED = {"w": "power", "c": "temp", "mhz": "clock", "j": "energy", "pct": "pct"}

# A field, the ideas that its name must have, and those that it may have. The earlier rule wins.
_RULES = (
    ("time", "time", "when epoch clock"),
    ("time", "when|epoch", "when epoch"),
    ("time", "elapsed", "time when"),
    ("host", "host", "name id"),
    ("host", "instance", "name id"),
    ("uuid", "uuid", ""),
    ("pci", "bus", "pcie id"),
    ("index", "gpu|entity id", ""),
    ("model", "gpu model|name", "name"),
    ("model", "model", "name"),
    ("workload", "job scheduler", "name id"),
    ("workload", "job", "name id"),
    ("namespace", "namespace scheduler", ""),
    ("engine_activity_pct", "engine active|util", "core"),
    ("engine_activity_pct", "core active", ""),
    ("sm_activity_pct", "sm active", ""),
    ("tensor_activity_pct", "tensor", "active util usage pipe core"),
    ("dram_activity_pct", "dram active|util", "copy"),
    ("utilization_pct", "util", "core speed"),
    ("utilization_pct", "gpu usage|pct", "core usage"),
    ("utilization_pct", "sm|core util|usage|pct", "util usage"),
    ("utilization_pct", "usage", ""),
    ("memory_activity_pct", "memory util|active|copy", "util copy"),
    ("memory_used_mib", "memory|vram used|usage", "memory vram"),
    ("memory_free_mib", "memory|vram free", "memory vram"),
    ("memory_total_mib", "memory|vram total|capacity", "memory vram capacity"),
    ("memory_used_mib", "memory|vram", "memory vram"),
    ("memory_used_mib", "memory|vram allocated", "memory vram"),
    ("memory_used_mib", "used size", ""),
    ("memory_free_mib", "free size", ""),
    ("memory_total_mib", "total size", ""),
    ("memory_used_pct", "memory|vram pct", "memory vram used usage"),
    ("memory_used_pct", "vram util", ""),
    ("temperature_c", "temp", "core"),
    ("memory_temperature_c", "temp memory|vram", "memory vram"),
    ("temperature_margin_c", "margin", "temp thermal limit"),
    ("slowdown_temperature_c", "temp slowdown", "threshold limit"),
    ("power_w", "power", "draw usage used"),
    ("power_limit_w", "power limit enforced", ""),
    ("requested_power_limit_w", "power limit", "mgmt"),
    ("energy_j", "energy", "total draw used"),
    ("sm_clock_mhz", "clock sm", "speed"),
    ("sm_clock_mhz", "clock core", "speed"),
    ("sm_clock_mhz", "clock", "speed"),
    ("max_sm_clock_mhz", "clock max", "sm core speed"),
    ("memory_clock_mhz", "clock memory|vram", "speed"),
    ("memory_clock_mhz", "mclk", "clock"),
    ("clock_reasons", "throttle|clock reason", "throttle clock active"),
    ("clock_reasons", "throttle", "clock active"),
    ("reason_sw_power_cap", "sw|throttle power", "sw limit throttle reason clock active"),
    ("reason_hw_power_brake_slowdown", "brake", "hw power slowdown throttle reason clock active"),
    ("reason_hw_thermal_slowdown", "hw thermal", "slowdown throttle reason clock active"),
    (
        "reason_sw_thermal_slowdown",
        "thermal sw|slowdown|throttle",
        "sw slowdown throttle reason clock active",
    ),
    ("reason_hw_slowdown", "hw slowdown", "throttle reason clock active"),
    ("pcie_width", "pcie|link width", "pcie link"),
    ("max_pcie_width", "pcie|link width max", "pcie link"),
    ("pcie_generation", "pcie|link gen", "pcie link"),
    ("pcie_replays", "pcie replay", "count errors total"),
    ("pcie_replays", "pcie errors", "count errors total"),
    *(
        (f"{bus}_{way}_mib_s", f"{bus} {way}", "traffic copy speed total data")
        for bus in ("pcie", "nvlink")
        for way in ("tx", "rx")
    ),
    ("nvlink_mib_s", "nvlink traffic|copy", "total"),
    ("nvlink_crc_errors", "nvlink crc", "count errors total"),
    ("nvlink_crc_errors", "nvlink errors", "count errors total"),
    ("nvlink_data_crc_errors", "nvlink crc data", "count errors total"),
    ("nvlink_replays", "nvlink replay", "count errors total"),
    ("nvlink_recoveries", "nvlink recovery", "count errors total"),
    *(
        rule
        for kind in ("corrected", "uncorrected")
        for rule in (
            (f"remapped_rows_{kind}", f"remap {kind}", "row count errors total"),
            (f"ecc_{kind}", f"ecc|errors|volatile {kind}", "ecc count errors total volatile bit"),
            (f"ecc_aggregate_{kind}", f"aggregate {kind}", "ecc count errors total bit"),
        )
    ),
    ("remap_pending", "remap pending", "row"),
    ("remap_failed", "remap failed", "row"),
    ("retirement_pending", "retired pending", "page"),
    # Only its cells can say what a column called `gpu` or `id` holds.
    ("index", "gpu|entity|id", "when"),
)
_FIRST_RANK = 100
_PER_SECOND = re.compile(r"(?<![a-z])([kmg]i?b|bytes|b)[ _]?(?:/|_|per[ _])(?:s|sec|second)\b")
_CHUNK = re.compile(r"[^\W_]+(?:/s)?|%|℃")


def work_out(title: str, cell_unit: Unit | None = None) -> Meaning | None:
    """
    >>> [work_out(title)[:2] for title in ("gpuTempC", "VRAM used (GB)", "pcie_rx_kb_s")]
    [('temperature_c', '°C'), ('memory_used_mib', 'GiB'), ('pcie_rx_mib_s', 'KiB/s')]
    >>> work_out("cpu_util"), work_out("power_pct")
    (None, None)
    """
    if not (words := words_of(title)) or (len(title.strip()) <= 4 and all(word in UNITS for word in words)):
        return None
    units = [UNITS[word] for word in words if word not in _IDEAS]
    if len(set(units)) > 1:
        return None
    unit = units[0] if units else cell_unit
    kind = unit.kind if unit else ""
    ideas = {_IDEAS.get(word, "") for word in words} | {_IMPLIED.get(kind, "")}
    ideas |= {"size"} if kind == "mib" else {"elapsed"} if kind == "ms" and not ideas - {""} else set()
    for number, (field, needed, allowed) in enumerate(_RULES):
        choices = [set(choice.split("|")) for choice in needed.split()]
        spare = ideas.difference(*choices, allowed.split(), ("", "gpu", "pct", "size"))
        if spare or not all(ideas & choice for choice in choices):
            continue
        own_kind = "ms" if field == "time" else unit_kind(field)
        # Tools differ a thousandfold in these, and the readings don't tell which it is.
        if kind == own_kind or (not kind and own_kind not in ("mib_s", "j")):
            return Meaning(
                field, unit.name if unit else "", _FIRST_RANK * (1 + (not names_gpu(title))) + number, True
            )
    return None


def _with_plain_units(title: str) -> str:
    title = re.sub(r"[\[(]0(?:-|\.\.)1[\])]", " ratio", re.sub(r"[\[(]0(?:-|\.\.)100[\])]", " %", title))
    return _PER_SECOND.sub(r"\1/s", title)


def names_a_span(title: str) -> bool:
    """Whether small numbers under this title are times. Under `sample` or `epoch` they are counts."""
    return any(_IDEAS.get(word) in ("time", "elapsed") or word in UNITS for word in words_of(title))


def names_gpu(title: str) -> bool:
    return any(_IDEAS.get(word) in ("gpu", "vram", "sm") for word in words_of(title))


@lru_cache(maxsize=4096)
def words_of(title: str) -> tuple[str, ...]:
    """Nothing, if any part of the name is unknown."""
    words: list[str] = []
    for chunk in _CHUNK.findall(_with_plain_units(title.lower())) if len(title) <= 100 else ():
        if not (parts := _take_apart(chunk)):
            return ()
        words += parts
    return tuple(words)


@lru_cache(maxsize=4096)
def _take_apart(chunk: str) -> tuple[str, ...]:
    """Words that were run together. Only the last can be one letter, or most anything would come apart."""
    if chunk in _IDEAS or chunk in UNITS:
        return (chunk,)
    for end in range(len(chunk) - 1, 1, -1):
        if chunk[:end] in _IDEAS and (rest := _take_apart(chunk[end:])):
            return chunk[:end], *rest
    return ()
