"""Memory is still held on a GPU that nobody has been given."""

from functools import partial

import numpy as np

from detectors.base import WARNING, Case, Detector, Finding, HoldPolicy, Tuned, Verdicts, verdict_levels
from detectors.baselines import Baselines
from detectors.columns import Column
from detectors.window import Window
from schemas.incidents import Incident
from schemas.text import duration, listed


class MemoryLeftBehind(Detector):
    kind = "memory_left_behind"
    scope = "node"
    needs = (("memory_used_mib",),)
    also_reads = ("utilization_pct",)

    was_held = Column(np.bool_)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.was_held[slots] = True

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        if not window.has("memory_used_mib"):
            return None
        now = window.readings
        held = window.placement.run >= 0
        self.was_held[held] = True
        free = ~held & window.site.bindings_known & ~np.isnan(now.memory_floor_mib)
        # Work that was never bound to anyone is somebody's job that we can't name, and not a leftover.
        left = free & (now.memory_floor_mib >= tuned.min_held_mib) & (self.was_held | now.idle)
        if self.is_quiet(left):
            return None
        return Verdicts(
            verdict_levels(left, WARNING, free | (held & (now.covered_s > 0))),
            now.covered_s,
            HoldPolicy(tuned.hold_s, tuned.clear_s),
            partial(_explain, window),
            np.nan_to_num(now.memory_floor_mib / np.maximum(now.memory_total_mib, 1)).clip(0, 1),
            # Under a new holder the leftover can't be told from that holder's own memory.
            adopted=held,
        )


def _explain(window: Window, case: Case) -> Finding:
    memory_mib = float(window.readings.memory_floor_mib[case.slots].sum())
    uuids = {gpu.uuid for gpu in case.gpus}
    processes = {each.pid: each.program for each in case.notes.processes if each.gpu in uuids}
    names = [f"{program or 'a process'} (pid {pid})" for pid, program in processes.items()]
    gpus = ",".join(gpu.argument for gpu in case.gpus)
    return Finding(
        summary=f"{case.names} {case.verb('has', 'have')} had {memory_mib / 1024:.1f} GiB in use"
        f"{f' by {listed(names)}' if names else ''} for {duration(case.held_s)} with nobody holding "
        f"{case.verb('it', 'them')}{f', since {case.job} ended' if case.job else ''}.",
        action=f"End what is left (`fuser -v /dev/nvidia*` lists it), or the next job may run out of "
        f"memory; if nothing is listed, reset the GPU (`nvidia-smi -r -i {gpus}`).",
        blame="application",
        reference="the memory that a display or a daemon takes",
        facts={"memory_used_mib": memory_mib},
        evidence=[window.series("Memory", "MiB", window.history.memory_peak_mib, case.slots)],
    )
