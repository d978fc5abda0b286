"""Reads what was booked to each pool hour by hour, and sums the stretches in which nothing happened."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from typing import NamedTuple

import msgspec
from sqlalchemy import BigInteger, Connection, Text, cast, extract, func, select

from schemas.clock import HOUR_MS
from sinks.database import tables


class Terms(NamedTuple):
    """All that a row says but its hour, its state and its amount."""

    minute: int
    minutes: int
    model: str
    capacity: str
    usd_per_hour: Decimal
    priced: bool
    currency: str
    for_month: str
    project: str


# The GPU time under each terms, by the start of each hour that has any.
Bookings = dict[Terms, dict[int, int]]


def read_bookings(connection: Connection, cluster: str, pool: str | None) -> dict[str, Bookings]:
    """By pool. The hours come as one text, since the driver would take far longer over a row for each."""
    row = tables.ledger_pools.c
    what = row.pool, *(row[name] for name in Terms._fields)
    hourly = (
        select(*what, row.hour, func.sum(row.gpu_ms).label("gpu_ms"))
        .where(row.cluster == cluster, *[] if pool is None else [row.pool == pool])
        .group_by(row.hour, *what)
        .having(func.sum(row.gpu_ms) != 0)
        .subquery()
        .c
    )
    hour_ms = cast(extract("epoch", hourly.hour), BigInteger) * 1000
    pairs = func.aggregate_strings(cast(hour_ms, Text) + "," + cast(hourly.gpu_ms, Text), ",")
    groups = [hourly[each.name] for each in what]
    found: dict[str, Bookings] = defaultdict(dict)
    for text, own, *terms in connection.execute(select(pairs, *groups).group_by(*groups)):
        numbers = msgspec.json.decode(f"[{text}]", type=list[int])
        found[own][Terms(*terms)] = dict(zip(numbers[::2], numbers[1::2], strict=True))
    return found


def condensed(
    bookings: Bookings, moments_ms: Iterable[int], rivals: Callable[[Terms], Hashable]
) -> list[tuple[int, Terms, int]]:
    """Each hour, terms and GPU time, in order. A stretch of uneventful hours is all put in its first.

    An hour is eventful if it has one of the moments, an adjustment or a reversal, if any terms begin or end
    in it or beside it, or if it has two prices for terms that `rivals` calls the same.
    """
    eventful = {at_ms - at_ms % HOUR_MS for at_ms in moments_ms}
    for terms, hours in bookings.items():
        for edge_ms in hours.keys() ^ {hour_ms + HOUR_MS for hour_ms in hours}:
            eventful.update((edge_ms - HOUR_MS, edge_ms))
        eventful.update(hour_ms for hour_ms, gpu_ms in hours.items() if gpu_ms < 0 or terms.for_month)
    by_rivals: dict[Hashable, dict[tuple[Decimal, str], set[int]]] = defaultdict(lambda: defaultdict(set))
    for terms, hours in bookings.items():
        by_rivals[rivals(terms)][terms.usd_per_hour, terms.currency].update(hours)
    for by_price in by_rivals.values():
        seen: set[int] = set()
        for own in by_price.values():
            eventful |= seen & own
            seen |= own
    return sorted(
        (hour_ms, terms, gpu_ms)
        for terms, hours in bookings.items()
        for hour_ms, gpu_ms in _summed(hours, eventful).items()
    )


def _summed(hours: dict[int, int], eventful: set[int]) -> dict[int, int]:
    summed: dict[int, int] = defaultdict(int)
    first_ms = 0
    for hour_ms in sorted(hours):
        if hour_ms in eventful or first_ms in eventful or not summed:
            first_ms = hour_ms
        summed[first_ms] += hours[hour_ms]
    return summed
