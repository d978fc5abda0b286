"""The lines of dcgm-exporter's counter file, and which GPUs have something to show for each."""

import re

from schemas.metrics import METRICS

# An exporter exits on a name that it doesn't know, and these came with DCGM 4.0 or later.
NEWER = frozenset(
    {
        *("temperature_margin_c", "sram_threshold_exceeded", "memory_unrepairable", "recovery_action"),
        *("fabric_state", "fabric_health_summary", "fabric_health_mask"),
    }
)
# Only the profiling fields come in these units.
_PROFILING_UNITS = ("ratio", "B/s")

# Patterns for the words of a model's name.
_BLACKWELL = "G?B[123]00"
_HOPPER_ON = f"H20|H[128]00|GH200|{_BLACKWELL}"
_ADA_ON = f"L[24]|L[24]0S?|RTX PRO|{_HOPPER_ON}"
_AMPERE_ON = f"A(2|10G?|16|30X?|40|100X?|800)|RTX A[56]000|{_ADA_ON}"
_VOLTA_ON = f"V100S?|T4G?|{_AMPERE_ON}"
_BEFORE_VOLTA = "K80|M60|P4|P40|P100"
# Cards in slots have a link only with a bridge, which their names don't tell.
_SWITCHED_HOPPER = r"H100 \d+GB HBM3|(H20|H200|H800)(?! (NVL|PCIE))"
_LINKED = rf"SXM\d?|{_SWITCHED_HOPPER}"
# For each metric that only some GPUs have, the ones that are known to. A model that we don't know is not.
_MODELS = {
    metric: re.compile(rf"\b({models})\b")
    for metrics, models in {
        "engine_activity_pct sm_activity_pct tensor_activity_pct dram_activity_pct": _VOLTA_ON,
        "pcie_tx_mib_s pcie_rx_mib_s energy_j": _VOLTA_ON,
        "ecc_corrected ecc_uncorrected ecc_aggregate_uncorrected": f"{_BEFORE_VOLTA}|{_VOLTA_ON}",
        "retirement_pending": f"{_BEFORE_VOLTA}|V100S?|T4G?",
        "remap_pending remap_failed remapped_rows_corrected remapped_rows_uncorrected": _AMPERE_ON,
        "sram_threshold_exceeded recovery_action": _AMPERE_ON,
        "memory_temperature_c": f"V100S?|A30X?|A100X?|A800|{_HOPPER_ON}",
        "temperature_margin_c": _ADA_ON,
        "nvlink_tx_mib_s nvlink_rx_mib_s nvlink_mib_s": f"{_LINKED}|{_BLACKWELL}",
        # Blackwell's links count other errors than these.
        "nvlink_crc_errors nvlink_data_crc_errors nvlink_replays nvlink_recoveries": _LINKED,
        "fabric_state": f"{_SWITCHED_HOPPER}|{_BLACKWELL}",
        "fabric_health_summary fabric_health_mask memory_unrepairable": _BLACKWELL,
    }.items()
    for metric in metrics.split()
}
# As in "GRID A100-10C" and "NVIDIA A10-4Q". A guest is told nothing of the board.
_VIRTUAL = re.compile(r"\bGRID\b|-\d+[ABCQ]$")
_OF_A_GUEST = frozenset(
    {
        *("utilization_pct", "memory_activity_pct", "encoder_pct", "decoder_pct"),
        *("memory_used_mib", "memory_total_mib", "sm_clock_mhz", "memory_clock_mhz"),
    }
)
_NOT_UNDER_MIG = frozenset({"utilization_pct", "memory_activity_pct", "encoder_pct", "decoder_pct"})


def can_export(metric: str, model: str, is_sliced: bool) -> bool:
    """
    >>> can_export("ecc_uncorrected", "Tesla T4", False), can_export("remap_pending", "Tesla T4", False)
    (True, False)
    """
    name = model.upper()
    if not METRICS[metric].dcgm or (is_sliced and metric in _NOT_UNDER_MIG):
        return False
    if _VIRTUAL.search(name):
        return metric in _OF_A_GUEST
    return metric not in _MODELS or bool(_MODELS[metric].search(re.sub("[-_]", " ", name)))


def field_of(metric: str) -> str:
    """By the name that every release of DCGM 4 has for it, and 4.6 keeps as an alias.

    >>> field_of("sm_activity_pct"), field_of("clock_reasons")
    ('DCGM_FI_PROF_SM_ACTIVE', 'DCGM_FI_DEV_CLOCKS_EVENT_REASONS')
    """
    known = METRICS[metric]
    prefix = "DCGM_FI_PROF_" if known.dcgm_unit in _PROFILING_UNITS else "DCGM_FI_DEV_"
    return prefix + known.dcgm.split()[metric == "clock_reasons"]


def counter_lines(users: dict[str, list[str]]) -> list[str]:
    """`users` has the names of what reads each metric. A line has three columns, so its help has no comma."""

    def line(metric: str) -> str:
        kind = "counter" if METRICS[metric].type == "counter" else "gauge"
        return f"{field_of(metric)}, {kind}, Read by {' and '.join(users[metric])}."

    wanted = [metric for metric in METRICS if metric in users]
    lines = [line(metric) for metric in wanted if metric not in NEWER]
    if "clock_reasons" in users:
        lines.append(
            f"# Before DCGM 4, write DCGM_FI_DEV_CLOCK_THROTTLE_REASONS for {field_of('clock_reasons')}."
        )
    if newer := [f"# {line(metric)}" for metric in wanted if metric in NEWER]:
        lines += [
            "# An exporter that is too old for one of these won't start, so try them on one node first.",
            *newer,
        ]
    return lines
