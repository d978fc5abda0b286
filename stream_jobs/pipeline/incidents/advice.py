"""Corrects a detector's advice by what only another incident knows."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from detectors.causes import may_be_same
from detectors.hardware.repeat_offender import FAILING_PARTS, RepeatOffender, failing_part
from schemas.incidents import GpuRef, Incident, Severity
from stream_jobs.pipeline.incidents.index import Index

_RESET = re.compile("nvidia-smi -r|needs no reset")
_REBOOT = re.compile("reboot the node")


def without_futile_reset(own: Incident, index: Index) -> Incident:
    """By itself, each failure of a part that keeps failing would call for one more reset or reboot."""
    if not (part := failing_part(own)):
        return own
    patterns = (each for node in own.nodes for each in index.firing_on(RepeatOffender.kind, node))
    failing = [gpu for each in patterns if each.cause == part for gpu in each.gpus]

    def advice(action: str, gpus: Sequence[GpuRef]) -> str:
        is_futile = _restarts(action) and gpus and all(any(map(gpu.is_same, failing)) for gpu in gpus)
        return FAILING_PARTS[part][1] if is_futile else action

    faults = tuple(replace(each, action=advice(each.action, each.gpus)) for each in own.faults)
    return replace(own, action=advice(own.action, own.gpus), faults=faults)


def overrules(graver: Incident, other: Incident) -> bool:
    """Whether a critical fault's remedy settles when the other's GPUs are reset, so that one is enough."""
    covers = all(any(may_be_same(gpu, each) for each in graver.gpus) for gpu in other.gpus)
    return (
        graver.severity is Severity.CRITICAL is not other.severity
        and bool(other.gpus and covers and _RESET.search(other.action))
        and _restarts(graver.action)
    )


def _restarts(action: str) -> bool:
    return bool(_RESET.search(action) or _REBOOT.search(action))
