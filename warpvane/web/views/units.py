"""Divides each GPU into what can be allocated, and says what state each part is in."""

from collections.abc import Iterator, Sequence, Set
from datetime import datetime
from typing import NamedTuple

from detectors.scheduling.causes import IDLE_AFTER_MS
from detectors.scheduling.work import gpu_units
from schemas.clock import to_datetime
from schemas.cluster import ClusterNode
from schemas.events import IDLE_UTILIZATION_PCT, Slice
from schemas.usage import USAGE_MINUTES, AllocatedShare, GpuUsage
from warpvane.web.views.models import Basis, Minutes, Occupant, Unit, UnitKind, UnitState

WARM_PCT, CONTENDED_PCT = 85, 95
# A node may advertise any number.
_MAX_SLOTS = 128
# Shares are rounded, so less than this is no part of a GPU.
_LEAST_SHARE = 0.005
_NO_MINUTES: Minutes = (None,) * USAGE_MINUTES


class Readings(NamedTuple):
    minutes: Minutes
    basis: Basis
    activity_pct: float | None
    utilization_pct: float | None
    idle_since_ms: int | None
    memory_used_mib: float | None


class Part(NamedTuple):
    unit: Unit
    readings: Readings


def _latest(minutes: Minutes) -> float | None:
    """At an interval of a minute, one minute may have no sample."""
    return minutes[-2] if minutes[-1] is None else minutes[-1]


def whole_readings(gpu: GpuUsage) -> Readings:
    utilization_pct, rest = _latest(gpu.utilization_pct), (gpu.idle_since_ms, gpu.memory_used_mib)
    if (sm_pct := _latest(gpu.sm_activity_pct)) is not None:
        return Readings(gpu.sm_activity_pct, "sm_activity", sm_pct, utilization_pct, *rest)
    plain = Readings(gpu.utilization_pct, "utilization", utilization_pct, utilization_pct, *rest)
    return _summed_over_slices(gpu, plain) if gpu.slices else plain


def _summed_over_slices(gpu: GpuUsage, plain: Readings) -> Readings:
    """A MIG GPU's own utilisation is that of its busiest slice, which says little of the rest."""
    own = [(each.share, _slice_readings(gpu, each, plain)) for each in gpu.slices]
    if not (known := [(share, each) for share, each in own if each.activity_pct is not None]):
        return plain
    # Compute that is in no slice does no work. A slice with no reading is left out.
    seen = max(1 - sum(share for share, _ in own), 0) + sum(share for share, _ in known)
    activity_pct = sum(share * (each.activity_pct or 0) for share, each in known) / max(seen, _LEAST_SHARE)
    basis: Basis = "sm_activity" if all(o.basis == "sm_activity" for _, o in known) else "utilization"
    return plain._replace(basis=basis, activity_pct=round(activity_pct, 1))


def _slice_readings(gpu: GpuUsage, piece: Slice, whole: Readings) -> Readings:
    own = next((each for each in gpu.slice_usage if each.instance == piece.instance), None)
    minutes = own.activity_pct if own else _NO_MINUTES
    idle_since_ms = own.idle_since_ms if own and own.idle_since_ms else whole.idle_since_ms
    now_pct = _latest(minutes)
    basis: Basis = "sm_activity" if "sm_activity_pct" in piece.metrics else "utilization"
    return Readings(minutes, basis, now_pct, now_pct, idle_since_ms, piece.metrics.get("memory_used_mib"))


def slots_by_gpu(gpus: Sequence[GpuUsage], listed: ClusterNode | None) -> list[int]:
    """How many time slices each of a node's GPUs is offered as. 1 is whole, or not known."""
    if not listed or listed.sharing not in ("time_slicing", "mps"):
        return [1] * len(gpus)
    offered = gpu_units(listed.advertised)
    renamed = sum(count for name, count in offered.items() if name.endswith(".shared"))
    # With both resource names on offer, some GPUs are whole. Only their allocations say which.
    whole = min(int(sum(offered.values()) - renamed), len(gpus) - 1) if renamed else 0
    by_share = sorted(gpus, key=lambda gpu: -max((each.share for each in gpu.allocations), default=0.99))
    wholes = {gpu.id for gpu in by_share[:whole]}
    slots = round((renamed or sum(offered.values())) / (len(gpus) - whole)) if gpus else 1
    return [1 if gpu.id in wholes else min(max(slots, 1), _MAX_SLOTS) for gpu in gpus]


