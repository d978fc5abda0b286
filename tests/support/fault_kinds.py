"""The faults that the model world can have, and what docs/detectors.md promises for each."""

from dataclasses import dataclass, field
from typing import Literal

# Patterns for an alert's action. Each of these four also mends whatever calls for an earlier one.
RESTART, RESET, REBOOT, VENDOR = REMEDIES = (
    r"Restart the (application|job)",
    r"nvidia-smi -r -i",
    r"Drain and reboot",
    r"and contact the vendor",
)


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    # The kinds of incident that it may raise.
    detectors: tuple[str, ...]
    # None for what is no hardware or driver fault, so that the platform needn't hear of it.
    severity: Literal["warning", "critical"] | None
    # Patterns for an alert's cause or summary, and for its action.
    cause: str
    remedy: str
    xid: int | None = None
    # How long samples must show it.
    hold_s: int = 0
    # How long it must be gone to count as recovered.
    clear_s: int = 0
    readings: dict[str, float] = field(default_factory=dict)
    rises_per_s: dict[str, float] = field(default_factory=dict)
    effect: Literal["stops work", "unreadable"] | None = None
    # A `moment` is over once it is logged. A GPU that does no work is neither hot nor throttled.
    lasts_until: Literal["moment", "work stops", "reboot", "replacement"] = "reboot"
    # Only the readings from before it give it away, so a worker that has lost those can't see it.
    needs_history: bool = False


def _xid(code, severity, remedy, name="", **more):
    return Kind(name or f"Xid {code}", ("xid",), severity, rf"Xid {code}\b", remedy, code, **more)


def _throttled(name, severity, cause, remedy, **readings):
    """It recovers about seven minutes after it ends: `clear_s`, and the windows on either side."""
    return Kind(
        name, ("throttling",), severity, cause, remedy, None, 300, 420, readings, lasts_until="work stops"
    )


_NO_ANSWER = "no answer|no readings"

XID_79 = Kind(
    "Xid 79", ("xid", "gpu_lost"), "critical", rf"Xid 79\b|{_NO_ANSWER}", REBOOT, 79, 60, effect="unreadable"
)
XID_48 = _xid(48, "critical", RESET, effect="stops work")
XID_119 = _xid(119, "critical", RESET, effect="stops work")
XID_64 = _xid(64, "critical", VENDOR, lasts_until="replacement")
XID_94 = _xid(94, "warning", RESTART, lasts_until="moment")
XID_109 = _xid(109, "warning", RESTART, lasts_until="moment")
XID_31 = _xid(31, None, RESTART, lasts_until="moment")
DRILL = _xid(79, None, REBOOT, "drill of Xid 79", lasts_until="moment")

LOST = Kind("lost GPU", ("gpu_lost",), "critical", _NO_ANSWER, REBOOT, hold_s=60, effect="unreadable")
NODE_DOWN = Kind(
    "node down",
    ("node_silent",),
    "critical",
    "node down|sent nothing",
    "power, console",
    hold_s=240,
    needs_history=True,
)
UNUSED_NODE_DOWN = Kind(
    "unused node down",
    ("node_silent",),
    "warning",
    NODE_DOWN.cause,
    NODE_DOWN.remedy,
    hold_s=600,
    needs_history=True,
)

_MEMORY, _LINK = ("memory_errors",), ("link_errors",)
UNCORRECTABLE = Kind(
    "uncorrectable ECC",
    _MEMORY,
    "critical",
    "uncorrectable",
    RESET,
    readings={"ecc_uncorrected": 2},
    needs_history=True,
)
REMAP_PENDING = Kind(
    "remap pending", _MEMORY, "warning", "remap pending|stays in use", RESET, readings={"remap_pending": 1}
)
REMAP_FAILED = Kind(
    "remap failed",
    _MEMORY,
    "critical",
    "remap failed|failed to replace",
    VENDOR,
    readings={"remap_failed": 1},
    lasts_until="replacement",
)
ECC_STORM = Kind(
    "ECC storm",
    _MEMORY,
    "warning",
    "ECC storm|corrected about",
    "dcgmi diag",
    hold_s=210,
    # Its rate is a moving average, which takes some minutes to fall before `clear_s` starts.
    clear_s=1800 + 600,
    rises_per_s={"ecc_corrected": 10},
)
NVLINK_DOWN = Kind(
    "NVLink down",
    _LINK,
    "warning",
    "NVLink down|NVLinks up",
    "reset its GPUs together",
    hold_s=210,
    clear_s=900,
    readings={"nvlinks_up": 16},
)
PCIE_REPLAYS = Kind(
    "PCIe replays",
    _LINK,
    "warning",
    "PCIe replays",
    "reseated",
    hold_s=240,
    clear_s=900,
    rises_per_s={"pcie_replays": 20},
)

HOT = Kind(
    "heat",
    ("overheating",),
    "warning",
    r"\bhot\b",
    "airflow|fans",
    hold_s=480,
    clear_s=900,
    readings={"temperature_c": 89},
    lasts_until="work stops",
)
LOCKED_CLOCK = _throttled(
    "locked clock",
    "warning",
    "locked clock|clock locked",
    "reset-gpu-clocks",
    sm_clock_mhz=1410,
    power_w=450,
    clock_reasons=0x2,
)
POWER_BRAKE = _throttled(
    "power brake",
    "critical",
    "power brake",
    "power supplies",
    sm_clock_mhz=700,
    power_w=330,
    clock_reasons=0x88,
)
POWER_CAP = _throttled(
    "power cap",
    "warning",
    "power cap",
    "`-pl`",
    sm_clock_mhz=1400,
    power_w=400,
    power_limit_w=400,
    clock_reasons=0x4,
)
THERMAL = _throttled(
    "thermal slowdown",
    "warning",
    "thermal|from heat",
    "airflow",
    sm_clock_mhz=1450,
    power_w=480,
    temperature_c=84,
    clock_reasons=0x20,
)
