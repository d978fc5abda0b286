"""What rules have in common in one window. A hundred rules mostly read the same few metrics."""

from typing import Self

import numpy as np

from detectors.arrays.columns import Column, Floats, Ints
from detectors.arrays.groups import GroupStats
from detectors.arrays.state import Section
from detectors.base import Stage
from detectors.cluster import Cluster
from detectors.window import HISTORY_WINDOWS, Window

_RING = Column(np.float32, np.nan, HISTORY_WINDOWS)


class SharedFigures(Stage["SharedFigures"]):
    """Works out each figure when the first rule asks for it, so it costs nothing where there are no rules."""

    name = "rule_figures"

    def __init__(self) -> None:
        super().__init__()
        # The last windows of each figure that is charted, and the same for those written in this window.
        self._rings: dict[str, Floats] = {}
        self._written: dict[str, Floats] = {}
        self._peers: dict[str, Floats] = {}

    def run(self, window: Window, cluster: Cluster, refresh: bool) -> Self:
        # A figure that no rule has charted in the last window is forgotten.
        self._rings, self._written, self._peers = self._written, {}, {}
        return self

    def chart(self, window: Window, key: str, values: Floats) -> Floats:
        """Adds this window's values to the figure's ring buffer, and returns that."""
        if key not in self._written:
            self._written[key] = self._rings.pop(key) if key in self._rings else _RING.blank(self.capacity)
            window.write(self._written[key], values)
        return self._written[key]

    def peers(self, window: Window, metric: str) -> Floats:
        if metric not in self._peers:
            self._peers[metric] = median_of_peers(window, window.readings.metric(metric))
            self._peers[metric].flags.writeable = False
        return self._peers[metric]

    def grow(self, capacity: int) -> None:
        if (added := capacity - self.capacity) > 0:
            self._written = {
                key: np.vstack([ring, _RING.blank(added)]) for key, ring in self._written.items()
            }
        super().grow(capacity)

    def reset(self, slots: Ints | list[int] | slice) -> None:
        for ring in self._written.values():
            ring[slots] = np.nan

    def save(self) -> Section:
        return self._written

    def restore(self, saved: Section) -> bool:
        if fits := all(ring.shape == (self.capacity, HISTORY_WINDOWS) for ring in saved.values()):
            self._written = dict(saved)
        return fits


def median_of_peers(window: Window, values: Floats) -> Floats:
    return GroupStats(values, window.placement.peers).median_of_others(values)
