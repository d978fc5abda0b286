"""Turns one GPU's part of `nvidia-smi -q` into the element that `nvidia-smi -q -x` would have printed."""

import re
from functools import lru_cache
from xml.etree.ElementTree import Element, SubElement

from collectors.recordings.nvidia_smi.xml_report import MAX_ELEMENTS_PER_GPU

TITLE = "==NVSMI LOG=="
GPU_LINE = re.compile(r"(?<!NVRM: )\bGPU (?P<bus>\w{4,8}:\w\w:\w\w\.\w)\s*$")
# The text has no mark at its end, and a log may have a few lines of its own in the middle.
_MOST_STRAY_LINES = 20

_ECC = {"sram_uncorrectable_sec_ded": "sram_uncorrectable_secded"}
_CLOCKS = {"graphics": "graphics_clock", "sm": "sm_clock", "memory": "mem_clock"}
# A tag is its label in lower case, with underscores. These are the exceptions, under each parent's tag.
_TAGS = {
    "gpu": {
        "gpu_uuid": "uuid",
        "serial_number": "serial",
        "reset_status": "gpu_reset_status",
    },
    "mig_mode": {"current": "current_mig", "pending": "pending_mig"},
    "ecc_mode": {"current": "current_ecc", "pending": "pending_ecc"},
    "pci": {
        "bus_id": "pci_bus_id",
        "gpu_link_info": "pci_gpu_link_info",
        "replays_since_reset": "replay_counter",
        "tx_throughput": "tx_util",
        "rx_throughput": "rx_util",
    },
    "pci_gpu_link_info": {"pcie_generation": "pcie_gen", "link_width": "link_widths"},
    "pcie_gen": {"max": "max_link_gen", "current": "current_link_gen"},
    "link_widths": {"max": "max_link_width", "current": "current_link_width"},
    "utilization": {
        "gpu": "gpu_util",
        "memory": "memory_util",
        "encoder": "encoder_util",
        "decoder": "decoder_util",
    },
    "volatile": _ECC,
    "aggregate": _ECC,
    "retired_pages": {
        "single_bit_ecc": "multiple_single_bit_retirement/retired_count",
        "double_bit_ecc": "double_bit_retirement/retired_count",
        "pending": "pending_retirement",
        "pending_page_blacklist": "pending_blacklist",
    },
    "remapped_rows": {
        "correctable_error": "remapped_row_corr",
        "uncorrectable_error": "remapped_row_unc",
        "pending": "remapped_row_pending",
        "remapping_failure_occurred": "remapped_row_failure",
    },
    "temperature": {
        "gpu_current_temp": "gpu_temp",
        "gpu_t_limit_temp": "gpu_temp_tlimit",
        "gpu_current_t_limit_temp": "gpu_temp_tlimit",
        "gpu_slowdown_temp": "gpu_temp_slow_threshold",
        "gpu_shutdown_temp": "gpu_temp_max_threshold",
        "gpu_max_operating_temp": "gpu_temp_max_gpu_threshold",
        "memory_current_temp": "memory_temp",
    },
    "gpu_power_readings": {"instantaneous_power_draw": "instant_power_draw"},
    "clocks": _CLOCKS,
    "max_clocks": _CLOCKS,
    "applications_clocks": _CLOCKS,
    "default_applications_clocks": _CLOCKS,
    "fabric": {"cliqueid": "cliqueId", "clusteruuid": "clusterUuid"},
}
_REASONS = ("clocks_event_reasons", "clocks_throttle_reasons")


@lru_cache(maxsize=4096)
def _tags(parent: str, label: str) -> list[str]:
    name = "_".join(re.findall("[a-z0-9]+", label.lower()))
    if parent in _REASONS:
        return [f"{parent.removesuffix('s')}_{name}"]
    return _TAGS.get(parent, {}).get(name, name).split("/")


class QueryGpu:
    """Indentation gives the nesting. `margin` is the width of whatever stands before each line."""

    def __init__(self, bus_id: str, margin: int) -> None:
        self.element = Element("gpu", id=bus_id)
        self._margin = margin
        self._sections = [(0, self.element)]
        self._lines = self._stray_lines = 0

    @property
    def has_ended(self) -> bool:
        return self._stray_lines > _MOST_STRAY_LINES or self._lines > MAX_ELEMENTS_PER_GPU

    def take(self, line: str) -> bool:
        """False for a line that is not part of the report."""
        label, colon, value = line[self._margin :].partition(" : ")
        self._lines += 1
        self._stray_lines = 0 if colon else self._stray_lines + 1
        if not (indent := len(label) - len(label.lstrip())) or indent == len(label):
            return False
        sections = self._sections
        while sections[-1][0] >= indent:
            sections.pop()
        element = sections[-1][1]
        for tag in _tags(element.tag, label.strip()):
            element = SubElement(element, tag)
        # A line with a value is never a section: the XML has the kinds of `HW Slowdown` beside it.
        if colon:
            element.text = value.strip()
        else:
            sections.append((indent, element))
        return True
