"""Memory is still in use on a GPU that is no longer allocated."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, where_true
from detectors.baselines.table import Baselines
from detectors.causes import (
    broke_gpu,
)
from detectors.cluster import Allocation, Gpu, GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Positive, Seconds
from detectors.verdicts import (
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.gpu_models import is_superchip, process_memory_mib
from schemas.incidents import Incident
from schemas.text import digest, duration, listed


class MemoryLeftBehindSettings(DetectorSettings, frozen=True):
    # Above what a display or a daemon takes.
    min_held_mib: Positive = 2048
    """The least that counts."""
    hold_s: Seconds = 600
    """How long it must stay."""
    clear_s: Seconds = 60
    """How long it must be gone."""


class MemoryLeftBehind(WindowDetector):
    kind = "memory_left_behind"
    settings = MemoryLeftBehindSettings
    noun = "memory left behind"
    causes = dict.fromkeys(("xid", "gpu_lost"), broke_gpu)
    precedence = 150
    faults_by = "gpu"
    scope = "node"
    needs = (("memory_used_mib",),)
    also_reads = ("utilization_pct",)

    was_allocated = Column(np.bool_)

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable | None:
        """Each run's leftovers have to be ended by hand, so another run's are other trouble."""
        return (cls.kind, incident.run) if incident.run else None

    def blamed_allocation(self, gpu: Gpu) -> Allocation | None:
        return gpu.former

    def subject_of(self, gpu: Gpu) -> str:
        """A node has an incident for each run that left something there."""
        for incident in self.cluster.incidents_on(self.kind, gpu.node):
            if any(map(gpu.ref.is_same, incident.faulty_gpus)):
                # After a cold start nothing else says who had the GPU.
                return incident.subject.removeprefix(f"{self.kind}:")
        return f"{gpu.node}/{digest(gpu.former.run if gpu.former else gpu.info.id)}"

    def members(self, subject: str) -> Sequence[Gpu]:
        on_node = super().members(subject) or super().members(subject.rpartition("/")[0])
        return [gpu for gpu in on_node if self.subject_of(gpu) == subject]

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.was_allocated[slots] = True

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now = window.readings
        allocated = window.allocated
        self.was_allocated[allocated] = True
        if self.is_quiet(~allocated & (now.memory_floor_mib >= settings.min_held_mib)):
            return None
        free = ~allocated & window.node_status.bindings_known & ~np.isnan(now.memory_floor_mib)
        # Work that was never bound to anyone is somebody's job that we can't name, and not a leftover.
        left = free & (now.memory_floor_mib >= settings.min_held_mib) & (self.was_allocated | now.idle)
        left_mib = self._without_page_cache(window, left)
        left &= left_mib >= settings.min_held_mib
        if self.is_quiet(left):
            return None
        return Verdicts(
            verdict_levels(left, WARNING, free | (allocated & (now.covered_s > 0))),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s),
            partial(_explain, window, left_mib),
            np.nan_to_num(left_mib / np.maximum(now.memory_total_mib, 1)).clip(0, 1),
            # Once the GPU is reallocated, the leftover can't be told apart from the new run's memory.
            adopted=allocated,
        )

    def _without_page_cache(self, window: Window, suspect: Bools) -> Floats:
        """Where Linux manages the memory, only a listed process or work on the GPU shows a leftover."""
        left_mib = window.readings.memory_floor_mib.copy()
        for slot in where_true(suspect & ~window.readings.working).tolist():
            if is_superchip((gpu := self.cluster.gpu(slot)).model):
                processes = self.cluster.notes(gpu.node, window.end_ms).processes
                left_mib[slot] = process_memory_mib(each for each in processes if each.gpu == gpu.info.id)
        return left_mib


def _explain(window: Window, left_mib: Floats, case: Case) -> Explanation:
    memory_mib = float(left_mib[case.slots].sum())
    uuids = {gpu.uuid for gpu in case.gpus}
    processes = {each.pid: each.program for each in case.notes.processes if each.gpu in uuids}
    names = [f"{program or 'a process'} (pid {pid})" for pid, program in processes.items()]
    return Explanation(
        summary=f"{case.names} {case.verb('has', 'have')} had {memory_mib / 1024:.1f} GiB in use"
        f"{f' by {listed(names)}' if names else ''} for {duration(case.suspected_s)} with nobody holding "
        f"{case.verb('it', 'them')}{f', since {case.job} ended' if case.job else ''}.",
        action=case.advise(
            "End what is left (`{list_memory_users}` lists it), or the next job may run "
            "out of memory; if nothing is listed, reset the GPU (`{reset_gpu}`)."
        ),
        blame="application",
        reference="the memory that a display or a daemon takes",
        facts={"memory_used_mib": memory_mib},
        evidence=[window.series("Memory", "MiB", window.history.memory_peak_mib, case.slots)],
    )
