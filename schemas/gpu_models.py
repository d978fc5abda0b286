"""What collectors and detectors must agree on about a GPU model, however its name is spelt."""

import re
from collections.abc import Iterable
from functools import lru_cache

from schemas.events import Process

# From NVIDIA's MIG User Guide. Every other model with MIG has seven. The first match counts.
_COMPUTE_SLICES = {r"\bRTX PRO (4500|5000)": 2, r"\b(A30X?|RTX)\b": 4}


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
def has_numa_memory(model: str | None) -> bool:
    """Beside a Grace CPU, a GPU's memory is a NUMA node that Linux manages.

    The page cache fills it, and pages stay in use after their process ends. So the memory in use doesn't
    show that anyone holds the GPU, and only the memory of listed processes does.
    """
    return bool(re.search(r"\bG[HB][23]00\b", _words(model)))


def process_memory_mib(processes: Iterable[Process]) -> float:
    return sum(process.memory_mib or 0 for process in processes)
