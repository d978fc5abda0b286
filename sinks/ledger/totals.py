"""Charges by group, and their totals in each currency."""

from collections import Counter, defaultdict
from itertools import chain

from schemas.ledger import Charge, Cost, Rate, add_up

Charges = dict[tuple[str, ...], list[Charge]]


def by_currency(charges: Charges, first: str = "") -> dict[str, Charges]:
    """In the order of their codes, but for `first`. One whose time was all reversed is left out."""
    found: dict[str, Charges] = defaultdict(lambda: defaultdict(list))
    time_ms = Counter[tuple[str, tuple[str, ...], str, Rate]]()
    for group, own in charges.items():
        for each in own:
            found[each.currency][group].append(each)
            time_ms[each.currency, group, each.for_month, each.rate] += each.gpu_ms
    nonzero = {currency for (currency, *_), gpu_ms in time_ms.items() if gpu_ms}
    return {code: found[code] for code in sorted(nonzero, key=lambda code: (code != first, code))}


def totals_of(charges: Charges, first: str = "") -> list[Cost]:
    """One for each currency."""
    return [add_up(chain.from_iterable(own.values())) for own in by_currency(charges, first).values()]
