"""Adds what was learned from a cluster's past to what its owner has learned since."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from msgspec.structs import replace
from sqlalchemy import Connection

from schemas.store import Baseline, DayPeaks
from sinks.database import tables
from sinks.database.connection import Database
from sinks.history.baselines import BaselineScope, changed_rows, read_baselines

_SUMS = ("gpu_s", "run_s", "worked_s")
_HIGHS = ("memory_mib", "card_mib", "utilization_pct", "load_pct", "gpus", "used_gpus", "divided")
_BANDS = ("utilization_s", "load_s")


def write_earlier_baselines(
    database: Database, connection: Connection, cluster: str, earlier: Sequence[Baseline]
) -> None:
    """The caller ends the owner's epoch, so that it can't write back what it has in memory."""
    later = [baseline for _, baseline in read_baselines(connection, BaselineScope(cluster))]
    rows, _ = changed_rows(connection, cluster, merged(earlier, later))
    database.upsert(connection, tables.baselines, rows)


def merged(earlier: Iterable[Baseline], later: Iterable[Baseline]) -> list[Baseline]:
    both = {(each.workload, each.model): each for each in earlier}
    for each in later:
        key = each.workload, each.model
        both[key] = _joined(both[key], each) if key in both else each
    today = max((peaks.day for each in both.values() for peaks in each.peaks), default=0)
    return [replace(each, peaks=tuple(_closed(day, today) for day in each.peaks)) for each in both.values()]


def _joined(earlier: Baseline, later: Baseline) -> Baseline:
    """Of two means, the one with more observation behind it stands."""
    levels = sorted([*later.levels.items(), *earlier.levels.items()], key=lambda pair: pair[1].learned_s)
    days = {each.day: each for each in earlier.peaks}
    days |= {each.day: _added(days[each.day], each) if each.day in days else each for each in later.peaks}
    return replace(
        later,
        used_ms=max(earlier.used_ms, later.used_ms),
        levels=dict(levels),
        runs=earlier.runs + later.runs,
        peaks=tuple(days[day] for day in sorted(days)),
        packed_hours=earlier.packed_hours or later.packed_hours,
    )


def _added(earlier: DayPeaks, later: DayPeaks) -> DayPeaks:
    def both(name: str) -> tuple[int, int]:
        return getattr(earlier, name), getattr(later, name)

    bands = {
        name: tuple(map(sum, zip_longest(getattr(earlier, name), getattr(later, name), fillvalue=0)))
        for name in _BANDS
    }
    sums, highs = {name: sum(both(name)) for name in _SUMS}, {name: max(both(name)) for name in _HIGHS}
    return replace(later, **sums, **highs, **bands)


def _closed(peaks: DayPeaks, today: int) -> DayPeaks:
    """A day that still has its bands is taken for the present one, and a cluster has only one of those."""
    return peaks if peaks.day == today else replace(peaks, utilization_s=(), load_s=())
