"""A node has stopped reporting while the rest of its cluster goes on."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Column, Floats
from detectors.arrays.groups import group_count
from detectors.baselines.table import Baselines
from detectors.causes import (
    broke_node,
)
from detectors.cluster import GpuSettings, Node, model_on
from detectors.findings import Explanation
from detectors.hardware.unlisted import UnlistedDetector
from detectors.settings import DetectorSettings, Profile, Seconds
from detectors.verdicts import (
    CRITICAL,
    NO_GPUS,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.cluster import Problem
from schemas.incidents import Severity
from schemas.text import counted, duration
from schemas.vendors import vendor_of

_MISSED_SAMPLES = 3
_LOG_GAP_MS = 60_000
_NO_LIBRARY = (
    "collector has no driver library",
    "The driver is loaded, so don't reboot. Run `warpvane doctor` where the collector runs for the fix.",
)


class NodeSilentSettings(DetectorSettings, frozen=True):
    # Less than a hang's `hold_s`, so that the page names the node that died and not the job that it stalled.
    hold_s: Seconds = 240
    """The silence that counts, and never less than three samples."""
    unused_hold_s: Seconds = 600
    """The same for a node that holds no work."""


class NodeSilent(WindowDetector):
    kind = "node_silent"
    settings = NodeSilentSettings
    noun = "a silent node"
    first_command = "warpvane status"
    causes = dict.fromkeys(("xid", "gpu_lost", "memory_errors", "needs_recovery"), broke_node)
    precedence = 50
    finds_hardware_faults = True
    faults_by = "node"
    scope = "node"
    also_reads = ("utilization_pct",)

    # The last moment at which its silence meant nothing.
    excused_ms = Column(np.float64, np.nan)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        node_status = window.node_status
        # When the whole log was silent, or a source is, no one node's silence means anything.
        gap_ms = window.end_ms - window.length_s * 1000 - window.previous_end_ms
        if gap_ms > _LOG_GAP_MS:
            self.excused_ms[gap_ms > 2 * node_status.interval_ms] = window.end_ms
        self.excused_ms[node_status.source_down] = window.end_ms
        # A collector that can't reach its exporter still sends, but has no readings.
        np.fmax(self.excused_ms, node_status.heard_ms, out=self.excused_ms, where=~node_status.exporter_down)
        self.excused_ms[node_status.exporter_down & np.isnan(self.excused_ms)] = window.end_ms
        silent_s = (window.end_ms - self.excused_ms) / 1000
        if self.is_quiet(silent_s >= np.minimum(settings.hold_s, settings.unused_hold_s)):
            return None

        in_use = group_count(window.allocated, node_status.node) > 0
        hold_s = np.where(in_use, settings.hold_s, settings.unused_hold_s)
        suspect = silent_s >= np.maximum(hold_s, _MISSED_SAMPLES * node_status.interval_ms / 1000)
        # A collector that says goodbye was stopped on purpose, which matters only if its node stays up.
        suspect &= (group_count(~node_status.paused, node_status.node) > 0) | node_status.ready
        back = (node_status.heard_ms >= window.end_ms - window.length_s * 1000) & ~node_status.exporter_down
        # Where the node is known to be up, only the watch on it is lost, and not its work.
        down = ~node_status.ready & ~node_status.exporter_down
        at_once = np.zeros(self.capacity)
        return Verdicts(
            verdict_levels(suspect, np.where(down & in_use, CRITICAL, WARNING), back),
            np.full(self.capacity, min(gap_ms, _LOG_GAP_MS) / 1000 + window.length_s),
            PendingPolicy(at_once, at_once, critical_after_s=0),
            partial(_explain, window, silent_s),
            1.0 * down,
            unwatched=node_status.stopped,
        )


class NeverWatched(UnlistedDetector):
    """A collector that has never had the driver's library lists no GPU that could be missed."""

    kind = NodeSilent.kind
    other_name = "never_watched"
    settings = NodeSilentSettings
    severity = Severity.WARNING

    def hold_s(self, profile: Profile) -> int:
        return profile.of(NodeSilentSettings).unused_hold_s

    def explain(self, node: Node, problem: Problem) -> Explanation | None:
        if node.gpus or problem.kind != "library_missing":
            return None
        cause, action = _NO_LIBRARY
        library = vendor_of(model_on(node)).library
        summary = f"{node.name}'s collector has no {library} library, so nobody has ever watched its GPUs."
        return Explanation(summary, action, "unknown", "what the node's collector says", cause)


def _explain(window: Window, silent_s: Floats, case: Case) -> Explanation:
    node_status, slot = window.node_status, case.slots[0]
    lasted, gpus = duration(silent_s[slot]), counted(len(case.members), "GPU")
    if any(each.kind == "library_missing" for each in case.notes.problems):
        cause, action = _NO_LIBRARY
        summary = (
            f"{case.node}'s collector has had no {case.vendor.library} library for {lasted}, "
            f"so nobody watches its {gpus}."
        )
    elif node_status.exporter_down[slot]:
        cause, action = (
            "exporter unreachable",
            f"Restart {case.vendor.exporter} on the node, and read its log.",
        )
        # No collector on the node shows that it still runs.
        if node_status.is_relayed[slot] and not node_status.ready[slot]:
            action = f"Check that the node is up. If so, restart its {case.vendor.exporter} and read its log."
        summary = (
            f"{case.node} has had no answer from its exporter for {lasted}, so nobody watches its {gpus}."
        )
    elif node_status.ready[slot]:
        cause, action = (
            "collector silent",
            "Read the collector's log on the node, and check its path to Kafka.",
        )
        summary = (
            f"{case.node} has sent nothing for {lasted} though it is Ready, so nobody watches its {gpus}."
        )
    else:
        cause, action = (
            "node down",
            "Check the node's power, console and network. If it is up, restart its collector.",
        )
        summary = f"{case.node} and its {gpus} have sent nothing for {lasted}, while other nodes report."
    return Explanation(
        summary,
        action,
        blame="unknown",
        reference="the cluster's other nodes",
        cause=cause,
        facts={"silent_s": silent_s[slot]},
        evidence=[window.utilization_series(case.slots)],
        started_ms=window.end_ms - int(silent_s[slot] * 1000),
        culprits=NO_GPUS,
        blocks_job=cause == "node down",
    )
