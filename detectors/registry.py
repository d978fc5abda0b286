"""Every detector and stage. Their order decides nothing but that of the settings in the manual."""

from collections.abc import Collection, Iterable
from typing import Any

from detectors.base import Detector, Stage
from detectors.hardware.fabric_errors import FabricErrors
from detectors.hardware.gpu_lost import GpuLost, UnlistedGpu
from detectors.hardware.gpus_unadvertised import GpusUnadvertised
from detectors.hardware.link_errors import LinkErrors
from detectors.hardware.logged_fault import LoggedFaults
from detectors.hardware.memory_errors import MemoryErrors
from detectors.hardware.needs_recovery import NeedsRecovery
from detectors.hardware.node_silent import NeverWatched, NodeSilent
from detectors.hardware.overheating import Overheating
from detectors.hardware.power_limit import PowerLimit
from detectors.hardware.repeat_offender import RepeatOffender
from detectors.hardware.throttling import Throttling
from detectors.hardware.xid.detector import Xids
from detectors.rules.detector import Rules
from detectors.rules.settings import Rule
from detectors.rules.shared import SharedFigures
from detectors.scheduling.hotspot import Hotspot
from detectors.scheduling.queue_stalled import QueueStalled
from detectors.workload.baseline_shift import BaselineShift
from detectors.workload.crash_loop import CrashLoop
from detectors.workload.hang import Hang
from detectors.workload.idle_holding import IdleHolding
from detectors.workload.idle_periods import IdlePeriods
from detectors.workload.imbalance import Imbalance
from detectors.workload.kv_cache_full import KvCacheFull
from detectors.workload.memory_leak import MemoryLeak
from detectors.workload.memory_left_behind import MemoryLeftBehind
from detectors.workload.memory_spike import MemorySpike
from detectors.workload.memory_trend import MemoryTrend
from detectors.workload.outlier_run import OutlierRun
from detectors.workload.progress import WorkloadProgress
from detectors.workload.ranks import Barriers
from detectors.workload.slow_replica import SlowReplica
from detectors.workload.underutilized import Underutilized
from schemas.incidents import RULE_KIND

DETECTORS: tuple[type[Detector], ...] = (
    Xids,
    LoggedFaults,
    MemoryErrors,
    LinkErrors,
    FabricErrors,
    NeedsRecovery,
    GpuLost,
    UnlistedGpu,
    NodeSilent,
    NeverWatched,
    GpusUnadvertised,
    Overheating,
    Throttling,
    PowerLimit,
    RepeatOffender,
    IdleHolding,
    Underutilized,
    MemoryLeak,
    MemorySpike,
    MemoryLeftBehind,
    Hang,
    Imbalance,
    SlowReplica,
    KvCacheFull,
    BaselineShift,
    OutlierRun,
    CrashLoop,
    Hotspot,
    QueueStalled,
    Rules,
)
STAGES: tuple[type[Stage[Any]], ...] = (Barriers, IdlePeriods, MemoryTrend, SharedFigures, WorkloadProgress)

# The detector that declares each kind.
BY_KIND = {each.kind: each for each in DETECTORS if not each.other_name}
KINDS = tuple(sorted(BY_KIND))


def lacking(metrics: Collection[str], rules: Iterable[Rule] = ()) -> dict[str, str]:
    """Each kind and rule that these metrics can't show, and what it would need."""
    missing = {
        each.kind: [_any_of(group) for group in each.needs if set(group).isdisjoint(metrics)]
        for each in BY_KIND.values()
    }
    for rule in rules:
        missing[f"{RULE_KIND} {rule.name}"] = [name for name in rule.condition().reads if name not in metrics]
    return {kind: " and ".join(groups) for kind, groups in missing.items() if groups}


def _any_of(metrics: tuple[str, ...]) -> str:
    return " or ".join(metrics) if len(metrics) <= 2 else f"{metrics[0]} or the like"
