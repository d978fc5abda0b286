"""Shares out unallocated time. It is done month by month, so that a quarter is the sum of its months."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise

from sqlalchemy import Connection

from schemas.ledger import Amounts, Charge
from sinks.ledger.billing import Policy
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import booked_months, read_charges
from sinks.ledger.totals import Charges

# What is shared out stays among the users of the same kind of GPU in the same pool.
_WITHIN = "cluster", "pool", "model"
_ALLOCATED = "busy", "idle", "unmeasured"
_Key = tuple[str, ...]


class Sharing:
    """A closed month keeps the policy that it was closed under, unless one is `forced`."""

    def __init__(
        self, connection: Connection, calendar: Calendar, default: Policy, forced: Policy | None
    ) -> None:
        self._connection, self._calendar = connection, calendar
        self._default, self._forced = default, forced

    def _policy(self, month: str) -> Policy:
        closed = self._calendar.settlements.get(month)
        return self._forced or (closed.unallocated if closed else self._default)

    def policies(self, span_ms: tuple[int, int]) -> set[Policy]:
        months = booked_months(self._connection, self._calendar, span_ms)
        return {self._policy(month) for month, _ in months} or {self._forced or self._default}

    def read(self, cluster: str | None, span_ms: tuple[int, int], by: Sequence[str]) -> Charges:
        connection, calendar = self._connection, self._calendar
        months = dict(booked_months(connection, calendar, span_ms))
        if "shared" not in map(self._policy, [*months, *calendar.settlements]):
            return read_charges(connection, calendar, cluster, span_ms, by)

        @cache
        def within(span_ms: tuple[int, int]) -> tuple[Charges, dict[_Key, Counter[_Key]]]:
            found = read_charges(connection, calendar, cluster, span_ms, [*_WITHIN, *by])
            return found, _held_ms(found)

        charges: Charges = defaultdict(list)
        for month, own_ms in months.items():
            for key, own in sorted(within(own_ms)[0].items()):
                for charge in own:
                    weights: Counter[_Key] = Counter()
                    if charge.state == "unallocated" and self._policy(charge.for_month or month) == "shared":
                        # An adjustment goes to those who paid for the month that it corrects.
                        held_ms = within(calendar.span_ms(charge.for_month) if charge.for_month else own_ms)[
                            1
                        ]
                        weights = held_ms[key[: len(_WITHIN)]]
                    for group, part in _divided(charge, weights or Counter([key[len(_WITHIN) :]])):
                        charges[group].append(part)
        return charges


def _held_ms(charges: Charges) -> dict[_Key, Counter[_Key]]:
    held_ms: dict[_Key, Counter[_Key]] = defaultdict(Counter)
    for key, own in sorted(charges.items()):
        gpu_ms = sum(each.gpu_ms for each in own if each.state in _ALLOCATED and not each.for_month)
        if gpu_ms > 0:
            held_ms[key[: len(_WITHIN)]][key[len(_WITHIN) :]] = gpu_ms
    return held_ms


def _divided(charge: Charge, weights: Counter[_Key]) -> Iterator[tuple[_Key, Charge]]:
    amounts, whole = Amounts(charge.gpu_ms, charge.energy_mj), weights.total()
    for group, (first, last) in zip(weights, pairwise(accumulate(weights.values(), initial=0)), strict=True):
        part = amounts.part(first, last, whole)
        yield group, charge._replace(gpu_ms=part.gpu_ms, energy_mj=part.energy_mj)
