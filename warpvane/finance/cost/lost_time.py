"""Goodput and the cost of lost time, as people read them."""

from collections.abc import Sequence
from decimal import Decimal

from schemas.goodput import CAUSE_NAMES, CAUSES, Cause, Goodput
from schemas.ledger import to_cents
from schemas.text import listed
from sinks.ledger.prices import money
from warpvane.finance.cost.statement import cents_of


def in_percent(goodput: float, decimals: int = 0) -> float:
    """Only time with no loss at all comes to 100."""
    return 100 if goodput == 1 else min(round(100 * goodput, decimals), 100 - 0.1**decimals)


def percent(goodput: float | None, decimals: int = 0, unknown: str = "-") -> str:
    """
    >>> percent(0.9996), percent(0.9996, 1), percent(0.756), percent(1), percent(None)
    ('99%', '99.9%', '76%', '100%', '-')
    """
    return unknown if goodput is None else f"{in_percent(goodput, decimals):.{decimals}f}%"


def losses_in_cents(found: Goodput) -> dict[Cause, Decimal]:
    """The causes that lost any time, the dearest first. They add up to the rounded total."""
    causes: Sequence[Cause] = [each for each in CAUSES if found.lost_gpu_hours_by_cause[each]]
    if not causes:
        return {}
    cents = cents_of(to_cents(found.lost_usd), [found.lost_usd_by_cause[each] for each in causes])
    return dict(sorted(zip(causes, cents, strict=True), key=lambda each: -each[1]))


def describe_goodput(found: Goodput) -> str:
    """Empty where no held time was measured."""
    if found.goodput is None:
        return ""
    text, losses = (
        f"Goodput was {percent(found.goodput)} of the GPU time that was held and measured.",
        losses_in_cents(found),
    )
    if parts := [
        f"{CAUSE_NAMES[each].lower()} {money(own, found.currency)}" for each, own in losses.items() if own
    ]:
        text += (
            f" The rest cost {money(to_cents(found.lost_usd), found.currency)}: {listed(parts, len(parts))}."
        )
    if "hang" in losses or "hardware" in losses:
        text += " Busy goes by utilisation, which a hung GPU reads as 100%."
    return text
