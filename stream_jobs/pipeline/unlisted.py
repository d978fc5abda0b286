"""GPUs that were already broken when their node was first heard from, and so are in no inventory."""

from msgspec.structs import replace

from detectors.hardware.gpu_lost import GpuLost, explain_unlisted
from schemas.cluster import GPU_PROBLEMS, Problem
from schemas.incidents import Severity
from stream_jobs.pipeline.directory import Directory
from stream_jobs.pipeline.drafts import new_incident, with_finding
from stream_jobs.pipeline.fleet import Node
from stream_jobs.pipeline.incidents.tracker import IncidentBook
from stream_jobs.pipeline.overrides import Tuning

_PREFIX = "unlisted:"
# A driver that is merely missing is left out, since that is how a node with no GPUs looks.
_BROKEN_DRIVER = ("driver_mismatch", "driver_hung")


class Unlisted:
    def __init__(self, directory: Directory, tuning: Tuning, book: IncidentBook) -> None:
        self._directory = directory
        self._tuning = tuning
        self._book = book

    def note_status(self, node: Node, now_ms: int) -> None:
        """Collectors restate their problems every minute, which is the only timer that this needs."""
        incidents = self._book.of_kind(GpuLost.kind)
        incident, problems = incidents.get(_PREFIX + node.name), self._directory.problems(node.name)
        broken = [each for each in problems if _is_unlisted(each, node)]
        if not broken:
            node.broken_since_ms = None
            if (
                incident
                and node.gpus
                and not any(each.kind in ("stopped", "driver_released") for each in problems)
            ):
                self._book.resolve(incident, now_ms, "recovered")
            return
        since_ms = node.broken_since_ms = node.broken_since_ms or now_ms
        profile = self._tuning.profile_for("", ())
        settings = profile.settings.gpu_lost
        named = f"{GpuLost.kind}:{node.name}" in incidents and not incident
        if named or settings.severity == "off" or now_ms - since_ms < 1000 * settings.hold_s:
            return
        incident = incident or new_incident(
            self._book.cluster, GpuLost.kind, _PREFIX + node.name, since_ms, now_ms
        )
        incident = replace(
            with_finding(incident, explain_unlisted(node.name, broken[0])),
            severity=Severity.CRITICAL,
            nodes=(node.name,),
        )
        self._book.put(profile.stamp(incident, GpuLost.kind, now_ms), now_ms, affirmed=True)

    def end(self, node: Node, at_ms: int) -> None:
        if incident := self._book.of_kind(GpuLost.kind).get(_PREFIX + node.name):
            self._book.resolve(incident, at_ms, "node_removed")


def _is_unlisted(problem: Problem, node: Node) -> bool:
    if problem.kind in _BROKEN_DRIVER:
        return not node.gpus
    # A GPU that has dropped out of the inventory is the likelier subject, and has an incident of its own.
    known = problem.gpu or any(gpu.dropped_ms for gpu in node.gpus.values())
    return problem.kind in GPU_PROBLEMS and not known
