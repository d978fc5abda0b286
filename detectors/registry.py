"""The detectors that judge windows."""

from collections.abc import Collection

from detectors.base import Detector
from detectors.hardware import repeat_offender, xid
from detectors.hardware.gpu_lost import GpuLost
from detectors.hardware.gpus_unadvertised import GpusUnadvertised
from detectors.hardware.link_errors import LinkErrors
from detectors.hardware.memory_errors import MemoryErrors
from detectors.hardware.node_silent import NodeSilent
from detectors.hardware.overheating import Overheating
from detectors.hardware.power_limit import PowerLimit
from detectors.hardware.throttling import Throttling
from detectors.scheduling import words
from detectors.scheduling.hotspot import Hotspot
from detectors.workload import crash_loop
from detectors.workload.baseline_shift import BaselineShift
from detectors.workload.hang import Hang
from detectors.workload.idle_holding import IdleHolding
from detectors.workload.imbalance import Imbalance
from detectors.workload.memory_leak import MemoryLeak
from detectors.workload.memory_left_behind import MemoryLeftBehind
from detectors.workload.memory_spike import MemorySpike
from detectors.workload.outlier_run import OutlierRun
from detectors.workload.underutilized import Underutilized

# The hang detector is first, because it tells the others which runs are only waiting.
DETECTORS: tuple[type[Detector], ...] = (
    Hang,
    MemoryErrors,
    LinkErrors,
    GpuLost,
    NodeSilent,
    GpusUnadvertised,
    Overheating,
    Throttling,
    PowerLimit,
    IdleHolding,
    Underutilized,
    MemoryLeak,
    MemorySpike,
    MemoryLeftBehind,
    Imbalance,
    BaselineShift,
    OutlierRun,
    Hotspot,
)
# With those that are judged on events.
KINDS = tuple(
    sorted({xid.KIND, crash_loop.KIND, repeat_offender.KIND, words.KIND, *(each.kind for each in DETECTORS)})
)


def lacking(metrics: Collection[str]) -> dict[str, str]:
    """Each kind that these metrics can't show, and what it would need."""
    missing = {
        each.kind: [_any_of(group) for group in each.needs if set(group).isdisjoint(metrics)]
        for each in DETECTORS
        if not each.section
    }
    return {kind: " and ".join(groups) for kind, groups in missing.items() if groups}


def _any_of(metrics: tuple[str, ...]) -> str:
    return " or ".join(metrics) if len(metrics) <= 2 else f"{metrics[0]} or the like"
