"""The smallest request that would have held a workload's peaks, or why there is none."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Literal, NamedTuple

from msgspec import Struct

from schemas.store import DayPeaks
from warpvane.finance.capacity.mig import profiles_of

Reason = Literal[
    # It needs what it has.
    "fills_its_gpus",
    # Its load is light, but its memory fits nothing smaller. Servers such as vLLM take most of any card.
    "fills_memory",
    # Its peak in the later half of its days is over 10% above that of the earlier half.
    "memory_rising",
    # The ranks of one run are never moved to parts of GPUs.
    "several_gpus",
    # It has held a MIG instance or a share, whose readings aren't kept for each allocation.
    "divided",
    # Its peaks cover too little of its time in the ledger.
    "partly_seen",
    # It only held its GPUs, which is for `idle_holding` to report.
    "never_worked",
    "too_little_history",
]

# A whole week has its weekend and its weekly jobs in it.
NEEDED_DAYS, NEEDED_WORKING_DAYS, NEEDED_WORK_HOURS = 7, 3, 3
_SEEN_SHARE = 0.9
_MEMORY_MARGIN = 1.2
# Also covers the SMs that MIG leaves out: a seventh of an H100 has 16 of its 132.
_LOAD_MARGIN = 1.3
_RISING = 1.1
_SHARERS = (4, 2)
# The lowest load that is worth a word about memory, which is often only preallocated.
_LIGHT_PCT = 30


class Needs(Struct, frozen=True):
    """The highest of all its days."""

    days: int
    gpus: int
    used_gpus: int
    memory_mib: float
    card_mib: float
    utilization_pct: int
    load_pct: int


class Request(NamedTuple):
    kind: Literal["fewer_gpus", "mig", "share"]
    # For each run; less than 1 for a part of a GPU.
    gpus: float
    profile: str | None = None
    memory_mib: int | None = None


class Smaller(NamedTuple):
    request: Request
    needs: Needs
    # As a share of the workload's allocated GPU time.
    saved_share: float


def size(model: str, days: Sequence[DayPeaks], booked_s: Mapping[int, float], today: int) -> Smaller | Reason:
    """`booked_s` is the workload's GPU time in the ledger by day, including time that no peak covers."""
    if reason := _why_unknown(days, booked_s, today):
        return reason
    needs = Needs(
        days[-1].day - days[0].day,
        max(each.gpus for each in days),
        max(each.used_gpus for each in days),
        max(each.memory_mib for each in days),
        # One name may stand for cards of two sizes.
        min((each.card_mib for each in days if each.card_mib), default=0),
        max(each.utilization_pct for each in days),
        max(each.load_pct for each in days),
    )
    request = Request("fewer_gpus", needs.used_gpus) if needs.used_gpus < needs.gpus else _part(model, needs)
    if isinstance(request, str):
        return request
    if request.gpus < 1 and _is_rising(days):
        return "memory_rising"
    # Runs that were smaller already count against the saving, which keeps it on the low side.
    kept_share = request.gpus * sum(each.run_s for each in days) / sum(each.gpu_s for each in days)
    return Smaller(request, needs, 1 - kept_share) if kept_share < 1 else "several_gpus"


def _why_unknown(days: Sequence[DayPeaks], booked_s: Mapping[int, float], today: int) -> Reason | None:
    if any(each.divided for each in days):
        return "divided"
    if max(booked_s) - min(booked_s) < NEEDED_DAYS:
        return "too_little_history"
    # Its first day may have begun before its peaks were kept, and today's are stored later than the ledger.
    since = days[0].day if days else min(booked_s)
    owed_s = sum(seconds for day, seconds in booked_s.items() if since < day < today)
    if sum(each.gpu_s for each in days if since < each.day < today) < _SEEN_SHARE * owed_s:
        return "partly_seen"
    if not days or days[-1].day - since < NEEDED_DAYS:
        return "too_little_history"
    if not (worked_s := [each.worked_s for each in days if each.worked_s]):
        return "never_worked"
    enough = len(worked_s) >= NEEDED_WORKING_DAYS and sum(worked_s) >= 3600 * NEEDED_WORK_HOURS
    return None if enough and any(each.gpu_s for each in days) else "too_little_history"


def _is_rising(days: Sequence[DayPeaks]) -> bool:
    peaks_mib = [each.memory_mib for each in days]
    return max(peaks_mib[len(days) // 2 :]) > _RISING * max(peaks_mib[: len(days) // 2])


def _part(model: str, needs: Needs) -> Request | Reason:
    if needs.gpus > 1:
        # NCCL doesn't work between MIG instances, and ranks that share a GPU wait for each other's turns.
        return "several_gpus"
    if not needs.card_mib:
        return "partly_seen"
    memory_mib = _MEMORY_MARGIN * needs.memory_mib
    if profiles := profiles_of(model, needs.card_mib):
        load_pct = needs.load_pct
        for profile in profiles:
            if memory_mib <= profile.usable_mib and _LOAD_MARGIN * load_pct <= 100 * profile.compute_share:
                return Request("mig", profile.share, profile.name)
    else:
        # Sharers take turns at the whole GPU, so what counts is time, however little of it a kernel fills.
        load_pct = needs.utilization_pct
        for sharers in _SHARERS:
            if memory_mib <= needs.card_mib / sharers and _LOAD_MARGIN * load_pct <= 100 / sharers:
                return Request(
                    "share",
                    1 / sharers,
                    memory_mib=min(ceil(memory_mib / 256) * 256, int(needs.card_mib / sharers)),
                )
    return "fills_memory" if load_pct <= _LIGHT_PCT else "fills_its_gpus"
