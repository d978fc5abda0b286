"""Runs the stages and the detectors, and hands their findings to the incident tracker."""

from collections import defaultdict
from collections.abc import Collection

from detectors import registry
from detectors.arrays.columns import Columns
from detectors.base import Detector
from detectors.events import Event, FoundFleetWide, GpusReleased, TroubleSeen, WindowClosed
from detectors.rules.detector import for_rule
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.cluster import ClusterNode
from stream_jobs.pipeline.accounting.usage import UsageTracker
from stream_jobs.pipeline.detector_context import DetectorContext
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.incidents.index import Index
from stream_jobs.pipeline.incidents.publisher import Publisher
from stream_jobs.pipeline.incidents.tracker import Tracker
from stream_jobs.pipeline.incidents.unrepaired import Unrepaired
from stream_jobs.pipeline.overrides import Overrides
from stream_jobs.pipeline.settings import DetectionSettings


class Detection:
    def __init__(
        self, name: str, settings: DetectionSettings, model: ClusterModel, usage: UsageTracker
    ) -> None:
        self.index = Index()
        self.overrides = Overrides(name, settings, model.fleet)
        self.publisher = Publisher(self.index, model.fleet)
        self._cluster = cluster = DetectorContext(model, usage, self.overrides, self.index)
        self.tracker = Tracker(name, settings, self.index, self.publisher, cluster, model.status)
        self._unrepaired = Unrepaired(model, self.index)
        self._stages = [stage() for stage in registry.STAGES]
        rules = [for_rule(each) for each in settings.rules if self.overrides.has_rule(each.name)]
        self._detectors = [each(cluster) for each in (*registry.DETECTORS, *rules)]
        cluster.baselines.keep_rules({rule.name for rule in settings.rules})
        self._listeners: dict[type[Event], list[Detector]] = defaultdict(list)
        for detector in self._detectors:
            for event in detector.listens_to:
                self._listeners[event].append(detector)
        self.tracker.detectors = {each.kind: each for each in self._detectors if not each.other_name}
        # The stages and detectors, by their names in a snapshot.
        self.parts: dict[str, Columns] = {each.name: each for each in self._stages}
        self.parts |= {each.name(): each for each in self._detectors}

    def window_detectors(self, kinds: Collection[str]) -> list[WindowDetector]:
        return [each for each in self._detectors if isinstance(each, WindowDetector) and each.kind in kinds]

    def dispatch(self, event: Event) -> None:
        for detector in self._listeners[type(event)]:
            if findings := detector.observe(event):
                self.tracker.take(detector, findings, event.at_ms)

    def release(self, event: GpusReleased) -> None:
        self.dispatch(event)
        for stage in self._stages:
            stage.reset(event.slots)

    def follow_node(self, before: ClusterNode, after: ClusterNode, at_ms: int) -> None:
        if self._unrepaired.note_change(before, after, at_ms):
            self.tracker.raise_unrepaired(self._unrepaired, None, at_ms)

    def evaluate(self, window: Window, at_ms: int, refresh: bool, is_last: bool) -> None:
        """Adds what the stages work out to the window."""
        self._cluster.unmuted = unmuted = self.tracker.lift_mutes(at_ms)
        for own in self._unrepaired.awaited(window):
            unmuted.setdefault(own.kind, set()).add(own.subject)
        # All at once, since no stage may depend on another.
        window.results.update({type(each): each.run(window, self._cluster, refresh) for each in self._stages})
        self.dispatch(WindowClosed(at_ms, window, refresh, is_last))
        self.tracker.follow_outages(window, at_ms)
        self.tracker.raise_unrepaired(self._unrepaired, window, at_ms)
        if refresh:
            self.tracker.end_abandoned(at_ms)

    def publish(self, at_ms: int) -> None:
        for incident in self.tracker.seen():
            self.dispatch(TroubleSeen(at_ms, incident))
        for incident in self.tracker.publish():
            self.dispatch(FoundFleetWide(at_ms, incident))
