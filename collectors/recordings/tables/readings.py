"""Turns a table's numeric columns into the metrics that a collector would have sent."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.tables.cells import Cells
from collectors.recordings.tables.columns import Column
from collectors.recordings.tables.rows import Metrics
from collectors.recordings.tables.units import Unit
from collectors.recordings.tables.unreadable_gpus import FAULT
from schemas.health import DRAIN_AND_RESET, FABRIC_PARTS, RESET, FabricState
from schemas.metrics import FALLBACKS
from schemas.vendors import SLOWDOWN_REASONS

_REASON_BITS = {f"reason_{name}": bit for name, bit in SLOWDOWN_REASONS.items()}


class Readings:
    def __init__(self, columns: Iterable[Column], delimiter: str) -> None:
        self._cells = {
            column.meaning.field: (column.position, Cells(column.meaning, delimiter)) for column in columns
        }
        self.by_position = list(self._cells.values())

    @cached_property
    def guessed_units(self) -> dict[str, Unit | None]:
        """To be asked once every row has been read."""
        return {field: cells.guessed_unit for field, (_, cells) in self._cells.items()}

    def settle(self, values: NDArray[np.float64]) -> Metrics:
        """`values` has a column for each of ours, and then the row's fault."""
        metrics = {
            field: cells.settle(column, self.guessed_units[field])
            for (field, (_, cells)), column in zip(self._cells.items(), values.T, strict=False)
        }
        _complete_memory(metrics)
        _combine(metrics, "clock_reasons", _REASON_BITS, np.add)
        _complete_health(metrics)
        for metric, fallback in FALLBACKS.items():
            _fill(metrics, metric, metrics.pop(fallback, None))
        # MIG has no utilisation, and engine activity means the same.
        _fill(metrics, "utilization_pct", metrics.get("engine_activity_pct"))
        if "utilization_pct" not in metrics:
            _fill(metrics, "utilization_pct", metrics.get("sm_activity_pct"))
        return metrics | {FAULT: values[:, -1]}


def _fill(metrics: Metrics, name: str, values: NDArray[np.float64] | None) -> None:
    if values is not None:
        metrics[name] = np.where(np.isnan(own := metrics.get(name, values)), values, own)


def _combine(metrics: Metrics, name: str, weights: Mapping[str, int], join: np.ufunc) -> None:
    """Makes one metric of its parts, which are taken out. It is missing only where all of them are."""
    if parts := [metrics.pop(field) * weight for field, weight in weights.items() if field in metrics]:
        _fill(metrics, name, np.where(np.isnan(parts).all(axis=0), np.nan, join.reduce(np.nan_to_num(parts))))


def _complete_health(metrics: Metrics) -> None:
    _combine(metrics, "repair_pending", {"channel_repair_pending": 1, "tpc_repair_pending": 1}, np.maximum)
    reset_flags = {"reset_required": RESET, "drain_and_reset_recommended": DRAIN_AND_RESET}
    _combine(metrics, "recovery_action", reset_flags, np.maximum)
    mask_weights = {f"fabric_{part}": 1 << first_bit for part, first_bit in FABRIC_PARTS.items()}
    _combine(metrics, "fabric_health_mask", mask_weights, np.add)
    status, state = metrics.pop("fabric_status", None), metrics.get("fabric_state")
    if status is not None and state is not None:
        metrics["fabric_state"] = np.where(
            (state == FabricState.JOINED) & (status > 0), FabricState.FAILED, state
        )


def _complete_memory(metrics: Metrics) -> None:
    free_mib, used_pct = metrics.pop("memory_free_mib", None), metrics.pop("memory_used_pct", None)
    reserved_mib = np.nan_to_num(metrics.pop("memory_reserved_mib", 0))
    used_mib, total_mib = metrics.get("memory_used_mib"), metrics.get("memory_total_mib")
    if used_mib is not None:
        if free_mib is not None:
            metrics.setdefault("memory_total_mib", used_mib + free_mib + reserved_mib)
    elif total_mib is not None and free_mib is not None:
        metrics["memory_used_mib"] = np.maximum(total_mib - free_mib - reserved_mib, 0)
    elif total_mib is not None and used_pct is not None:
        metrics["memory_used_mib"] = total_mib * used_pct / 100