class Divider:
    """Divides the GPUs of one node, as of one time, into units."""

    def __init__(self, at_ms: int, takes_work: bool, hung_runs: Set[str | None]) -> None:
        self._at_ms, self._hung_runs = at_ms, hung_runs
        self._vacant: UnitState = "free" if takes_work else "unavailable"

    def parts(self, gpu: GpuUsage, slots: int, whole: Readings, broken: bool) -> list[Part]:
        vacant = "unavailable" if broken else self._vacant if gpu.allocations_known else "unknown"
        if gpu.slices:
            return list(self._slices(gpu, whole, vacant))
        allocations = gpu.allocations
        if not gpu.sliced and slots == 1 and all(each.share > 1 - _LEAST_SHARE for each in allocations):
            return [self._part("full", 1.0, allocations, whole, vacant)]
        kind: UnitKind = "mig" if gpu.sliced else "time_sliced"
        if slots > 1:
            taken = [each for each in allocations for _ in range(max(round(each.share * slots), 1))]
            assigned = [(each,) for each in taken] + [()] * (slots - len(taken))
            return [self._part(kind, 1 / len(assigned), occupying, whole, vacant) for occupying in assigned]
        parts = [self._part(kind, each.share, (each,), whole, vacant) for each in allocations]
        if (left := 1 - sum(each.share for each in allocations)) > _LEAST_SHARE:
            parts.append(self._part(kind, left, (), whole, vacant))
        return parts

    def _slices(self, gpu: GpuUsage, whole: Readings, vacant: UnitState) -> Iterator[Part]:
        readings = {each.instance: _slice_readings(gpu, each, whole) for each in gpu.slices}
        assigned = _assign_allocations(gpu, readings)
        for each in gpu.slices:
            own = readings[each.instance]
            yield self._part("mig", each.share, assigned[each.instance], own, vacant, each.profile)

    def _part(
        self,
        kind: UnitKind,
        share: float,
        allocations: Sequence[AllocatedShare],
        readings: Readings,
        vacant: UnitState,
        profile: str = "",
    ) -> Part:
        occupants = tuple(
            [Occupant(o.namespace, o.workload, o.run, o.pod, o.team, o.workload_class) for o in allocations]
        )
        idle_since: datetime | None = None
        since_ms = readings.idle_since_ms
        if allocations and since_ms is not None and self._at_ms - since_ms >= IDLE_AFTER_MS:
            idle_since = to_datetime(since_ms)
        state = _allocated_state(kind, readings) if allocations else vacant
        measures = readings.activity_pct, readings.memory_used_mib
        hung = bool(self._hung_runs) and any(each.run in self._hung_runs for each in allocations)
        return Part(
            Unit(kind, state, round(share, 6), *measures, occupants, idle_since, profile, hung), readings
        )


def _allocated_state(kind: UnitKind, readings: Readings) -> UnitState:
    if (activity_pct := readings.activity_pct) is None:
        return "unknown"
    # Light work keeps utilisation up while SM activity reads nearly nothing.
    if max(activity_pct, readings.utilization_pct or 0) <= IDLE_UTILIZATION_PCT:
        return "idle"
    # A whole GPU at 99% is doing what it is for. A part of one has no room left to grow.
    if kind == "full" or activity_pct < WARM_PCT:
        return "running"
    return "contended" if activity_pct > CONTENDED_PCT else "warm"


def _assign_allocations(gpu: GpuUsage, readings: dict[int, Readings]) -> dict[int, list[AllocatedShare]]:
    """Assigns allocations to MIG slices. One that names none gets the fullest that fit its share."""
    assigned = {
        each.instance: [o for o in gpu.allocations if each.instance in o.instances] for each in gpu.slices
    }
    likeliest = sorted(gpu.slices, key=lambda each: -(readings[each.instance].memory_used_mib or 0))
    for allocation in sorted(gpu.allocations, key=lambda each: -each.share):
        if any(each in assigned for each in allocation.instances):
            continue
        empty = [each for each in likeliest if not assigned[each.instance]]
        exact = [each for each in empty if abs(each.share - allocation.share) < _LEAST_SHARE][:1]
        left = allocation.share
        for each in exact or empty:
            if each.share < left + _LEAST_SHARE:
                assigned[each.instance].append(allocation)
                left -= each.share
        if left == allocation.share:
            assigned[(empty or likeliest)[0].instance].append(allocation)
    return assigned
