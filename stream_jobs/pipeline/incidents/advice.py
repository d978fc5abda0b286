"""Corrects a detector's advice by what only another incident knows."""

from collections.abc import Sequence

from msgspec.structs import replace

from detectors.hardware.repeat_offender import RepeatOffender, is_in_memory
from detectors.hardware.xid_catalog import DIAGNOSE_MEMORY, FAILING_MEMORY
from schemas.incidents import GpuRef, Incident
from stream_jobs.pipeline.incidents.index import Index

_RESET = "nvidia-smi -r"


def without_futile_reset(own: Incident, index: Index) -> Incident:
    """By itself, each failure of a memory that keeps failing would call for one more reset."""
    if not is_in_memory(own):
        return own
    patterns = (each for node in own.nodes for each in index.firing_on(RepeatOffender.kind, node))
    failing = [gpu for each in patterns if each.cause == FAILING_MEMORY for gpu in each.gpus]

    def advice(action: str, gpus: Sequence[GpuRef]) -> str:
        is_futile = _RESET in action and gpus and all(any(map(gpu.is_same, failing)) for gpu in gpus)
        return DIAGNOSE_MEMORY if is_futile else action

    faults = tuple(replace(each, action=advice(each.action, each.gpus)) for each in own.faults)
    return replace(own, action=advice(own.action, own.gpus), faults=faults)
