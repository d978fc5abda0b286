"""One GPU or node keeps failing under different workloads, or a GPU's memory or bus link under any."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from detectors.arrays.state import Section, from_section, to_section
from detectors.base import Detector, quiet_after_ms
from detectors.causes import FRESH, Pair
from detectors.cluster import Cluster, Node, model_on
from detectors.events import (
    Event,
    FoundFleetWide,
    InventoryChanged,
    NodeRemoved,
    NodeRenamed,
    ObjectChanged,
    TroubleSeen,
)
from detectors.findings import Cleared, Explanation, Finding, Firing, GpuFault
from detectors.hardware.logged_fault_catalog import LOGGED_FAULTS
from detectors.hardware.xid.catalog import (
    BUS_FAILURES,
    DIAGNOSE_MEMORY,
    FAILING_BUS,
    FAILING_MEMORY,
    INSPECT_HARDWARE,
    MEMORY_FAILURES,
)
from detectors.hardware.xid.memory_failures import ONE_FAULT_MS
from detectors.settings import DetectorSettings, Profile, Seconds
from detectors.workload.crash_loop import pod_failure
from schemas.clock import DAY_MS, to_datetime, to_ms
from schemas.cluster import Pod
from schemas.incidents import GpuRef, Incident, Series, Severity, name_gpus
from schemas.text import counted, duration, listed, qualified
from schemas.vendors import Vendor, vendor_of

_MAX_FAULTS, _MAX_ENDINGS = 32, 16
_FAULT_KINDS = {
    "xid",
    "logged_fault",
    "memory_errors",
    "link_errors",
    "gpu_lost",
    "overheating",
    "throttling",
    "needs_recovery",
}
# A buggy program raises these wherever it runs. A bad GPU raises them whatever runs on it.
_AMBIGUOUS = {"Xid 13", "Xid 31"}
_MEMORY_XIDS = {f"Xid {code}" for code in MEMORY_FAILURES}
_BUS_CAUSES = {f"Xid {code}" for code in BUS_FAILURES} | {LOGGED_FAULTS["lost_from_bus"].cause}
_DIAGNOSE = (
    "Drain the node and run `{diagnose}`; if that finds nothing, take `{bug_report}` to the vendor before it "
    "gets more work."
)
# A large fleet ends ten thousand pods a day, and chance alone must seldom make a node look guilty.
_CHANCE, _LEAST_FAILED_SHARE = 1e-4, 0.02


class _Part(NamedTuple):
    name: str
    action: str


# By the `cause` of the incident that reports the part.
_FAILING_PARTS = {
    FAILING_MEMORY: _Part("memory", DIAGNOSE_MEMORY),
    FAILING_BUS: _Part("bus link", INSPECT_HARDWARE),
}


class RepeatOffenderSettings(DetectorSettings, frozen=True):
    faults: Annotated[int, Meta(ge=2, le=16)] = 3
    """How many make a pattern."""
    within_s: Seconds = 7 * 86_400
    """Within how long, which is also the quiet that ends it."""


class PastFault(Struct, frozen=True):
    incident_id: str
    at_ms: int
    label: str
    gpus: tuple[GpuRef, ...]
    workload: str
    ambiguous: bool
    failing: str | None = None


class PodExit(Struct, frozen=True, array_like=True):
    """How a pod on the node ended."""

    at_ms: int
    workload: str
    failed: bool
    is_slurm: bool = False


class Pattern(NamedTuple):
    faults: list[PastFault]
    # None where the faults have only their node in common.
    gpu: GpuRef | None
    failing: str | None = None


class NodeHistory(Struct):
    """What has gone wrong on one node lately."""

    faults: list[PastFault] = []
    endings: list[PodExit] = []


def _is_part_of_pattern(pair: Pair) -> bool:
    """The alert inhibits the fault that completes the pattern, and later faults that aren't critical."""
    fault, pattern = pair.symptom, pair.cause
    is_breakdown = fault.severity is Severity.CRITICAL and pair.onset > pattern.opened_at + FRESH
    return _is_fault(fault) and not is_breakdown and (pair.same_gpu() if pattern.gpus else pair.same_node())


