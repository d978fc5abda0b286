"""The titles of `rocm-smi --csv` and `amd-smi monitor`. In other tables, some would mean something else."""

import re
from collections.abc import Sequence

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
_ONLY_IN_AMD_SMI = re.compile(r"gfx(?:%|_util|_clk|_clock)?|xcp|mem_t|hotspot_temperature|single_ecc")
_ONLY_IN_ROCM_SMI = re.compile(
    r"gpu_use_%|temperature_sensor_\w+|\w+_graphics_package_power_w|vram_total_\w+_b"
)


def _key(title: str) -> str:
    return re.sub(r"[ ():]+", "_", title[:200].lower()).strip("_")


def is_amd_table(titles: Sequence[str]) -> bool:
    keys = list(map(_key, titles))
    return ("gpu" in keys and any(map(_ONLY_IN_AMD_SMI.fullmatch, keys))) or (
        "device" in keys and any(map(_ONLY_IN_ROCM_SMI.fullmatch, keys))
    )


def amd_meaning(title: str) -> Meaning | None:
    return _MEANINGS.get(_key(title))
