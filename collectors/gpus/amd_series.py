"""Recognises the series of AMD's device-metrics-exporter, and finds the physical GPU of each."""

import re
from functools import lru_cache

from collectors.gpus.amd_card import AMD_MARK, ENERGY_UJ, partitions_in
from collectors.gpus.dcgm_card import Series
from schemas.metrics import BY_AMD_FIELD

_METRICS_BY_FIELD = {
    field: (ENERGY_UJ, 1e-6) if each.name == "energy_j" else (each.name, 1.0)
    for field, each in BY_AMD_FIELD.items()
}
# Other exporters have names such as `gpu_power_usage` too, and some have a `gpu_id`.
OWN_LABELS = ("card_model", "serial_number", "gpu_partition_id", "gpu_compute_partition_type")
# A virtual machine's GPUs have none, or all have the same filler.
_SERIAL = re.compile(r"(?!(?:0x)?[0f-]*$)(?=.*\d)[\w-]{6,}", re.IGNORECASE)
# An MI250, by its name, device id or part number, is two GPUs with one serial.
_TWO_DIES = re.compile("MI250|0x740[8c]|-D65", re.IGNORECASE)
_NUMBER = re.compile("[0-9]{1,4}")
_MATCHERS = {
    "sm_clock_mhz": ['clock_type=~"(?i).*system"'],
    "engine_activity_pct": ['gpu_compute_partition_type!~"(?i)spx|"'],
}


@lru_cache(maxsize=1024)
def amd_metric_of(name: str) -> tuple[str, float] | None:
    return _METRICS_BY_FIELD.get(name.lower().removeprefix("amd_"))


def is_amds(labels: dict[str, str]) -> bool:
    return bool(_NUMBER.fullmatch(labels.get("gpu_id", ""))) and not labels.keys().isdisjoint(OWN_LABELS)


def amd_matchers(name: str) -> list[str]:
    """PromQL that leaves out the series of this name that are not read, which are most of a GPU's clocks."""
    known = amd_metric_of(name)
    return ['gpu_id!=""', *_MATCHERS.get(known[0], ())] if known else []


def amd_series_of(name: str, labels: dict[str, str]) -> Series | None:
    """Each partition has a `gpu_id` of its own. The label `gpu` gets that of its GPU's first partition."""
    if not (known := amd_metric_of(name)) or not is_amds(labels):
        return None
    metric, gpu_id, is_divided = known[0], labels["gpu_id"], partitions_in(labels) > 1
    if metric == "sm_clock_mhz" and not labels.get("clock_type", "").lower().endswith("system"):
        return None
    if metric == "engine_activity_pct" and not is_divided:
        return None
    partition, serial = labels.get("gpu_partition_id", ""), labels.get("serial_number", "")
    index = str(max(int(gpu_id) - int(partition), 0) if _NUMBER.fullmatch(partition) else int(gpu_id))
    if _SERIAL.fullmatch(serial) and _TWO_DIES.search(
        f"{labels.get('card_model')} {labels.get('card_series')}"
    ):
        serial += f"-{int(gpu_id) % 2}"
    return Series(
        serial if _SERIAL.fullmatch(serial) else index, *known, labels | {"gpu": index, AMD_MARK: "1"}
    )
