"""Sums runs' time into hours, with the owners and rates that the ledger gives the same time."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.goodput import Measure, RunTime
from schemas.ledger import Account, LedgerDelta, Rate
from sinks.ledger.entries import Pricer


class RunHour(NamedTuple):
    """An hour, or the part of one that has one rate and lies in one billing day."""

    start_ms: int
    minutes: int
    run: str
    account: Account
    rate: Rate
    currency: str


RunHours = dict[RunHour, Counter[Measure]]


def price_by_hour(pricer: Pricer, times: Iterable[RunTime]) -> RunHours:
    summed: dict[tuple[int, int, str, Account], Counter[Measure]] = defaultdict(Counter)
    for start_ms, minutes, account, run, measure, gpu_ms in times:
        hour_ms = start_ms - start_ms % HOUR_MS
        if len(pricer.parts(hour_ms)) == 1:
            summed[hour_ms, 60, run, account][measure] += gpu_ms
            continue
        minute = (start_ms - hour_ms) // MINUTE_MS
        delta = LedgerDelta(hour_ms, account, "busy", gpu_ms, minute=minute, minutes=minutes)
        for first, end, part in pricer.divide(delta):
            summed[hour_ms + first * MINUTE_MS, end - first, run, account][measure] += part.gpu_ms
    hours: RunHours = defaultdict(Counter)
    for (start_ms, minutes, run, account), measured in summed.items():
        own = pricer.entry(start_ms, minutes, account, "busy")
        hours[RunHour(start_ms, minutes, run, own.account, own.rate, own.currency)].update(measured)
    return hours
