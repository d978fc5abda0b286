"""Sizes a cluster's workloads, and prices what each suggestion would save."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from schemas.clock import DAY_MS, HOUR_MS
from schemas.ledger import Source
from schemas.store import PEAK_DAYS, DayPeaks
from schemas.text import qualified
from sinks.ledger.pool_hours import WorkloadDay
from sinks.ledger.prices import Prices
from warpvane.finance.capacity.sizing import Needs, Reason, Smaller, size

_EPOCH = date(1970, 1, 1)
_MONTH_DAYS = 30
# A workload that hasn't run for longer is gone, and would save nothing.
_GONE_DAYS = 7


class _Workload(Struct, frozen=True):
    cluster: str
    workload: str
    model: str
    pools: tuple[str, ...]


class Suggestion(_Workload, frozen=True):
    # `fewer_gpus` for each run, a `mig` profile, or a `share` of a card that has no profiles.
    kind: Literal["fewer_gpus", "mig", "share"]
    # For each run; less than 1 for a part of a GPU.
    gpus: float
    profile: str | None
    memory_mib: int | None
    peaks: Needs
    # In 30 days at its recent pace, at today's rates.
    saved_gpu_hours: float
    saved: Decimal
    source: Source
    # The same in sentences, which `wording.py` fills in.
    advice: str = ""
    grounds: str = ""
    saving: str = ""


class LeftAlone(_Workload, frozen=True):
    reason: Reason


def first_day(end_ms: int) -> date:
    return date.fromordinal(_EPOCH.toordinal() + max(end_ms // DAY_MS - PEAK_DAYS + 1, 0))


def size_workloads(
    cluster: str,
    booked: Iterable[WorkloadDay],
    peaks: Mapping[tuple[str, str], Sequence[DayPeaks]],
    prices: Prices,
    end_ms: int,
) -> Iterator[Suggestion | LeftAlone]:
    today = end_ms // DAY_MS
    by_workload: dict[tuple[str, str], list[WorkloadDay]] = defaultdict(list)
    for row in booked:
        by_workload[qualified(row.namespace, row.workload), row.model].append(row)
    for (workload, model), rows in sorted(by_workload.items()):
        booked_s: dict[int, float] = defaultdict(float)
        for row in rows:
            booked_s[(row.day - _EPOCH).days] += row.gpu_ms / 1000
        if today - max(booked_s) > _GONE_DAYS or sum(booked_s.values()) <= 0:
            continue
        days = [each for each in peaks.get((workload, model), ()) if each.day > today - PEAK_DAYS]
        names = cluster, workload, model, tuple(sorted({row.pool for row in rows}))
        if isinstance(found := size(model, days, booked_s, today), str):
            yield LeftAlone(*names, found)
        else:
            yield _priced(_Workload(*names), found, rows, prices, end_ms / DAY_MS - min(booked_s))


def _priced(
    of: _Workload, found: Smaller, rows: Sequence[WorkloadDay], prices: Prices, days: float
) -> Suggestion:
    held_ms: Counter[tuple[str, str]] = Counter()
    for row in rows:
        held_ms[row.pool, row.capacity] += row.gpu_ms
    rates = {place: prices.rate(of.model, of.cluster, *place) for place in held_ms}
    hours_per_ms = found.saved_share * _MONTH_DAYS / max(days, 1) / HOUR_MS
    saved = Decimal(hours_per_ms) * sum(
        rates[place].usd_per_hour * gpu_ms for place, gpu_ms in held_ms.items()
    )
    kind, gpus, profile, memory_mib = found.request
    return Suggestion(
        **asdict(of),
        kind=kind,
        gpus=round(gpus, 3),
        profile=profile,
        memory_mib=memory_mib,
        peaks=found.needs,
        saved_gpu_hours=round(hours_per_ms * held_ms.total(), 1),
        saved=round(saved, 2),
        source="rate estimate" if all(rate.priced for rate in rates.values()) else "no price",
    )