class RepeatOffender(Detector):
    kind = "repeat_offender"
    settings = RepeatOffenderSettings
    listens_to = (TroubleSeen, FoundFleetWide, ObjectChanged, InventoryChanged, NodeRemoved, NodeRenamed)
    noun = "repeated faults"
    explains = _is_part_of_pattern
    precedence = 10
    finds_hardware_faults = is_persistent = True

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._histories: dict[str, NodeHistory] = {}

    def save(self) -> Section:
        return to_section(self._histories)

    def restore(self, saved: Section) -> bool:
        self._histories = (found := from_section(saved, dict[str, NodeHistory])) or {}
        return found is not None

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable | None:
        return None

    def expires_ms(self, incident: Incident) -> int:
        return quiet_after_ms(incident)

    def observe(self, event: Event) -> Sequence[Finding]:
        match event:
            case TroubleSeen():
                return self._note_fault(event.incident, event.at_ms)
            case FoundFleetWide():
                self._forget_fleet_wide(event.incident)
            case ObjectChanged(before=Pod() as before, after=Pod() as after) if before.uid == after.uid:
                return self._note_pod(before, after, event.at_ms)
            case InventoryChanged():
                return self._forget_replaced(event.node)
            case NodeRenamed() if history := self._histories.pop(event.old, None):
                history.faults = [
                    replace(each, gpus=tuple(replace(gpu, node=event.new) for gpu in each.gpus))
                    for each in history.faults
                ]
                self._histories[event.new] = history
            case NodeRemoved():
                self._histories.pop(event.node.name, None)
                incidents = self.cluster.incidents_on(self.kind, event.node.name)
                return [Cleared(subject=each.subject, resolution="node_removed") for each in incidents]
        return ()

    def _note_fault(self, incident: Incident, at_ms: int) -> list[Finding]:
        if not _is_fault(incident) or incident.caused_by or len(incident.nodes) != 1:
            return []
        if (node := self.cluster.node(incident.nodes[0])) is None:
            return []
        history, profile = self._histories.setdefault(node.name, NodeHistory()), self._profile(node)
        fault, settings = _as_fault(incident, node.name), profile.of(RepeatOffenderSettings)
        if any(each.incident_id == incident.id or _is_duplicate(fault, each) for each in history.faults):
            return []
        recent = [each for each in history.faults if at_ms - each.at_ms <= 1000 * settings.within_s]
        history.faults = [*recent, fault][-_MAX_FAULTS:]
        return self._report(node, _pattern_in(history.faults, settings), profile)

    def _forget_fleet_wide(self, incident: Incident) -> None:
        """A fault on many nodes at once is no mark against any one of them."""
        for node in incident.nodes:
            if history := self._histories.get(node):
                at_ms = _as_fault(incident, node).at_ms
                history.faults = [each for each in history.faults if abs(each.at_ms - at_ms) >= ONE_FAULT_MS]

    def _note_pod(self, before: Pod, after: Pod, at_ms: int) -> list[Finding]:
        node, failed = self.cluster.node(after.node), pod_failure(before, after) is not None
        if not (node and after.state == "finished" != before.state and (failed or after.exit_code == 0)):
            return []
        history, profile = self._histories.setdefault(node.name, NodeHistory()), self._profile(node)
        # Where the node's faults already show what is wrong, the pods that they kill add nothing.
        if failed and any(at_ms - each.at_ms < ONE_FAULT_MS for each in history.faults):
            return []
        settings = profile.of(RepeatOffenderSettings)
        recent = [each for each in history.endings if at_ms - each.at_ms <= 1000 * settings.within_s]
        ending = PodExit(at_ms, qualified(after.namespace, after.workload), failed, bool(after.slurm))
        history.endings = [*recent, ending][-_MAX_ENDINGS:]
        if not (failed and _failure_streak(history.endings, settings)):
            return []
        others = [
            each.failed
            for other in self._histories.values()
            if other is not history
            for each in other.endings
        ]
        share = (sum(others) + 1) / (len(others) + 4)
        return self._report(node, _pattern_in_streak(history.endings, share, settings), profile)

    def _forget_replaced(self, node: Node) -> list[Finding]:
        """A new card starts with a clean record."""
        uuids = {gpu.info.uuid for gpu in node.gpus.values()}

        def is_gone(gpus: Sequence[GpuRef]) -> bool:
            return any(gpu.uuid and gpu.uuid not in uuids for gpu in gpus)

        if history := self._histories.get(node.name):
            history.faults = [each for each in history.faults if not is_gone(each.gpus)]
        incidents = self.cluster.incidents_on(self.kind, node.name) if any(uuids) else ()
        return [
            Cleared(subject=each.subject, resolution="replaced") for each in incidents if is_gone(each.gpus)
        ]

    def _profile(self, node: Node) -> Profile:
        return self.cluster.overrides.profile_for(model_on(node), (), node.name)

    def _report(self, node: Node, pattern: Pattern | None, profile: Profile) -> list[Finding]:
        if pattern is None or profile.of(RepeatOffenderSettings).severity == "off":
            return []
        subject = f"{node.name}/{pattern.gpu.label}" if pattern.gpu else node.name
        # A node that has been named needs no second alert for one of its GPUs, nor the reverse.
        incidents = self.cluster.incidents_on(self.kind, node.name)
        known = (
            each.subject for each in incidents if subject == each.subject or not (each.gpus and pattern.gpu)
        )
        explanation = _explain(pattern, node.name, vendor_of(model_on(node)))
        started_ms = pattern.faults[0].at_ms
        firing = Firing(
            subject=next(known, subject),
            explanation=explanation,
            severity=Severity.WARNING,
            profile=profile,
            started_ms=started_ms,
            nodes=(node.name,),
            gpus=(pattern.gpu,) if pattern.gpu else (),
            faults=[GpuFault(node.name, pattern.gpu, Severity.WARNING, explanation, started_ms)],
        )
        return [firing]


