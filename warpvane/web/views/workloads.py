"""Sums up the units that are allocated to each workload in a pool."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from schemas.usage import USAGE_MINUTES
from warpvane.web.views.models import Gpu, Occupant, Unit, Workload
from warpvane.web.views.nodes import NodeView
from warpvane.web.views.units import Readings


class UnitShare(NamedTuple):
    occupant: Occupant
    gpu: Gpu
    unit: Unit
    readings: Readings
    share: float


def unit_shares(nodes: Iterable[NodeView]) -> Iterator[UnitShare]:
    for placed in nodes:
        for gpu, parts in zip(placed.node.gpus, placed.parts, strict=True):
            for unit, readings in parts:
                for occupant in unit.occupants:
                    yield UnitShare(occupant, gpu, unit, readings, unit.share / len(unit.occupants))


def mean_by_share(values: Iterable[float | None], shares: Iterable[float]) -> float | None:
    total = weight = 0.0
    for value, share in zip(values, shares, strict=True):
        if value is not None:
            total, weight = total + value * share, weight + share
    return round(total / weight, 1) if weight else None


def wholly_idle_since(held: Sequence[UnitShare]) -> datetime | None:
    times = [each.unit.idle_since for each in held if each.unit.idle_since]
    return max(times) if times and len(times) == len(held) else None


def sum_workloads(held: Iterable[UnitShare], minutes_end: datetime) -> list[Workload]:
    groups: dict[tuple[str, str], list[UnitShare]] = defaultdict(list)
    for each in held:
        groups[each.occupant.namespace, each.occupant.workload].append(each)
    return [_workload(own, minutes_end) for _, own in sorted(groups.items())]


def _workload(held: list[UnitShare], minutes_end: datetime) -> Workload:
    who, gpu = held[0].occupant, held[0].gpu
    # SM activity and utilisation can't be averaged together, so SM activity is used wherever there is some.
    measured = [each for each in held if each.readings.basis == "sm_activity"] or held
    shares, first = [each.share for each in measured], measured[0].readings
    minutes, activity_pct = first.minutes, first.activity_pct
    if len(measured) > 1:
        by_minute = zip(*[each.readings.minutes for each in measured], strict=True)
        minutes = tuple([mean_by_share(values, shares) for values in by_minute])[-USAGE_MINUTES:]
        activity_pct = mean_by_share([each.readings.activity_pct for each in measured], shares)
    idle = [each for each in held if each.unit.idle_since]
    own_mib = [each.readings.memory_used_mib for each in held if each.unit.kind != "time_sliced"]
    known_mib = [each for each in own_mib if each is not None]
    return Workload(
        *(gpu.cluster, gpu.pool, gpu.project, who.namespace, who.workload, who.team, who.workload_class),
        units=_count_units(held),
        gpus=round(sum([each.share for each in held]), 4),
        usd_per_hour=_usd_per_hour(held),
        activity_pct=activity_pct,
        basis=first.basis,
        utilization_pct=mean_by_share([o.readings.utilization_pct for o in held], [o.share for o in held]),
        minutes=minutes,
        minutes_end=minutes_end,
        shared=len(own_mib) < len(held),
        memory_used_mib=round(sum(known_mib)) if known_mib else None,
        idle_units=_count_units(idle),
        idle_usd_per_hour=_usd_per_hour(idle),
        idle_since=min([each.unit.idle_since for each in idle if each.unit.idle_since], default=None),
        hung_units=_count_units([each for each in held if each.unit.hung]),
    )


def _count_units(held: Iterable[UnitShare]) -> int:
    """Several of a workload's pods may share one MIG slice."""
    return len({id(each.unit) for each in held})


def _usd_per_hour(held: Iterable[UnitShare]) -> float:
    return round(sum([each.share * each.gpu.usd_per_hour for each in held]), 4)
