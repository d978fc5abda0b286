"""Corrects a detector's advice by what only another incident knows."""

from collections.abc import Sequence

from msgspec.structs import replace

from detectors.causes import may_be_same
from detectors.hardware.repeat_offender import RepeatOffender, failing_part
from schemas.incidents import GpuRef, Incident, Severity
from schemas.vendors import names_a_reset
from stream_jobs.pipeline.incidents.index import Index


def without_futile_reset(own: Incident, index: Index) -> Incident:
    """Where a part keeps failing, replaces one more reset or reboot with the `repeat_offender` advice."""
    if not (part := failing_part(own)):
        return own
    patterns = (each for node in own.nodes for each in index.firing_on(RepeatOffender.kind, node))
    offenders = [each for each in patterns if each.cause == part]
    failing = [gpu for each in offenders for gpu in each.gpus]

    def advice(action: str, gpus: Sequence[GpuRef]) -> str:
        is_futile = _restarts(action) and gpus and all(any(map(gpu.is_same, failing)) for gpu in gpus)
        return offenders[0].action if is_futile else action

    faults = tuple(replace(each, action=advice(each.action, each.gpus)) for each in own.faults)
    return replace(own, action=advice(own.action, own.gpus), faults=faults)


def overrules(graver: Incident, other: Incident) -> bool:
    """Whether a critical fault's remedy settles when the other's GPUs are reset, so one remedy is enough."""
    covers = all(any(may_be_same(gpu, each) for each in graver.gpus) for gpu in other.gpus)
    return (
        graver.severity is Severity.CRITICAL is not other.severity
        and bool(other.gpus and covers and _speaks_of_reset(other.action))
        and _restarts(graver.action)
    )


def _restarts(action: str) -> bool:
    return _speaks_of_reset(action) or "reboot the node" in action


def _speaks_of_reset(action: str) -> bool:
    return names_a_reset(action) or "needs no reset" in action
