"""nvidia-smi's words for a GPU's health, as NVML's codes."""

import re
from math import nan

from schemas.health import FABRIC_PARTS, FabricState, FabricSummary

# For each field, a pattern for each code. The driver's labels differ between its releases and its tools.
HEALTH_WORDS: dict[str, dict[str, int]] = {
    "recovery_action": {
        "none": 0,
        "(gpu )?reset( required)?": 1,
        "((node|os) )?reboot( required)?": 2,
        "drain p2p": 3,
        "drain( p2p)? and reset": 4,
        ".*imex.*": 5,
        "bus reset( required)?": 6,
        "system reboot( required)?": 7,
    },
    "fabric_state": {
        "not started": FabricState.NOT_STARTED,
        "in progress": FabricState.IN_PROGRESS,
        "completed?": FabricState.JOINED,
        "failed|failure": FabricState.FAILED,
    },
    # A failure is printed as one of NVML's errors. Those that only say why it can't be read are left out.
    "fabric_status": {
        "success": 0,
        r"(?!.*permission).*(error|fail|insufficient|time ?out|invalid|ready|in use|found|initiali).*": 1,
    },
    "fabric_health_summary": {
        "healthy": FabricSummary.HEALTHY,
        "unhealthy": FabricSummary.UNHEALTHY,
        "limited( capacity)?": FabricSummary.LIMITED,
    },
    **{f"fabric_{part}": {"true|yes|degraded": 1, "false|no|full": 2} for part in FABRIC_PARTS},
    # The kind of mistake is not kept.
    "fabric_incorrect_configuration": {
        "none|false": 1,
        "true|.*(incorrect|incompatible|invalid|guid|chassis|partition|nvlinks).*": 2,
    },
}
_MAX_WORDS_CHARS = 80


def health_code(field: str, text: str) -> float | None:
    """None for a cell that is not one of these words.

    >>> health_code("recovery_action", "drain and reset"), health_code("recovery_action", "n/a")
    (4, None)
    """
    patterns = HEALTH_WORDS.get(field, {}) if len(text) <= _MAX_WORDS_CHARS else {}
    # Drivers keep adding words for the fabric, and a new one must not cost the GPU its other readings.
    unknown = nan if patterns and field.startswith("fabric_") and text[:1].isalpha() else None
    return next((int(code) for pattern, code in patterns.items() if re.fullmatch(pattern, text)), unknown)
