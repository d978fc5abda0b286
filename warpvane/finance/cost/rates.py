"""The rates that a period was booked at."""

from collections import Counter, defaultdict
from decimal import Decimal

from msgspec import Struct

from schemas.clock import HOUR_MS
from schemas.ledger import Rate
from warpvane.finance.cost.period import LedgerPeriod
from warpvane.finance.cost.statement import cents_of

_GROUPS = "cluster", "pool", "model", "capacity"


class RateLine(Struct):
    """With `for_month`, a part of an adjustment: time taken back at one rate, or booked at another."""

    for_month: str
    cluster: str
    pool: str
    model: str
    capacity: str
    currency: str
    per_gpu_hour: Decimal
    # False for the fallback.
    priced: bool
    gpu_hours: float
    amount: Decimal


def rate_lines(period: LedgerPeriod) -> list[RateLine]:
    """In cents, which add up for the period's own time and for each adjusted month."""
    time_ms: dict[tuple[str, str], Counter[tuple[tuple[str, ...], Rate]]] = defaultdict(Counter)
    for group, own in period.charges(_GROUPS).items():
        for each in own:
            if period.filters.currency in (None, each.currency):
                time_ms[each.currency, each.for_month][group, each.rate] += each.gpu_ms
    lines = []
    for (currency, month), by_rate in sorted(time_ms.items()):
        # Time that is taken back comes before its successor.
        rows = sorted(
            (group, gpu_ms > 0, rate, gpu_ms) for (group, rate), gpu_ms in by_rate.items() if gpu_ms
        )
        exact = [gpu_ms * rate.usd_per_hour / HOUR_MS for *_, rate, gpu_ms in rows]
        for (group, _, rate, gpu_ms), amount in zip(
            rows, cents_of(sum(exact, Decimal(0)), exact), strict=True
        ):
            cluster, pool, model, capacity = group
            hours = round(gpu_ms / HOUR_MS, 6)
            lines.append(RateLine(month, cluster, pool, model, capacity, currency, *rate, hours, amount))
    return lines
