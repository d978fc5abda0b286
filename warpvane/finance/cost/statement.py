"""Charges as lines that add up to their total, in millionths and in cents."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from math import floor
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from schemas.clock import HOUR_MS
from schemas.ledger import LEDGER_STATES, Charge, Cost, add_up, round_usd, to_cents
from sinks.ledger.totals import Charges, by_currency

_CENT, _NOTHING = Decimal("0.01"), Decimal("0.00")
# The keys of a line's group, under each grouping.
GROUPINGS = {
    **{name: (name,) for name in ("cluster", "project", "team", "namespace", "model", "capacity")},
    "pool": ("cluster", "pool"),
    "workload": ("namespace", "workload"),
    "user": ("user",),
    "cost-centre": ("cost_centre",),
}
# Only allocated time has these keys. Every other key describes the GPU.
_OWNER_KEYS = "team", "namespace", "workload", "user", "cost_centre"
_NOT_ALLOCATED = "unallocated", "unavailable"
_STATE_FIELDS = [f"{state}_usd" for state in LEDGER_STATES]
_by_state = attrgetter(*_STATE_FIELDS)


class CostLine(Struct, omit_defaults=True):
    """`cost` is `usage`, the period's own time, plus the adjustments for each closed month."""

    group: dict[str, str]
    cost: Cost
    # Only where there are adjustments.
    usage: Cost | None = None
    adjustments_usd: dict[str, Decimal] = {}
    # What to call each part of `group` that is empty.
    placeholders: dict[str, str] = {}

    @property
    def own(self) -> Cost:
        return self.usage or self.cost


class Statement(NamedTuple):
    """What was booked in one currency. The total has an empty group, and the dearest line comes first."""

    total: CostLine
    lines: list[CostLine]


def ledger_columns(keys: Iterable[str]) -> list[str]:
    return ["user_name" if key == "user" else key for key in keys]


def cost_lines(charges: Charges, by: Iterable[str], currency: str = "USD") -> tuple[Cost, list[CostLine]]:
    """The total and the lines of charges in one currency. `currency` is for when there are none."""
    total, lines = _statement(charges, list(by), currency)
    return total.cost, lines


def statements(charges: Charges, by: Sequence[str], first: str) -> list[Statement]:
    """One for each currency that has charges, with `first` in front."""
    return [_statement(own, by, currency) for currency, own in by_currency(charges, first).items()]


def choose(found: Sequence[Statement], wanted: str | None, present: str) -> tuple[Statement, list[Cost]]:
    """The statement in the `wanted` currency, or else the first, and the totals of the others."""
    currency = wanted or (found[0].total.cost.currency if found else present)
    own = next((each for each in found if each.total.cost.currency == currency), _statement({}, (), currency))
    return own, [each.total.cost for each in found if each is not own]


def _statement(charges: Charges, by: Sequence[str], currency: str) -> Statement:
    total = _line({}, list(chain.from_iterable(charges.values())), currency)
    lines = [
        _line(dict(zip(by, group, strict=True)), own, currency) for group, own in sorted(charges.items())
    ]
    return Statement(total, sorted(lines, key=lambda line: -line.own.total_usd))


def _line(group: dict[str, str], charges: Sequence[Charge], currency: str) -> CostLine:
    cost, worth = add_up(charges, currency), defaultdict[str, Decimal](Decimal)
    for each in charges:
        if each.for_month:
            worth[each.for_month] += each.gpu_ms * each.rate.usd_per_hour / HOUR_MS
    usage = add_up((each for each in charges if not each.for_month), cost.currency) if worth else None
    adjustments = {month: round_usd(amount) for month, amount in sorted(worth.items())}
    placeholders = {key: _placeholder(key, charges) for key, name in group.items() if not name}
    return CostLine(group, cost, usage, adjustments, placeholders)


def _placeholder(key: str, charges: Sequence[Charge]) -> str:
    lacking = f"no {key.replace('_', ' ')}"
    unheld = [each.state in _NOT_ALLOCATED for each in charges]
    if key not in _OWNER_KEYS or not any(unheld):
        return f"({lacking})"
    return "(unallocated)" if all(unheld) else f"(unallocated, or {lacking})"


def apportion(total: int, exact: Sequence[Fraction] | Sequence[Decimal]) -> list[int]:
    """Whole numbers that add up to `total`. The largest remainders are rounded up.

    >>> apportion(100, [Fraction(100, 3)] * 3)
    [34, 33, 33]
    """
    whole = [floor(each) for each in exact]
    if not (missing := total - sum(whole)):
        return whole
    # An amount of zero is never rounded up.
    order = sorted((n for n, each in enumerate(exact) if each), key=lambda n: whole[n] - exact[n]) or [0]
    for step in range(abs(missing)):
        whole[order[(step if missing > 0 else -1 - step) % len(order)]] += 1 if missing > 0 else -1
    return whole


def cents_of(total: Decimal, amounts: Sequence[Decimal]) -> list[Decimal]:
    cents = apportion(int(to_cents(total) * 100), [each * 100 for each in amounts]) if amounts else []
    return [each * _CENT for each in cents]


def in_cents(total: Cost, lines: Sequence[CostLine]) -> tuple[Cost, list[CostLine]]:
    """Every row and column adds up. The total is the same under any grouping."""
    months = sorted({month for line in lines for month in line.adjustments_usd})
    # The period's own time, and then each adjusted month, is rounded as a column of its own.
    exact = [[line.own.total_usd for line in lines]]
    exact += [[line.adjustments_usd.get(month, _NOTHING) for line in lines] for month in months]
    sums = cents_of(total.total_usd, [sum(column, _NOTHING) for column in exact])
    rounded = []
    for line, own, *amounts in zip(lines, *map(cents_of, sums, exact), strict=True):
        adjustments = {o: usd for o, usd in zip(months, amounts, strict=True) if o in line.adjustments_usd}
        cost = _rounded(line.cost, own + sum(amounts))
        usage = line.usage and _rounded(line.usage, own)
        rounded.append(replace(line, cost=cost, usage=usage, adjustments_usd=adjustments))
    return _summed(total, [line.cost for line in rounded]), rounded


def statement_in_cents(statement: Statement) -> Statement:
    total = statement.total
    cost, lines = in_cents(total.cost, statement.lines)
    adjustments = {
        month: sum((line.adjustments_usd.get(month, _NOTHING) for line in lines), _NOTHING)
        for month in total.adjustments_usd
    }
    usage = total.usage and _summed(total.usage, [line.own for line in lines])
    return Statement(CostLine({}, cost, usage, adjustments), lines)


def _rounded(cost: Cost, total: Decimal) -> Cost:
    by_state = cents_of(total, _by_state(cost))
    return replace(cost, total_usd=total, **dict(zip(_STATE_FIELDS, by_state, strict=True)))


def _summed(total: Cost, parts: Sequence[Cost]) -> Cost:
    names = "total_usd", *_STATE_FIELDS
    return replace(total, **{name: sum((getattr(each, name) for each in parts), _NOTHING) for name in names})
