"""What collectors and detectors must agree on about a GPU model, however its name is spelt."""

import re
from collections.abc import Iterable
from functools import lru_cache
from math import nan
from typing import Any

from schemas.events import Process

# From NVIDIA's MIG User Guide. Every other model with MIG has seven. The first match counts.
_COMPUTE_SLICES = {r"\bRTX PRO (4500|5000)": 2, r"\b(A30X?|RTX)\b": 4}
_WITH_MIG = r"\b(A30X?|A[18]00X?|H20|H[128]00|G[HB][23]00|B[23]00|RTX PRO (4500|5000|6000))\b"
# From NVIDIA's data sheets. Where a model comes in several forms, the highest.
_POWER_LIMITS_W = {
    "T4": 70,
    "L4": 72,
    "A10": 150,
    "A30": 165,
    "P40": 250,
    **dict.fromkeys(("P100", "V100", "A10G", "A40", "L40", "A6000"), 300),
    "L40S": 350,
    **dict.fromkeys(("A100", "A800"), 400),
    "H20": 500,
    **dict.fromkeys(("H100", "H200", "H800"), 700),
    "GH200": 900,
    "B200": 1000,
    "B300": 1100,
    "GB200": 1200,
    "GB300": 1400,
}


def _words(model: str | None) -> str:
    return re.sub("[-_]", " ", model or "").upper()


@lru_cache(maxsize=256)
def mig_share(model: str | None, compute_slices: int) -> float:
    """The part of a GPU that a MIG instance of so many slices is.

    >>> mig_share("NVIDIA A30", 4), mig_share("nvidia-rtx-pro-6000", 1)
    (1.0, 0.25)
    """
    total = next((count for name, count in _COMPUTE_SLICES.items() if re.search(name, _words(model))), 7)
    return min(max(compute_slices, 1) / total, 1.0)


@lru_cache(maxsize=256)
def is_superchip(model: str | None) -> bool:
    """Whether it shares a board with a Grace CPU. Its memory is then a NUMA node that Linux manages.

    The page cache fills it, and pages stay in use after their process ends. So the memory in use doesn't
    show that anyone holds the GPU, and only the memory of listed processes does.
    """
    return bool(re.search(r"\bG[HB][23]00\b", _words(model)))


def process_memory_mib(processes: Iterable[Process]) -> float:
    return sum(process.memory_mib or 0 for process in processes)


def has_mig(model: str | None) -> bool:
    """
    >>> has_mig("NVIDIA A100-SXM4-80GB"), has_mig("NVIDIA GeForce GTX 1080"), has_mig("NVIDIA RTX A3000")
    (True, False, False)
    """
    return bool(re.search(_WITH_MIG, _words(model)))


@lru_cache(maxsize=256)
def power_limit_w(model: str | None) -> float:
    """For sources that don't give the limit, as dcgm-exporter by default doesn't.

    >>> power_limit_w("NVIDIA A100-SXM4-80GB"), power_limit_w("Unheard Of 9000")
    (400, nan)
    """
    return next((_POWER_LIMITS_W[word] for word in _words(model).split() if word in _POWER_LIMITS_W), nan)


def most_idle_power_w(limit_w: Any) -> Any:
    """Small cards idle at a larger share of their limit: a T4 at up to half. Takes a number or an array."""
    return 0.3 * limit_w + 30
