"""Sums runs' time into hours, with the owners and rates that the ledger gives the same time."""

from collections import defaultdict
from collections.abc import Iterable
from operator import add
from typing import NamedTuple, TypeVar

from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.goodput import MEASURES, RunTime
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


# Milliseconds for each of `MEASURES`. A large cluster has thousands at each commit, too many for Counters.
Measured = list[int]
RunHours = dict[RunHour, Measured]
_Key = TypeVar("_Key")
_PLACES = {name: place for place, name in enumerate(MEASURES)}


def add_to(sums: dict[_Key, Measured], key: _Key, measured: Measured) -> None:
    known = sums.get(key)
    sums[key] = list(map(add, known, measured)) if known else measured


def price_by_hour(pricer: Pricer, times: Iterable[RunTime]) -> RunHours:
    summed: dict[tuple[int, int, str, Account], Measured] = defaultdict(lambda: [0] * len(MEASURES))
    for start_ms, minutes, account, run, measure, gpu_ms in times:
        hour_ms = start_ms - start_ms % HOUR_MS
        if len(pricer.parts(hour_ms)) == 1:
            summed[hour_ms, 60, run, account][_PLACES[measure]] += gpu_ms
            continue
        minute = (start_ms - hour_ms) // MINUTE_MS
        delta = LedgerDelta(hour_ms, account, "busy", gpu_ms, minute=minute, minutes=minutes)
        for first, end, part in pricer.divide(delta):
            summed[hour_ms + first * MINUTE_MS, end - first, run, account][_PLACES[measure]] += part.gpu_ms
    hours: RunHours = {}
    for (start_ms, minutes, run, account), measured in summed.items():
        own = pricer.entry(start_ms, minutes, account, "busy")
        add_to(hours, RunHour(start_ms, minutes, run, own.account, own.rate, own.currency), measured)
    return hours
