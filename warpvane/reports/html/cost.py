"""What the GPUs cost, by state and by workload."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from schemas.ledger import LEDGER_STATES, Cost, LedgerState
from schemas.text import qualified
from sinks.ledger.prices import money
from warpvane.finance.cost.statement import CostLine, apportion, in_cents
from warpvane.reports.analysis import Analysis, PriceUsed
from warpvane.reports.html.tables import Row, Table
from warpvane.reports.html.wording import hours

MAX_WORKLOADS = MAX_PRICES = 25
_SOURCES = {
    "own": "The sender's own price",
    "own fallback": "The sender's own fallback, for models with no price",
    "fallback": "Warpvane's fallback, a placeholder for models with no price",
}


class Segment(NamedTuple):
    """One state's part of a bar."""

    state: LedgerState
    amount: str
    left_pct: Decimal
    width_pct: Decimal


class CostSection(NamedTuple):
    total: Cost
    # The price of a GPU-hour, which is the mean where there are several.
    rate: str
    has_one_price: bool
    has_losses: bool
    names_models: bool
    bar: list[Segment]
    # Whole numbers that add up to 100.
    shares_pct: dict[LedgerState, int]
    prices: Table | None
    by_workload: Table | None


def _amount(cost: Cost, state: str) -> Decimal:
    amount: Decimal = getattr(cost, f"{state}_usd")
    return amount


def _bar(cost: Cost, full: Decimal) -> list[Segment]:
    segments, left_pct = [], Decimal(0)
    for state in LEDGER_STATES:
        if amount := _amount(cost, state):
            segments.append(Segment(state, money(amount, cost.currency), left_pct, amount / full * 100))
            left_pct += segments[-1].width_pct
    return segments


def _shares_pct(total: Cost, states: Sequence[LedgerState]) -> dict[LedgerState, int]:
    exact = [100 * Fraction(_amount(total, state)) / Fraction(total.total_usd) for state in states]
    return dict(zip(states, apportion(100, exact), strict=True)) if states else {}


def _name(line: CostLine) -> str:
    return qualified(line.group.get("namespace"), line.group.get("workload"))


def _by_workload(total: Cost, lines: Sequence[CostLine], states: Sequence[LedgerState]) -> Table:
    def row(name: str, cost: Cost, has_bar: bool = False) -> Row:
        amounts = {state.capitalize(): _amount(cost, state) for state in ("total", *states)}
        return {
            "Workload": name,
            "Share": _bar(cost, max(each.cost.total_usd for each in lines)) if has_bar else None,
            "GPU-hours": hours(cost.gpu_hours),
            **{heading: money(each, cost.currency) if each else None for heading, each in amounts.items()},
        }

    rows = [row(_name(line) or "(no workload)", line.cost, has_bar=True) for line in lines[:MAX_WORKLOADS]]
    if rest := [line.cost for line in lines[MAX_WORKLOADS:]]:
        names = ("gpu_hours", "total_usd", *(f"{state}_usd" for state in states))
        sums = {name: sum(getattr(each, name) for each in rest) for name in names}
        rows.append(row(f"{len(rest):,} more", replace(total, **sums)))
    return Table(rows, total=row("All GPUs", total))


def _prices(prices: Sequence[PriceUsed], currency: str) -> Table:
    rows = [
        {
            "Model": each.model or "Unknown model",
            "Per GPU-hour": _rate(each.usd_per_hour, currency),
            "GPU-hours": hours(each.gpu_hours),
            "Whose price": _SOURCES.get(each.source, f"Warpvane's default: {each.source}"),
        }
        for each in prices[:MAX_PRICES]
    ]
    return Table(rows, len(prices[MAX_PRICES:]))


def _rate(per_hour: Decimal, currency: str) -> str:
    """With all its digits, so that a reader can multiply."""
    cents, exact = f"{per_hour:,.2f}", f"{per_hour.normalize():,f}"
    return money(per_hour, currency).replace(cents, cents if per_hour == round(per_hour, 2) else exact)


def cost_section(analysis: Analysis) -> CostSection | None:
    if not analysis.cost.gpu_hours:
        return None
    total, lines = in_cents(analysis.cost, analysis.cost_by_workload)
    states = [state for state in LEDGER_STATES if _amount(total, state)]
    mean = analysis.cost.total_usd / Decimal(analysis.cost.gpu_hours)
    rates = {price.usd_per_hour for price in analysis.prices}
    return CostSection(
        total=total,
        rate=_rate(min(rates), total.currency) if len(rates) == 1 else money(mean, total.currency),
        has_one_price=len(rates) == 1,
        has_losses=any(incident.wasted_usd for incident in analysis.incidents),
        names_models=any(gpu.model for gpu in analysis.gpus),
        bar=_bar(total, total.total_usd),
        shares_pct=_shares_pct(total, states),
        prices=_prices(analysis.prices, total.currency) if analysis.prices else None,
        by_workload=_by_workload(total, lines, states) if any(map(_name, lines)) else None,
    )
