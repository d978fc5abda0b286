"""Recognises the series of AMD's device-metrics-exporter, and finds the physical GPU of each."""

import re

from collectors.gpus.amd_card import AMD_MARK, ENERGY_UJ, partitions_in
from collectors.gpus.dcgm_card import Series
from schemas.metrics import BY_AMD_FIELD

_METRICS_BY_FIELD = {
    field: (ENERGY_UJ, 1e-6) if each.name == "energy_j" else (each.name, 1.0)
    for field, each in BY_AMD_FIELD.items()
}
# Other exporters have names such as `gpu_power_usage` too, and some have a `gpu_id`.
_OWN_LABELS = ("card_model", "serial_number", "gpu_partition_id", "gpu_compute_partition_type")
# A virtual machine's GPUs have none, or all have the same filler.
_SERIAL = re.compile(r"(?!(?:0x)?[0f-]*$)(?=.*\d)[\w-]{6,}", re.IGNORECASE)
_NUMBER = re.compile("[0-9]{1,4}")


def amd_metric_of(name: str) -> tuple[str, float] | None:
    return _METRICS_BY_FIELD.get(name.lower().removeprefix("amd_"))


def amd_series_of(name: str, labels: dict[str, str]) -> Series | None:
    """Each partition has a `gpu_id` of its own. The label `gpu` gets that of its GPU's first partition."""
    known, gpu_id = amd_metric_of(name), labels.get("gpu_id", "")
    if not known or not _NUMBER.fullmatch(gpu_id) or labels.keys().isdisjoint(_OWN_LABELS):
        return None
    metric, is_divided = known[0], partitions_in(labels) > 1
    if metric == "sm_clock_mhz" and not labels.get("clock_type", "").lower().endswith("system"):
        return None
    if metric == "engine_activity_pct" and not is_divided:
        return None
    partition, serial = labels.get("gpu_partition_id", ""), labels.get("serial_number", "")
    index = str(max(int(gpu_id) - int(partition), 0) if _NUMBER.fullmatch(partition) else int(gpu_id))
    return Series(
        serial if _SERIAL.fullmatch(serial) else index, *known, labels | {"gpu": index, AMD_MARK: "1"}
    )
