"""One GPU or node keeps failing under different workloads."""

from collections.abc import Sequence
from math import comb
from typing import NamedTuple

from msgspec import Struct

from detectors.base import Finding
from detectors.settings import RepeatOffenderSettings
from schemas.incidents import GpuRef, Incident, Severity, name_gpus
from schemas.text import counted, duration, listed

KIND = "repeat_offender"

_FAULT_KINDS = {"xid", "memory_errors", "link_errors", "gpu_lost", "overheating", "throttling"}
# A buggy program raises these wherever it runs. A bad GPU raises them whatever runs on it.
_AMBIGUOUS = {"Xid 13", "Xid 31"}
# A large fleet ends ten thousand pods a day, and chance alone must seldom make a node look guilty.
_CHANCE, _LEAST_FAILED_SHARE = 1e-4, 0.02


class Fault(Struct, frozen=True):
    incident_id: str
    at_ms: int
    label: str
    gpus: tuple[GpuRef, ...]
    workload: str
    ambiguous: bool


class Ending(Struct, frozen=True, array_like=True):
    """How a pod on the node ended."""

    at_ms: int
    workload: str
    failed: bool


class Offence(NamedTuple):
    faults: list[Fault]
    # None where it is the node that they have in common.
    gpu: GpuRef | None


def is_fault(incident: Incident) -> bool:
    suspect = incident.blame in ("hardware", "driver") or incident.cause in _AMBIGUOUS
    drill = any(line.injected for line in incident.xids)
    return incident.kind in _FAULT_KINDS and incident.severity is not Severity.INFO and suspect and not drill


def as_fault(incident: Incident, node: str, at_ms: int) -> Fault:
    program = next((line.process for line in incident.xids if line.process), "")
    return Fault(
        incident.id,
        at_ms,
        (incident.xids and incident.cause) or incident.kind.replace("_", " "),
        tuple(gpu for gpu in incident.gpus if gpu.node == node),
        # A restarted job has a new run and a new pid, so those tell workloads apart only for want of a name.
        incident.job or program or incident.run or "",
        incident.cause in _AMBIGUOUS and incident.blame == "application",
    )


def offence_in(faults: Sequence[Fault], settings: RepeatOffenderSettings) -> Offence | None:
    """Whether the last fault makes a pattern."""
    for gpu in faults[-1].gpus if len(faults[-1].gpus) == 1 else ():
        own = [each for each in faults if len(each.gpus) == 1 and each.gpus[0].is_same(gpu)]
        certain = sum(not each.ambiguous for each in own)
        programs = len({each.workload for each in own if each.ambiguous and each.workload})
        if certain + programs >= settings.faults and _workloads(own) > 1:
            return Offence(own, gpu)
    certain_faults = [each for each in faults if not each.ambiguous]
    if len(certain_faults) > settings.faults and _workloads(certain_faults) > 1 and not faults[-1].ambiguous:
        return Offence(certain_faults, None)
    return None


def unlucky_streak(endings: Sequence[Ending], settings: RepeatOffenderSettings) -> list[Ending]:
    """The shortest run of latest endings in which enough workloads failed; empty if there is none."""
    for start in reversed(range(len(endings))):
        if len({each.workload for each in endings[start:] if each.failed}) > settings.faults:
            return list(endings[start:])
    return []


def offence_in_streak(
    endings: Sequence[Ending], failed_share: float, settings: RepeatOffenderSettings
) -> Offence | None:
    """Jobs fail everywhere for reasons of their own, so it must be far beyond the other nodes' share."""
    share, shortest = max(failed_share, _LEAST_FAILED_SHARE), len(unlucky_streak(endings, settings))
    for count in range(shortest, len(endings) + 1) if shortest else ():
        failed = [each for each in endings[-count:] if each.failed]
        least = len({each.workload for each in failed})
        if (
            sum(comb(count, n) * share**n * (1 - share) ** (count - n) for n in range(least, count + 1))
            < _CHANCE
        ):
            return Offence(
                [Fault("", each.at_ms, "failed pods", (), each.workload, False) for each in failed], None
            )
    return None


def _workloads(faults: Sequence[Fault]) -> int:
    return len({each.workload for each in faults if each.workload})


def explain(offence: Offence, node: str) -> Finding:
    faults, gpu = offence
    labels = listed(list(dict.fromkeys(each.label for each in faults)))
    return Finding(
        summary=f"{name_gpus([gpu]) if gpu else node} has failed {len(faults)} times in "
        f"{duration((faults[-1].at_ms - faults[0].at_ms) / 1000)} under "
        f"{counted(_workloads(faults), 'workload')} ({labels}).",
        action="Drain the node and run `dcgmi diag -r 3`; if that finds nothing, take `nvidia-bug-report.sh` "
        "to the vendor before it gets more work.",
        blame="hardware",
        reference=f"this {'GPU' if gpu else 'node'}'s earlier faults",
        cause="one GPU" if gpu else "one node",
        facts={"faults": len(faults), "workloads": _workloads(faults)},
    )
