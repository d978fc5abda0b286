"""The titles of `rocm-smi --csv` and of amd-smi's tables. In other tables, some would mean something else."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from collectors.recordings.tables.fields import Meaning
from schemas.metrics import SOURCE_FIELDS

# The number of a row's partition within its GPU.
PARTITION_TITLE = "xcp"
_MEANINGS = {
    **dict.fromkeys(("gpu", "device"), Meaning("index")),
    "card_series": Meaning("model"),
    "card_model": Meaning("model", rank=1),
    "pci_bus": Meaning("pci"),
    **{
        # amd-smi's CSV has no units, and its memory is in MB or in GB.
        title: Meaning(name, "B" if title.endswith("_b") else "", rank, title in ("vram_used", "vram_total"))
        for name, each in SOURCE_FIELDS.items()
        for rank, title in enumerate(each.amd_smi.split())
    },
}
_ONLY_IN_AMD_SMI = re.compile(
    r"gfx(?:%|_util|_activity|(?:_0)?_clk|_clock)?|xcp|mem_t|hotspot_temperature|single_ecc|gfx_voltage"
)
# Anyone might use these words, but hardly in capitals and side by side.
_AMD_SMI_PAIRS = {("GPU_TEMP", "MEM_TEMP"), ("VRAM_USED", "VRAM_TOTAL")}
_ONLY_IN_ROCM_SMI = re.compile(
    r"gpu_use_%|temperature_sensor_\w+|\w+_graphics_package_power_w|vram_total_\w+_b"
)


def _key(title: str) -> str:
    return re.sub(r"[ ():]+", "_", unicodedata.normalize("NFKC", title[:200]).lower()).strip("_")


def is_amd_table(titles: Sequence[str]) -> bool:
    keys = list(map(_key, titles))
    is_amd_smis = any(map(_ONLY_IN_AMD_SMI.fullmatch, keys)) or not _AMD_SMI_PAIRS.isdisjoint(
        pairwise(titles)
    )
    return ("gpu" in keys and is_amd_smis) or (
        "device" in keys and any(map(_ONLY_IN_ROCM_SMI.fullmatch, keys))
    )


def amd_meaning(title: str, titles: Sequence[str]) -> Meaning | None:
    key = _key(title)
    # In `amd-smi metric` this title is a temperature, and in `amd-smi monitor` an activity.
    return _MEANINGS.get("mem_t" if key == "mem" and "hotspot" in map(_key, titles) else key)
