"""Runs the stages and the detectors, and hands their findings to the incident tracker."""

import dataclasses
from collections import defaultdict

from detectors import registry
from detectors.arrays.columns import Columns
from detectors.base import Detector
from detectors.events import Event, FoundFleetWide, GpusReleased, TroubleSeen, WindowClosed
from detectors.window import Window
from stream_jobs.pipeline.detector_context import DetectorContext
from stream_jobs.pipeline.incidents.tracker import Tracker


class Detection:
    def __init__(self, cluster: DetectorContext, tracker: Tracker) -> None:
        self._cluster = cluster
        self._tracker = tracker
        self._stages = [stage() for stage in registry.STAGES]
        self._detectors = [detector(cluster) for detector in registry.DETECTORS]
        self._listeners: dict[type[Event], list[Detector]] = defaultdict(list)
        for detector in self._detectors:
            for event in detector.listens_to:
                self._listeners[event].append(detector)
        tracker.detectors = {each.kind: each for each in self._detectors if not each.other_name}
        # By their names in a snapshot.
        self.parts: dict[str, Columns] = {each.name: each for each in self._stages}
        self.parts |= {each.name(): each for each in self._detectors}

    def dispatch(self, event: Event) -> None:
        for detector in self._listeners[type(event)]:
            if findings := detector.observe(event):
                self._tracker.take(detector, findings, event.at_ms)

    def release(self, event: GpusReleased) -> None:
        self.dispatch(event)
        for stage in self._stages:
            stage.reset(event.slots)

    def evaluate(self, window: Window, at_ms: int, refresh: bool) -> None:
        self._cluster.unmuted = self._tracker.lift_mutes(at_ms)
        results = {type(stage): stage.run(window, self._cluster, refresh) for stage in self._stages}
        window = dataclasses.replace(window, results=results)
        self.dispatch(WindowClosed(at_ms, window, refresh))
        self._tracker.follow_outages(window, at_ms)
        if refresh:
            self._tracker.end_abandoned(at_ms)

    def publish(self, at_ms: int) -> None:
        for incident in self._tracker.seen():
            self.dispatch(TroubleSeen(at_ms, incident))
        for incident in self._tracker.publish():
            self.dispatch(FoundFleetWide(at_ms, incident))
