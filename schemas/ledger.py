"""GPU time by hour, owner and state. Time is whole milliseconds, so that sums are exact."""

from collections.abc import Iterable
from decimal import ROUND_HALF_UP, Decimal
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.errors import UserError
from schemas.text import listed

LedgerState = Literal["busy", "idle", "unmeasured", "unallocated", "unavailable"]
LEDGER_STATES: tuple[LedgerState, ...] = get_args(LedgerState)

Capacity = Literal["on_demand", "spot", "reserved", "owned"]
Source = Literal["settled", "ledger estimate", "rate estimate", "no price"]
# The finest time that the pipeline books by, and so the finest at which a rate can change.
SLICE_MS = 5 * MINUTE_MS

NO_USD = Decimal("0.000000")
_MICRO_USD = Decimal("0.000001")
_MJ_PER_KWH = 3_600_000_000


def round_usd(amount: Decimal) -> Decimal:
    return amount.quantize(_MICRO_USD)


def to_cents(amount: Decimal) -> Decimal:
    return amount.quantize(Decimal("0.01"), ROUND_HALF_UP)


class Account(NamedTuple):
    """Whom GPU time is booked to. An empty field is unknown, or stands for the pool."""

    model: str
    namespace: str = ""
    workload: str = ""
    team: str = ""
    user_name: str = ""
    cost_centre: str = ""
    pool: str = ""
    capacity: str = ""
    # Only the settings name it, so it is empty until the row is written.
    project: str = ""


class Amounts(NamedTuple):
    """None is unmeasured. `used_us` is GPU time times utilisation."""

    gpu_ms: int
    energy_mj: int | None = None
    used_us: int | None = None

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts(self[0] + other[0], _sum(self[1], other[1]), _sum(self[2], other[2]))

    def part(self, first: int, last: int, whole: int) -> "Amounts":
        """From `first` to `last` out of `whole`. Parts that meet add up exactly."""

        def of(amount: int) -> int:
            return amount * last // whole - amount * first // whole

        return Amounts(of(self[0]), self[1] and of(self[1]), self[2] and of(self[2]))

    def negated(self) -> "Amounts":
        return self.part(1, 0, 1)


def _sum(one: int | None, other: int | None) -> int | None:
    return other if one is None else one + (other or 0)


class LedgerDelta(NamedTuple):
    hour_ms: int
    account: Account
    state: LedgerState
    gpu_ms: int
    energy_mj: int | None = None
    used_us: int | None = None
    # The part of the hour that it lies in.
    minute: int = 0
    minutes: int = 60

    @property
    def amounts(self) -> Amounts:
        return Amounts(*self[3:6])


class PoolGpus(NamedTuple):
    """How many GPUs of one model and capacity type a node adds to a pool."""

    pool: str
    model: str
    capacity: str
    gpus: int


class PoolChange(NamedTuple):
    """What a node adds to its pool from `at_ms` on. One that has left adds nothing."""

    node: str
    at_ms: int
    holdings: tuple[PoolGpus, ...]


class Rate(NamedTuple):
    usd_per_hour: Decimal
    priced: bool


class Charge(NamedTuple):
    state: LedgerState
    gpu_ms: int
    rate: Rate
    energy_mj: int | None = None
    used_us: int | None = None
    settled: bool = False
    currency: str = "USD"
    # The closed month that it is an adjustment for.
    for_month: str = ""


class Cost(Struct, frozen=True):
    """A sum of charges. The five states add up to `total_usd` exactly. Money is in `currency`."""

    total_usd: Decimal
    # Held by a workload, with a utilisation of over 2%.
    busy_usd: Decimal
    # Held by a workload, with a utilisation of 2% or less.
    idle_usd: Decimal
    # Time with no reading.
    unmeasured_usd: Decimal
    # Held by nobody.
    unallocated_usd: Decimal
    # Broken, or free on a node that is cordoned or not ready.
    unavailable_usd: Decimal
    gpu_hours: float
    # The time that costs the fallback price.
    unpriced_gpu_hours: float
    currency: str = "USD"
    # `settled` lies in closed months and will never change. `ledger estimate` is booked, and late data or a
    # repricing may move it. `rate estimate` is GPUs times their rate, for time that isn't booked yet. With
    # `no price`, some of it costs the fallback.
    source: Source = "ledger estimate"
    # From the GPUs' own power readings, divided as their cost is. It leaves out the host, cooling, and time
    # with no reading.
    energy_kwh: float | None = None
    # The time that was allocated and measured.
    requested_gpu_hours: float = 0.0
    # That time times its utilisation. A sharer gets the whole GPU's utilisation.
    used_gpu_hours: float = 0.0


def add_up(charges: Iterable[Charge], currency: str = "USD") -> Cost:
    """`currency` is for when there are none."""
    currencies, settled = set(), set()
    usd_ms: dict[LedgerState, Decimal] = {}
    unpriced: dict[str, int] = {}
    total_ms, requested_ms, total_used_us, total_mj = 0, 0, 0, None
    for state, gpu_ms, (usd_per_hour, priced), energy_mj, used_us, is_settled, code, for_month in charges:
        usd_ms[state] = usd_ms.get(state, 0) + gpu_ms * usd_per_hour
        total_ms, total_mj = total_ms + gpu_ms, _sum(total_mj, energy_mj)
        if not priced:
            unpriced[for_month] = unpriced.get(for_month, 0) + gpu_ms
        if used_us is not None:
            requested_ms, total_used_us = requested_ms + gpu_ms, total_used_us + used_us
        settled.add(is_settled)
        currencies.add(code)
    if len(currencies) > 1:
        raise UserError(f"this period was booked in {listed(sorted(currencies))}, which don't add up")
    # Pricing a closed month's time must not hide that other time has no price.
    unpriced_ms = sum(each for each in unpriced.values() if each > 0)
    usd = [round_usd(usd_ms[state] / HOUR_MS) if state in usd_ms else NO_USD for state in LEDGER_STATES]
    busy, idle, unmeasured, unallocated, unavailable = usd
    return Cost(
        sum(usd, NO_USD),
        busy,
        idle,
        unmeasured,
        unallocated,
        unavailable,
        gpu_hours=round(total_ms / HOUR_MS, 6),
        unpriced_gpu_hours=round(unpriced_ms / HOUR_MS, 6),
        currency=next(iter(currencies), currency),
        source="no price" if unpriced_ms > 0 else "settled" if settled == {True} else "ledger estimate",
        energy_kwh=None if total_mj is None else round(total_mj / _MJ_PER_KWH, 6),
        requested_gpu_hours=round(requested_ms / HOUR_MS, 6),
        used_gpu_hours=round(total_used_us / 1000 / HOUR_MS, 6),
    )
