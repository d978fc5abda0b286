"""Sums windows into five-minute steps, for each GPU and for each group of GPUs with the same workloads."""

import numpy as np
from msgspec import Struct, field

from detectors.arrays.columns import Column, Columns, Floats, where_true
from detectors.arrays.slots import Slots, roomy
from detectors.arrays.state import Section, from_section, nest, to_section, unnest
from detectors.window import Window
from schemas.metric_history import MEANS, PEAKS, STEP_MS, GpuGroup, MetricStep, gpu_key
from stream_jobs.pipeline.fleet.state import Fleet


class _Sums(Columns):
    sums = Column(np.float32, 0, len(MEANS))
    counts = Column(np.float32, 0, len(MEANS))
    peaks = Column(np.float32, np.nan, len(PEAKS))

    def readings(self) -> Floats:
        return np.vstack([self.sums.T / np.where(self.counts.T, self.counts.T, np.nan), self.peaks.T])


class _ByGpu(_Sums):
    key = Column(np.uint64)
    # The GPU's group at present, and at its last reading in this step. Snapshots store these names.
    tenancy = Column(np.int32, -1)
    measured_under = Column(np.int32, -1)


class _ByGroup(_Sums):
    gpu_windows = Column(np.float64)


class _Saved(Struct):
    start_ms: int
    windows: int
    groups: list[tuple[GpuGroup, int]] = field(name="tenancies")


class MetricHistory:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._gpus, self._groups = _ByGpu(), _ByGroup()
        self._group_slots: Slots[GpuGroup] = Slots()
        # The start of the step under way, and how many windows it has had.
        self._start_ms = self._windows = 0
        self._steps: list[MetricStep] = []
        self._changed_nodes: set[str] = set()
        fleet.growing_columns.append(self._gpus)
        fleet.change_sets.append(self._changed_nodes)

    def add(self, window: Window) -> None:
        self.close_until(window.end_ms - 1)
        self._start_ms, self._windows = (window.end_ms - 1) // STEP_MS * STEP_MS, self._windows + 1
        self._follow()
        now, gpus, groups = window.readings, self._gpus, self._groups
        # Empty slots count towards a spare group at the end.
        size = groups.capacity + 1
        group = gpus.tenancy.astype(np.intp) % size

        def by_group(weights: Floats) -> Floats:
            return np.asarray(np.bincount(group, weights, size)[:-1], float)

        np.copyto(gpus.measured_under, gpus.tenancy, where=now.was_read)
        groups.gpu_windows[:] += by_group((window.placement.since_ms < window.end_ms).astype(float))
        for column, values in enumerate(
            (now.utilization_pct, now.sm_activity_pct, now.power_w, now.clock_mhz)
        ):
            known, values = (values == values).astype(float), np.fmax(values, 0)
            gpus.sums[:, column] += values
            gpus.counts[:, column] += known
            groups.sums[:, column] += by_group(values)
            groups.counts[:, column] += by_group(known)
        for column, values in enumerate((now.memory_peak_mib, now.temperature_c)):
            counts = by_group((values == values).astype(float))
            means = by_group(np.fmax(values, 0)) / np.where(counts, counts, np.nan)
            gpus.peaks[:, column] = np.fmax(gpus.peaks[:, column], values)
            groups.peaks[:, column] = np.fmax(groups.peaks[:, column], means)

    def _follow(self) -> None:
        """Updates each GPU's group, looping only over the nodes on which something has changed."""
        gpus = self._gpus
        gpus.grow(self._fleet.placement.capacity)
        for node in filter(None, map(self._fleet.nodes.get, sorted(self._changed_nodes))):
            shares, number = None, -1
            for gpu in node.gpus.values():
                if gpu.shares != shares:
                    shares = gpu.shares
                    workloads = {(each.allocation.namespace, each.allocation.workload) for each in shares}
                    number = self._group_slots.take(GpuGroup(node.info.pool, tuple(sorted(workloads))))
                gpus.tenancy[gpu.slot] = number
                if not gpus.key[gpu.slot]:
                    gpus.key[gpu.slot] = gpu_key(node.name, gpu.info.id)
        self._changed_nodes.clear()
        if self._group_slots.high_water > self._groups.capacity:
            self._groups.grow(roomy(self._group_slots.high_water))

    def close_until(self, time_ms: int) -> None:
        if time_ms >= self._start_ms + STEP_MS:
            self.close()

    def close(self) -> None:
        """End the step under way, whole or not."""
        if not self._windows:
            return
        gpus, groups, numbers = self._gpus, self._groups, self._group_slots.of
        if len(measured := where_true(gpus.measured_under >= 0)):
            sorted_groups = sorted(numbers)
            taken = np.array([numbers[each] for each in sorted_groups], np.intp)
            places = np.zeros(groups.capacity, np.int32)
            places[taken] = np.arange(len(taken))
            step = MetricStep(
                self._start_ms,
                sorted_groups,
                gpus.key[measured],
                places[gpus.measured_under[measured]],
                gpus.readings()[:, measured],
                groups.gpu_windows[taken] / self._windows,
                groups.readings()[:, taken],
            )
            self._steps.append(step)
        gpus.sums[:] = gpus.counts[:] = self._windows = 0
        gpus.peaks[:], gpus.measured_under[:] = np.nan, -1
        groups.reset(slice(None))
        sizes = np.bincount(gpus.tenancy + 1, minlength=groups.capacity + 1)[1:].tolist()
        for empty in [group for group, number in numbers.items() if not sizes[number]]:
            self._group_slots.release(empty)

    def take(self) -> list[MetricStep]:
        steps, self._steps = self._steps, []
        return steps

    def save(self) -> Section:
        """Saves the step under way. Finished steps go into the same commit as the snapshot."""
        self._gpus.grow(self._fleet.placement.capacity)
        saved = _Saved(self._start_ms, self._windows, sorted(self._group_slots.of.items()))
        return {
            **to_section(saved),
            **nest("gpus", self._gpus.save()),
            **nest("tenancies", self._groups.save()),
        }

    def restore(self, saved: Section) -> bool:
        """If the snapshot doesn't fit, as when history was off, the step under way starts empty."""
        step, gpus, groups = from_section(saved, _Saved), unnest("gpus", saved), unnest("tenancies", saved)
        self._gpus.grow(self._fleet.placement.capacity)
        self._groups.grow(len(groups.get("gpu_windows", ())))
        if step and self._gpus.fits(gpus) and self._groups.restore(groups):
            self._gpus.restore(gpus)
            self._start_ms, self._windows = step.start_ms, step.windows
            self._group_slots = Slots(dict(step.groups))
        self._changed_nodes.update(self._fleet.nodes)
        return True
