"""What a GPU's name says about it, for sources that give little else."""

import re
from functools import lru_cache
from math import nan

# The highest working temperature, above which the driver lowers the clock.
_LIMITS_C = {
    "V100": 83,
    "A100": 85,
    "A800": 85,
    "T4": 85,
    "H100": 87,
    "H200": 87,
    "H800": 87,
    "A10G": 88,
    "L40S": 88,
}
# Of models that come in one size and don't name it, as nvidia-smi reports it with ECC on.
_MEMORY_MIB = {"T4": 15_360, "L4": 23_034, "A10": 23_028, "A10G": 23_028, "L40S": 46_068, "H200": 143_771}


def _look_up(table: dict[str, int], model: str) -> float:
    return next((table[word] for word in re.split(r"[\s-]+", model.upper()) if word in table), nan)


@lru_cache(maxsize=256)
def limit_c(model: str) -> float:
    return _look_up(_LIMITS_C, model)


@lru_cache(maxsize=256)
def memory_mib(model: str) -> float:
    named = re.search(r"\b(\d{1,3}) ?GB\b", model)
    return 1024 * int(named[1]) if named else _look_up(_MEMORY_MIB, model)


@lru_cache(maxsize=256)
def may_have_eight_lanes(model: str) -> bool:
    """Clouds and workstations put most cards in slots of eight lanes, but never the training parts."""
    return not re.search(r"SXM|\b(?:[AH][128]00|B[123]00)\b", model.upper())
