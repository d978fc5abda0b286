"""Held GPU time, split into useful time and one cause of loss each. Time is whole milliseconds.

The ledger says how long a run's GPUs were busy, idle or unmeasured. The detectors' findings only move time
within that, so the parts always add up to it, whatever order the two arrive in.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct

from schemas.clock import HOUR_MS
from schemas.incidents import SLOWING_KINDS
from schemas.ledger import NO_USD, Account, Rate, round_usd

Cause = Literal["start_up", "idle", "hang", "slowdown", "hardware", "redone"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
CAUSE_NAMES: dict[Cause, str] = {
    "start_up": "Start-up",
    "idle": "Idleness",
    "hang": "Hang",
    "slowdown": "Slowdown",
    "hardware": "Hardware fault",
    "redone": "Redone work (estimate)",
}
# Device readings don't show a checkpoint for certain, so the work since the last one is a guess.
ESTIMATED_CAUSES: tuple[Cause, ...] = ("redone",)
# The incidents by which a run loses time to `slowdown`.
SLOWDOWN_KINDS = (*SLOWING_KINDS, "baseline_shift")
# What held time is divided into.
PARTS = ("useful", *CAUSES, "unmeasured")

# The first three are the ledger's. `waiting` is busy time in which the GPU did no work, as at a barrier.
# The store moves to the last three what people have called no problem, and `divide` passes over those.
Measure = Literal[
    "busy",
    "idle",
    "unmeasured",
    "waiting",
    "slowdown",
    "redone",
    "hardware",
    "hang",
    "start_up",
    "excused_waiting",
    "excused_slowdown",
    "excused_hang",
]
MEASURES: tuple[Measure, ...] = get_args(Measure)


class RunTime(NamedTuple):
    """Some of a run's GPU time, within five minutes or a whole hour."""

    start_ms: int
    minutes: int
    account: Account
    run: str
    measure: Measure
    gpu_ms: int


class WindowLosses(NamedTuple):
    """What was found to be lost as one window closed. It may lie in earlier windows, back to its onset."""

    # A replay repeats these, so the store passes over any that is no later than the last one it took.
    end_ms: int
    times: list[RunTime]
    # The log's clock was set back to `end_ms`, so that earlier ends are new again.
    is_step_back: bool = False


def divide(measured: Mapping[Measure, Any], least: Callable[[Any, Any], Any] = min) -> dict[str, Any]:
    """Each of `PARTS`, from whole numbers or SQL columns. No loss takes more than the losses before it leave.

    >>> from collections import Counter
    >>> found = divide(Counter(busy=90, idle=10, waiting=60, hang=75, redone=40))
    >>> {part: ms for part, ms in found.items() if ms}
    {'redone': 30, 'hang': 70}
    """

    def take(whole: Any, *measures: Measure) -> list[Any]:
        """Each measure's part of the whole, and what is left."""
        edges = [least(wanted, whole) for wanted in accumulate(measured[each] for each in measures)]
        return [edges[0], *(later - earlier for earlier, later in pairwise([*edges, whole]))]

    waiting, slowdown, redone, useful = take(measured["busy"], "waiting", "slowdown", "redone")
    hardware, hang, start_up, idle = take(measured["idle"] + waiting, "hardware", "hang", "start_up")
    lost = {"slowdown": slowdown, "redone": redone, "hardware": hardware, "hang": hang, "start_up": start_up}
    return {"useful": useful, **lost, "idle": idle, "unmeasured": measured["unmeasured"]}


class PricedTime(NamedTuple):
    rate: Rate
    currency: str
    # By each of `PARTS`.
    gpu_ms: Mapping[str, int]


class Goodput(Struct, frozen=True, kw_only=True):
    """Useful, lost and unmeasured hours add up to held hours. Money is in `currency`."""

    # Useful time over useful and lost time. None where none was measured.
    goodput: float | None
    held_gpu_hours: float
    useful_gpu_hours: float
    lost_gpu_hours: float
    # Neither useful nor lost: it had no readings, or they came too late for any detector to see.
    unmeasured_gpu_hours: float
    lost_gpu_hours_by_cause: dict[Cause, float]
    # The causes add up to it exactly. It is part of what the ledger bills, and no extra charge.
    lost_usd: Decimal
    lost_usd_by_cause: dict[Cause, Decimal]
    # The causes that rest on a guess.
    estimated_causes: tuple[Cause, ...] = ESTIMATED_CAUSES
    currency: str = "USD"
    # Whether some lost time costs the fallback rate.
    unpriced: bool = False
    # What was lost while prices were in other currencies. Its hours are in the figures above.
    lost_in_other_currencies: dict[str, Decimal] = {}


def add_up_goodput(times: Iterable[PricedTime], currency: str = "USD") -> Goodput:
    gpu_ms, unpriced = dict.fromkeys(PARTS, 0), False
    money_ms: dict[str, dict[str, Decimal]] = {currency: {}}
    for rate, code, own_ms in times:
        for part, part_ms in own_ms.items():
            if not part_ms:
                continue
            gpu_ms[part] += part_ms
            if part in CAUSES:
                amounts = money_ms.setdefault(code, {})
                amounts[part] = amounts.get(part, 0) + part_ms * rate.usd_per_hour
                unpriced |= not rate.priced
    money = {
        code: {cause: round_usd(amounts[cause] / HOUR_MS) if cause in amounts else NO_USD for cause in CAUSES}
        for code, amounts in money_ms.items()
    }
    totals = {code: sum(amounts.values(), NO_USD) for code, amounts in sorted(money.items())}
    useful_ms, lost_ms = gpu_ms["useful"], sum(gpu_ms[cause] for cause in CAUSES)
    return Goodput(
        goodput=_share(useful_ms, lost_ms),
        held_gpu_hours=_hours(sum(gpu_ms.values())),
        useful_gpu_hours=_hours(useful_ms),
        lost_gpu_hours=_hours(lost_ms),
        unmeasured_gpu_hours=_hours(gpu_ms["unmeasured"]),
        lost_gpu_hours_by_cause={cause: _hours(gpu_ms[cause]) for cause in CAUSES},
        lost_usd=totals.pop(currency),
        lost_usd_by_cause=money[currency],
        currency=currency,
        unpriced=unpriced,
        lost_in_other_currencies=totals,
    )


def goodput_of(times: Sequence[PricedTime]) -> float | None:
    """The one figure, for a long table that shows no other."""
    lost_ms = sum(each.gpu_ms[cause] for each in times for cause in CAUSES)
    return _share(sum(each.gpu_ms["useful"] for each in times), lost_ms)


def _share(useful_ms: int, lost_ms: int) -> float | None:
    return round(useful_ms / (useful_ms + lost_ms), 6) if useful_ms + lost_ms else None


def _hours(gpu_ms: int) -> float:
    return round(gpu_ms / HOUR_MS, 6) if gpu_ms else 0.0


class GoodputLine(Goodput, frozen=True, kw_only=True):
    # What it is grouped by, such as {"team": "vision"}. An empty name is unknown.
    group: dict[str, str]


class GoodputReport(Goodput, frozen=True, kw_only=True):
    """The whole, and its lines: days in order, or else whatever lost most first."""

    lines: list[GoodputLine]

    def totals(self) -> dict[str, Any]:
        """Its fields without the lines, from which to build a `Goodput` or one of its subclasses."""
        return {name: getattr(self, name) for name in Goodput.__struct_fields__}
