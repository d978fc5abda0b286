"""Trouble with GPUs that are in no inventory and so in no window. Only their collector's status shows it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from detectors.arrays.state import Section, from_section, to_section
from detectors.base import Detector
from detectors.cluster import Cluster, Node
from detectors.events import Event, NodeEvent, NodeRemoved, NodeRenamed, StatusReported
from detectors.findings import Cleared, Explanation, Finding, Firing, GpuFault
from detectors.settings import Profile
from schemas.cluster import PAUSED_PROBLEMS, Problem
from schemas.incidents import Incident, Severity

_PREFIX = "unlisted:"


def is_unlisted(incident: Incident) -> bool:
    return incident.subject.startswith(_PREFIX)


class UnlistedDetector(Detector):
    """Shares its kind and its settings with the detector that finds the same trouble in listed GPUs."""

    listens_to = (StatusReported, NodeRemoved, NodeRenamed)
    severity: ClassVar[Severity]

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._since_ms: dict[str, int] = {}

    @abstractmethod
    def hold_s(self, profile: Profile) -> int: ...

    @abstractmethod
    def explain(self, node: Node, problem: Problem) -> Explanation | None:
        """None for a problem that isn't this detector's."""

    @classmethod
    def section(cls) -> str:
        return cls.kind

    def save(self) -> Section:
        return to_section(self._since_ms)

    def restore(self, saved: Section) -> bool:
        self._since_ms = (found := from_section(saved, dict[str, int])) or {}
        return found is not None

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, NodeRenamed):
            if event.old in self._since_ms:
                self._since_ms[event.new] = self._since_ms.pop(event.old)
            return ()
        assert isinstance(event, NodeEvent)
        node, problems = event.node, self.cluster.problems(event.node.name)
        subject, incidents = _PREFIX + node.name, self.cluster.incidents(self.kind)
        if not (problems or node.name in self._since_ms or subject in incidents):
            return ()
        explanation = next(filter(None, (self.explain(node, each) for each in problems)), None)
        if isinstance(event, NodeRemoved) or not explanation:
            self._since_ms.pop(node.name, None)
            if subject not in incidents:
                return ()
            if isinstance(event, NodeRemoved):
                return [Cleared(subject=subject, resolution="node_removed")]
            is_watched = node.gpus and not any(each.kind in PAUSED_PROBLEMS for each in problems)
            return [Cleared(subject=subject, resolution="recovered")] if is_watched else ()
        since_ms = self._since_ms.setdefault(node.name, event.at_ms)
        profile = self.cluster.overrides.profile_for("", (), node.name)
        is_named = f"{self.kind}:{node.name}" in incidents and subject not in incidents
        is_off = profile.sections[self.kind].severity == "off"
        if is_named or is_off or event.at_ms - since_ms < 1000 * self.hold_s(profile):
            return ()
        firing = Firing(
            subject=subject,
            explanation=explanation,
            severity=self.severity,
            profile=profile,
            started_ms=since_ms,
            nodes=(node.name,),
            faults=[GpuFault(node.name, None, self.severity, explanation, since_ms)],
            boot_id=node.boot_id,
        )
        return [firing]
