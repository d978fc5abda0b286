"""What one rule sees of a window, and the baselines that it learns from it."""

import numpy as np

from detectors.arrays.columns import Bools, Floats
from detectors.baselines.table import Baselines
from detectors.rules.expression import unknown_metric
from detectors.rules.shared import SharedFigures, median_of_peers
from detectors.window import Window
from schemas.metrics import METRICS


class WindowGpus:
    def __init__(self, window: Window, baselines: Baselines, rule: str) -> None:
        self.covered_s = window.readings.covered_s.copy()
        self.allocated = window.placement.run >= 0
        self._window = window
        self._baselines = baselines
        self._rule = rule
        self._asked_metrics: set[str] = set()
        self._asked_baselines: set[str] = set()

    def metric(self, name: str) -> Floats:
        if name not in METRICS:
            raise ValueError(unknown_metric(name))
        self._asked_metrics.add(name)
        return self._window.readings.metric(name)

    def peers(self, values: Floats) -> Floats:
        window = self._window
        for name in self._asked_metrics:
            if values is window.readings.metric(name):
                return window.of(SharedFigures).peers(window, name)
        return median_of_peers(window, np.broadcast_to(np.asarray(values, np.float64), self.allocated.shape))

    def baseline(self, name: str) -> Floats:
        self.metric(name)
        self._asked_baselines.add(name)
        return self._baselines.of_rule(self._rule, name, self._window.placement.baseline)

    def learn(self, healthy: Bools) -> None:
        """Start-up and pauses would pull a mean away from what the workload does when it works."""
        for name in self._asked_baselines:
            working = healthy & ~self._window.readings.idle
            self._baselines.learn_for_rule(self._rule, name, self._window, self.metric(name), working)
