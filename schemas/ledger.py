"""GPU time by hour, owner and state. Time is whole milliseconds, so that sums are exact."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from schemas.clock import HOUR_MS

LedgerState = Literal["busy", "idle", "unmeasured", "unallocated", "unavailable"]
LEDGER_STATES: tuple[LedgerState, ...] = get_args(LedgerState)

_MICRO_USD = Decimal("0.000001")


def round_usd(amount: Decimal) -> Decimal:
    return amount.quantize(_MICRO_USD)


class Account(NamedTuple):
    """Whom GPU time is booked to. An empty field is unknown, or stands for the pool."""

    model: str
    namespace: str = ""
    workload: str = ""
    team: str = ""


class LedgerDelta(NamedTuple):
    hour_ms: int
    account: Account
    state: LedgerState
    gpu_ms: int


class Holding(NamedTuple):
    pool: str
    model: str
    capacity: str
    gpus: int


class PoolChange(NamedTuple):
    """What a node adds to its pool from `at_ms` on. One that has left adds nothing."""

    node: str
    at_ms: int
    holdings: tuple[Holding, ...]


class Rate(NamedTuple):
    usd_per_hour: Decimal
    priced: bool


class Charge(NamedTuple):
    state: LedgerState
    gpu_ms: int
    rate: Rate


class Cost(Struct, frozen=True):
    """A sum of charges. The five states add up to `total_usd` exactly."""

    total_usd: Decimal
    busy_usd: Decimal
    idle_usd: Decimal
    unmeasured_usd: Decimal
    unallocated_usd: Decimal
    unavailable_usd: Decimal
    gpu_hours: float
    unpriced_gpu_hours: float


def add_up(charges: Iterable[Charge]) -> Cost:
    usd_ms = dict.fromkeys(LEDGER_STATES, Decimal(0))
    total_ms = unpriced_ms = 0
    for state, gpu_ms, rate in charges:
        usd_ms[state] += gpu_ms * rate.usd_per_hour
        total_ms += gpu_ms
        unpriced_ms += 0 if rate.priced else gpu_ms
    usd = {f"{state}_usd": round_usd(amount / HOUR_MS) for state, amount in usd_ms.items()}
    return Cost(
        total_usd=sum(usd.values(), Decimal(0)),
        gpu_hours=round(total_ms / HOUR_MS, 6),
        unpriced_gpu_hours=round(unpriced_ms / HOUR_MS, 6),
        **usd,
    )
