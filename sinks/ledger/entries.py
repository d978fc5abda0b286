"""Gives the pipeline's GPU time its owner and its rate."""

from collections.abc import Collection, Iterable, Iterator
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime
from schemas.ledger import Account, Amounts, LedgerDelta, LedgerState, Rate
from sinks.ledger.billing import midnight_ms
from sinks.ledger.prices import Prices


class Entry(NamedTuple):
    """An hour, or the part of one that has one rate and lies in one billing day."""

    start_ms: int
    minutes: int
    account: Account
    state: LedgerState
    rate: Rate
    currency: str


Entries = dict[Entry, Amounts]
_Key = TypeVar("_Key")


def add_to(sums: dict[_Key, Amounts], key: _Key, amounts: Amounts) -> None:
    known = sums.get(key)
    sums[key] = known.plus(amounts) if known else amounts


class Pricer:
    """For one batch of one cluster, since it remembers every account."""

    def __init__(self, prices: Prices, cluster: str, more_cuts_ms: Collection[int] = ()) -> None:
        self._prices = prices
        self._cluster = cluster
        self._cuts_ms = [*prices.changes_ms, *more_cuts_ms]
        self.attribute = cache(lambda account: prices.billing.attribute(cluster, account))
        self.parts = cache(self._parts)

    def _parts(self, hour_ms: int) -> list[tuple[int, int]]:
        """Where each part of an hour starts and ends, in minutes."""
        zone = self._prices.billing.zone
        tomorrow = to_datetime(hour_ms).astimezone(zone).date() + timedelta(days=1)
        within = (at_ms - hour_ms for at_ms in (*self._cuts_ms, midnight_ms(tomorrow, zone)))
        return list(pairwise(sorted({0, 60, *(ms // MINUTE_MS for ms in within if 0 < ms < HOUR_MS)})))

    def entry(self, start_ms: int, minutes: int, account: Account, state: LedgerState) -> Entry:
        rate = self._prices.rate(account.model, self._cluster, account.pool, account.capacity, start_ms)
        return Entry(start_ms, minutes, self.attribute(account), state, rate, self._prices.currency)

    def divide(self, delta: LedgerDelta) -> Iterator[tuple[int, int, Amounts]]:
        """The parts of its hour that it touches. Time that spans a cut is taken to be spread evenly."""
        first, last, amounts = delta.minute, delta.minute + delta.minutes, delta.amounts
        for start, end in self.parts(delta.hour_ms):
            if start <= first and last <= end:
                yield start, end, amounts
            elif start < last and first < end:
                yield (
                    start,
                    end,
                    amounts.part(max(start, first) - first, min(end, last) - first, last - first),
                )

    def price(self, deltas: Iterable[LedgerDelta]) -> Entries:
        summed: dict[tuple[int, int, Account, LedgerState], Amounts] = {}
        for delta in deltas:
            for start, end, amounts in self.divide(delta):
                key = delta.hour_ms + start * MINUTE_MS, end - start, delta.account, delta.state
                add_to(summed, key, amounts)
        entries: Entries = {}
        for key, amounts in summed.items():
            add_to(entries, self.entry(*key), amounts)
        return entries
