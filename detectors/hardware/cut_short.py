"""Reports a plain fault in a recording that ends within the pending period, as a snapshot always will."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence

from detectors.arrays.columns import Bools
from detectors.cluster import Cluster
from detectors.events import Event, Finished, WindowClosed
from detectors.findings import Finding
from detectors.windowed import WindowDetector


class CutShortDetector(WindowDetector):
    """Where the end cuts a suspicion short, the last window is evaluated again with `_has_ended` set."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._last_window: WindowClosed | None = None
        self._has_ended = False

    @abstractmethod
    def _cut_short(self) -> Bools:
        """The GPUs to report although their pending period isn't over."""

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, WindowClosed):
            self._last_window, self._has_ended = event, False
        if not (isinstance(event, Finished) and self._last_window and self._cut_short().any()):
            return super().observe(event)
        self._has_ended = True
        once_more = dataclasses.replace(self._last_window, at_ms=event.at_ms, refresh=False)
        return [*super().observe(once_more), *super().observe(event)]
