"""Charges as lines that add up to their total, in millionths and in cents."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from math import floor

from msgspec import Struct
from msgspec.structs import replace

from schemas.ledger import LEDGER_STATES, Cost, add_up, to_cents
from sinks.ledger.charges import Charges

_CENT = Decimal("0.01")
# The keys of a line's group, under each grouping.
GROUPINGS = {
    **{name: (name,) for name in ("cluster", "project", "team", "namespace", "model", "capacity")},
    "pool": ("cluster", "pool"),
    "workload": ("namespace", "workload"),
    "user": ("user",),
    "cost-centre": ("cost_centre",),
}


class CostLine(Struct):
    group: dict[str, str]
    cost: Cost


def ledger_columns(keys: Iterable[str]) -> list[str]:
    return ["user_name" if key == "user" else key for key in keys]


def cost_lines(charges: Charges, by: Iterable[str], currency: str = "USD") -> tuple[Cost, list[CostLine]]:
    """The total, and a line for each group with the dearest first. `currency` is for when there are none."""
    total = add_up((charge for own in charges.values() for charge in own), currency)
    lines = [
        CostLine(dict(zip(by, group, strict=True)), add_up(own)) for group, own in sorted(charges.items())
    ]
    return total, sorted(lines, key=lambda line: -line.cost.total_usd)


def apportion(total: int, exact: Sequence[Fraction]) -> list[int]:
    """Whole numbers that add up to `total`. The largest remainders are rounded up.

    >>> apportion(100, [Fraction(100, 3)] * 3)
    [34, 33, 33]
    """
    whole = [floor(each) for each in exact]
    # Nothing stays nothing.
    order = sorted((n for n, each in enumerate(exact) if each), key=lambda n: whole[n] - exact[n]) or [0]
    for step in range(abs(missing := total - sum(whole))):
        whole[order[(step if missing > 0 else -1 - step) % len(order)]] += 1 if missing > 0 else -1
    return whole


def cents_of(total: Decimal, amounts: Sequence[Decimal]) -> list[Decimal]:
    cents = (
        apportion(int(to_cents(total) * 100), [Fraction(each) * 100 for each in amounts]) if amounts else []
    )
    return [each * _CENT for each in cents]


def in_cents(total: Cost, lines: Sequence[CostLine]) -> tuple[Cost, list[CostLine]]:
    """Every row and column adds up. The total is the same under any grouping."""
    names, rounded = [f"{state}_usd" for state in LEDGER_STATES], []
    totals = cents_of(total.total_usd, [line.cost.total_usd for line in lines])
    for line, own in zip(lines, totals, strict=True):
        by_state = cents_of(own, [getattr(line.cost, name) for name in names])
        rounded.append(
            CostLine(line.group, replace(line.cost, total_usd=own, **dict(zip(names, by_state, strict=True))))
        )
    sums = {
        name: sum((getattr(line.cost, name) for line in rounded), 0 * _CENT) for name in ("total_usd", *names)
    }
    return replace(total, **sums), rounded
