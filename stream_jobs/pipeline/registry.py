"""The detectors that judge windows."""

from collections.abc import Collection

from detectors.base import Detector
from detectors.idle_holding import IdleHolding
from detectors.imbalance import Imbalance
from detectors.memory_leak import MemoryLeak
from detectors.throttling import Throttling
from stream_jobs.pipeline.settings import DetectionSettings


def make_detectors(settings: DetectionSettings) -> list[Detector]:
    """Causes come before their symptoms, so that both can open in one window and be linked."""
    return [
        Throttling(settings.throttling),
        MemoryLeak(settings.memory_leak),
        Imbalance(settings.imbalance),
        IdleHolding(settings.idle_holding),
    ]


def lacking(metrics: Collection[str]) -> dict[str, str]:
    """Each kind that these metrics can't show, and what it would need."""
    needs = {detector.kind: detector.needs for detector in make_detectors(DetectionSettings())}
    missing = {kind: [name for name in names if name not in metrics] for kind, names in needs.items()}
    return {kind: " and ".join(names) for kind, names in missing.items() if names}
