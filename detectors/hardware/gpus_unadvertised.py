"""A node has working GPUs that Kubernetes doesn't offer."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Floats
from detectors.arrays.groups import group_count
from detectors.baselines.table import Baselines
from detectors.causes import (
    near_on_node,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Seconds
from detectors.verdicts import (
    NO_GPUS,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.text import counted, duration


class GpusUnadvertisedSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 600
    """How long they must be missing."""
    clear_s: Seconds = 120
    """How long they must be back."""


class GpusUnadvertised(WindowDetector):
    kind = "gpus_unadvertised"
    settings = GpusUnadvertisedSettings
    noun = "unadvertised GPUs"
    first_command = "{list_gpus}"
    causes = dict.fromkeys(
        ("xid", "gpu_lost", "memory_errors", "needs_recovery", "fabric_errors"), near_on_node
    )
    precedence = 70
    finds_hardware_faults = True
    faults_by = "node"
    scope = "node"

    def has_inputs(self, window: Window) -> bool:
        return bool(np.count_nonzero(window.node_status.ready))

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, node_status = window.readings, window.node_status
        read = now.was_read
        present = group_count(read, node_status.node)
        if self.is_quiet(read & ~(present <= node_status.advertised)):
            return None
        # With DRA no node offers any, so a node that names none is at fault only if its like do.
        unused = group_count(window.allocated, node_status.node) == 0
        expected = unused & (group_count(node_status.advertised > 0, node_status.pool) > 0)
        missing = present - np.where(np.isnan(node_status.advertised) & expected, 0, node_status.advertised)
        evaluated = read & node_status.ready & ~np.isnan(missing)
        return Verdicts(
            verdict_levels(evaluated & (missing > 0), WARNING, evaluated),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s),
            partial(_explain, window, missing),
            np.maximum(missing, 0) / np.maximum(present, 1),
        )


def _explain(window: Window, missing: Floats, case: Case) -> Explanation:
    present = len(case.slots)
    offered = max(present - int(missing[case.slots[0]]), 0)
    return Explanation(
        summary=f"{case.node} has {counted(present, 'working GPU')}, but Kubernetes has offered "
        f"{f'only {offered}' if offered else 'none'} for {duration(case.lasted_s)}.",
        action="Read the log of the device plugin on this node, and restart its pod: it never takes back "
        "a GPU that it once marked unhealthy.",
        blame="driver",
        reference="the GPUs that the node's collector can read",
        cause="some unadvertised" if offered else "none advertised",
        facts={"gpus": present, "advertised_gpus": offered},
        evidence=[window.utilization_series(case.slots)],
        culprits=NO_GPUS if offered else None,
    )