def _is_duplicate(fault: PastFault, earlier: PastFault) -> bool:
    other_job = fault.workload and earlier.workload and fault.workload != earlier.workload
    again = other_job and fault.label == earlier.label and fault.gpus == earlier.gpus
    return abs(fault.at_ms - earlier.at_ms) < ONE_FAULT_MS and not again


def _by_day(faults: list[PastFault]) -> Series:
    ago = Counter((faults[-1].at_ms - each.at_ms) // DAY_MS for each in faults)
    counts = tuple(float(ago[day]) for day in reversed(range(max(7, max(ago) + 1))))
    return Series("Faults", "a day", to_datetime(faults[-1].at_ms), DAY_MS // 1000, counts)


def _is_fault(incident: Incident) -> bool:
    # Wrong versions and a stopped service are fixed by whoever runs the node, and not by the vendor.
    blames = ("hardware",) if incident.kind == "logged_fault" else ("hardware", "driver")
    suspect = incident.blame in blames or incident.cause in _AMBIGUOUS
    drill = any(line.injected for line in incident.xids)
    return incident.kind in _FAULT_KINDS and incident.severity is not Severity.INFO and suspect and not drill


def failing_part(incident: Incident) -> str | None:
    """The key in `_FAILING_PARTS`, for a fault that no workload can cause."""
    if incident.kind == "memory_errors":
        return FAILING_MEMORY if incident.severity is Severity.CRITICAL else None
    if incident.cause in _MEMORY_XIDS:
        return FAILING_MEMORY
    return FAILING_BUS if incident.cause in _BUS_CAUSES else None


def _as_fault(incident: Incident, node: str) -> PastFault:
    program = next((line.process for line in incident.xids if line.process), "")
    return PastFault(
        incident.id,
        to_ms(max(incident.opened_at, incident.began_at)),
        ((incident.xids or incident.kind == "logged_fault") and incident.cause)
        or incident.kind.replace("_", " "),
        tuple(gpu for gpu in incident.gpus if gpu.node == node),
        # A restarted job has a new run and a new pid, so those tell workloads apart only for want of a name.
        incident.job or program or incident.run or "",
        incident.cause in _AMBIGUOUS and incident.blame == "application",
        failing_part(incident),
    )


def _pattern_in(faults: Sequence[PastFault], settings: RepeatOffenderSettings) -> Pattern | None:
    """Whether the last fault makes a pattern."""
    for gpu in faults[-1].gpus if len(faults[-1].gpus) == 1 else ():
        own = [each for each in faults if len(each.gpus) == 1 and each.gpus[0].is_same(gpu)]
        failing = faults[-1].failing
        if failing and len(alike := [each for each in own if each.failing == failing]) >= settings.faults:
            return Pattern(alike, gpu, failing)
        certain = sum(not each.ambiguous for each in own)
        programs = len({each.workload for each in own if each.ambiguous and each.workload})
        if certain + programs >= settings.faults and _workloads(own) > 1:
            return Pattern(own, gpu)
    certain_faults = [each for each in faults if not each.ambiguous]
    if len(certain_faults) > settings.faults and _workloads(certain_faults) > 1 and not faults[-1].ambiguous:
        return Pattern(certain_faults, None)
    return None


def _failure_streak(endings: Sequence[PodExit], settings: RepeatOffenderSettings) -> list[PodExit]:
    """The shortest run of latest endings in which enough workloads failed; empty if there is none."""
    for start in reversed(range(len(endings))):
        if len({each.workload for each in endings[start:] if each.failed}) > settings.faults:
            return list(endings[start:])
    return []


def _pattern_in_streak(
    endings: Sequence[PodExit], failed_share: float, settings: RepeatOffenderSettings
) -> Pattern | None:
    """Jobs fail everywhere for reasons of their own, so it must be far beyond the other nodes' share."""
    share, shortest = max(failed_share, _LEAST_FAILED_SHARE), len(_failure_streak(endings, settings))
    for count in range(shortest, len(endings) + 1) if shortest else ():
        failed = [each for each in endings[-count:] if each.failed]
        least = len({each.workload for each in failed})
        if _chance_of_failures(least, count, share) < _CHANCE:
            what = "failed jobs" if failed[-1].is_slurm else "failed pods"
            return Pattern(
                [PastFault("", each.at_ms, what, (), each.workload, False) for each in failed], None
            )
    return None


def _chance_of_failures(at_least: int, pods: int, failed_share: float) -> float:
    """The binomial distribution's upper tail."""
    # Every command that reads settings imports the detectors, and few ever get this far.
    from scipy.special import bdtrc

    return float(bdtrc(at_least - 1, pods, failed_share))


def _workloads(faults: Sequence[PastFault]) -> int:
    return len({each.workload for each in faults if each.workload})


def _explain(pattern: Pattern, node: str, vendor: Vendor) -> Explanation:
    faults, gpu, failing = pattern
    labels = listed(list(dict.fromkeys(each.label for each in faults)))
    what = name_gpus([gpu]) if gpu else node
    lasted = duration((faults[-1].at_ms - faults[0].at_ms) / 1000)
    return Explanation(
        summary=f"The {_FAILING_PARTS[failing].name} of {what} keeps failing: "
        f"{len(faults)} incidents in {lasted} ({labels})."
        if failing
        else f"{what} has failed {len(faults)} times in {lasted} under "
        f"{counted(_workloads(faults), 'workload')} ({labels}).",
        action=vendor.advise(_FAILING_PARTS[failing].action if failing else _DIAGNOSE, [gpu] if gpu else []),
        blame="hardware",
        reference=f"this {'GPU' if gpu else 'node'}'s earlier faults",
        cause=failing or ("one GPU" if gpu else "one node"),
        facts={"faults": len(faults), "workloads": _workloads(faults)},
        evidence=[_by_day(faults)],
    )
