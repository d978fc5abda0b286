"""Looks up a GPU model's limits in the table of vendors, however its name is spelt."""

import re
from collections.abc import Iterable
from functools import lru_cache
from math import nan
from typing import Any

from schemas.events import Process
from schemas.text import clean_name
from schemas.vendors import AMD, GpuModel, vendor_of

# AMD's exporter gives a board's part number or its PCI device id, unless it is set to give the name too.
_AMD_PARTS = {
    **dict.fromkeys(("102-g30211", "102-g30212", "102-g30213"), "AMD Instinct MI300X OAM"),
    "0x740f": "AMD Instinct MI210",
    "0x74a1": "AMD Instinct MI300X",
    "0x74b5": "AMD Instinct MI300X VF",
    "0x74a5": "AMD Instinct MI325X",
    "0x75a0": "AMD Instinct MI350X",
    "0x75a3": "AMD Instinct MI355X",
}
UNNAMED_AMD_MODEL = "AMD GPU"


@lru_cache(maxsize=256)
def _row(model: str | None) -> GpuModel:
    name, rows = re.sub("[-_]", " ", model or "").upper(), vendor_of(model).models
    return next((row for words, row in rows.items() if re.search(rf"\b{words}\b", name)), GpuModel())


def power_limit_w(model: str | None) -> float:
    """For sources that don't give the limit, as dcgm-exporter by default doesn't.

    >>> power_limit_w("NVIDIA A100-SXM4-80GB"), power_limit_w("Unheard Of 9000")
    (400, nan)
    """
    return _row(model).power_limit_w


def assumed_power_limit_w(model: str) -> float:
    """The limit at which a model's low clock is routine, whether or not a source reports that limit."""
    return _row(model).power_limit_w if _row(model).sags_at_limit else nan


def amd_model(name: str | None) -> str:
    """A name by which the table of vendors knows the GPU to be AMD's, from whatever AMD's tools call it.

    >>> amd_model("102-G30211-0C"), amd_model("MI355X"), amd_model("0x1234"), amd_model(None)
    ('AMD Instinct MI300X OAM', 'MI355X', 'AMD 0x1234', 'AMD GPU')
    """
    if not name or vendor_of(name) is AMD:
        return name or UNNAMED_AMD_MODEL
    return _AMD_PARTS.get(name.lower().rsplit("-", 1)[0]) or clean_name(f"AMD {name}")


def temperature_limit_c(model: str) -> float:
    return _row(model).temperature_limit_c


@lru_cache(maxsize=256)
def memory_mib(model: str) -> float:
    """
    >>> memory_mib("NVIDIA H100 80GB HBM3"), memory_mib("Tesla T4"), memory_mib("NVIDIA H100")
    (81920, 15360, nan)
    """
    named = re.search(r"\b(\d{1,3}) ?GB\b", model)
    return 1024 * int(named[1]) if named else _row(model).memory_mib


def may_have_eight_lanes(model: str) -> bool:
    """An SXM module has no slot that could be narrow, whatever its model."""
    return not (_row(model).needs_all_lanes or "SXM" in model.upper())


def has_mig(model: str | None) -> bool:
    """
    >>> has_mig("NVIDIA A100-SXM4-80GB"), has_mig("NVIDIA GeForce GTX 1080"), has_mig("NVIDIA RTX A3000")
    (True, False, False)
    """
    return _row(model).has_mig


def mig_share(model: str | None, compute_slices: int) -> float:
    """The part of a GPU that a MIG instance of so many slices is.

    >>> mig_share("NVIDIA A30", 4), mig_share("nvidia-rtx-pro-6000", 1)
    (1.0, 0.25)
    """
    return min(max(compute_slices, 1) / _row(model).compute_slices, 1.0)


def is_superchip(model: str | None) -> bool:
    """Whether the GPU shares a board with a Grace CPU. Its memory is then a NUMA node that Linux manages.

    The page cache fills that memory, and pages stay in use after their process ends. So only the memory of
    listed processes shows that the GPU is allocated.
    """
    return _row(model).is_superchip


def process_memory_mib(processes: Iterable[Process]) -> float:
    return sum(process.memory_mib or 0 for process in processes)


def most_idle_power_w(limit_w: Any) -> Any:
    """Small cards idle at a larger share of their limit: a T4 at up to half. Takes a number or an array."""
    return 0.3 * limit_w + 30
