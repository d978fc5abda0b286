"""What the GPUs cost, by state and by workload."""

from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from xml.etree.ElementTree import Element

from msgspec.structs import replace

from schemas.ledger import LEDGER_STATES, Cost, LedgerState
from schemas.text import qualified
from sinks.prices import money
from warpvane.analysis import Analysis, PriceUsed
from warpvane.cost.statement import CostLine, apportion, in_cents
from warpvane.html_report.markup import Part, left_out, prose, section, table, tag

MAX_WORKLOADS = MAX_PRICES = 25
_SOURCES = {
    "own": "The sender's own price",
    "own fallback": "The sender's own fallback, for models with no price",
    "fallback": "Warpvane's fallback, a placeholder for models with no price",
}
_MEANINGS: dict[LedgerState, str] = {
    "busy": "held and working",
    "idle": "held and doing nothing",
    "unmeasured": "with no reading",
    "unallocated": "held by nobody",
    "unavailable": "broken or drained",
}


def _amount(cost: Cost, state: str) -> Decimal:
    amount: Decimal = getattr(cost, f"{state}_usd")
    return amount


def _bar(cost: Cost, full: Decimal, height_px: int) -> Element:
    parts, left_pct = [], Decimal(0)
    for state in LEDGER_STATES:
        if amount := _amount(cost, state):
            told = tag("title", f"{state.capitalize()}: {money(amount, cost.currency)}")
            width_pct = amount / full * 100
            parts.append(
                tag(f"rect.{state}", told, x=f"{left_pct:.2f}%", width=f"{width_pct:.2f}%", height="100%")
            )
            left_pct += width_pct
    # The figures stand beside it.
    return tag("svg.bar", *parts, height=height_px, aria_hidden="true")


def _by_state(total: Cost, states: Sequence[LedgerState]) -> Element:
    exact = [100 * Fraction(_amount(total, state)) / Fraction(total.total_usd) for state in states]
    shares = {
        state: f"{pct}%" if pct else "Under 1%"
        for state, pct in zip(states, apportion(100, exact), strict=True)
    }
    items = (
        tag(
            "div",
            tag(
                "dt",
                tag("svg", tag(f"rect.{state}", width=10, height=10), width=10, height=10),
                state.capitalize(),
            ),
            tag("dd", tag("b", money(_amount(total, state), total.currency))),
            tag("dd.muted", f"{shares[state]}, {_MEANINGS[state]}"),
        )
        for state in states
    )
    return tag("dl.facts.states", *items)


def _name(line: CostLine) -> str:
    return qualified(line.group.get("namespace"), line.group.get("workload"))


def _by_workload(total: Cost, lines: Sequence[CostLine], states: Sequence[LedgerState]) -> Element:
    def row(name: str, cost: Cost, has_bar: bool = False) -> list[Part]:
        amounts = (_amount(cost, state) for state in ("total", *states))
        return [
            name,
            _bar(cost, max(each.cost.total_usd for each in lines), 12) if has_bar else None,
            _hours(cost.gpu_hours),
            *(money(each, cost.currency) if each else None for each in amounts),
        ]

    rows = [row(_name(line) or "(no workload)", line.cost, has_bar=True) for line in lines[:MAX_WORKLOADS]]
    if rest := [line.cost for line in lines[MAX_WORKLOADS:]]:
        names = ("gpu_hours", "total_usd", *(f"{state}_usd" for state in states))
        sums = {name: sum(getattr(each, name) for each in rest) for name in names}
        rows.append(row(f"{len(rest):,} more", replace(total, **sums)))
    headings = ["Workload", "*Share", ">GPU-hours", ">Total", *(f">{state.capitalize()}" for state in states)]
    return table(headings, rows, row("All GPUs", total))


def _prices(prices: Sequence[PriceUsed], currency: str) -> list[Part]:
    rows = [
        [
            each.model or "Unknown model",
            _rate(each.usd_per_hour, currency),
            _hours(each.gpu_hours),
            _SOURCES.get(each.source, f"Warpvane's default: {each.source}"),
        ]
        for each in prices[:MAX_PRICES]
    ]
    body = table(["Model", ">Per GPU-hour", ">GPU-hours", "*Whose price"], rows)
    return [tag("h3", "Prices"), tag("div.narrow", body), left_out(len(prices), MAX_PRICES)]


def _rate(per_hour: Decimal, currency: str) -> str:
    """With all its digits, so that a reader can multiply."""
    cents, exact = f"{per_hour:,.2f}", f"{per_hour.normalize():,f}"
    return money(per_hour, currency).replace(cents, cents if per_hour == round(per_hour, 2) else exact)


def _hours(gpu_hours: float) -> str:
    """A few minutes would otherwise read 0.0."""
    return f"{gpu_hours:,.{1 if gpu_hours >= 100 else 2 if gpu_hours >= 1 else 3}f}"


def cost_section(analysis: Analysis) -> Element | None:
    if not analysis.cost.gpu_hours:
        return None
    total, lines = in_cents(analysis.cost, analysis.cost_by_workload)
    states = [state for state in LEDGER_STATES if _amount(total, state)]
    mean = analysis.cost.total_usd / Decimal(analysis.cost.gpu_hours)
    each = f"{money(mean, total.currency)} each on average"
    if len(rates := {price.usd_per_hour for price in analysis.prices}) == 1:
        each = f"{_rate(rates.pop(), total.currency)} each"
    lead = f" for {_hours(total.gpu_hours)} GPU-hours, at {each}."
    if any(incident.wasted_usd for incident in analysis.incidents):
        lead += " The incidents' losses are part of this, not an addition."
    parts: list[Part] = [tag("p", tag("b", money(total.total_usd, total.currency)), lead)]
    if total.unpriced_gpu_hours:
        unpriced = f"{_hours(total.unpriced_gpu_hours)} GPU-hours have no listed price and cost the fallback."
        if not any(gpu.model for gpu in analysis.gpus):
            unpriced += " The recording names no GPU model; pass one, as in `--gpu-model H100`."
        parts.append(tag("p.caution", *prose(unpriced)))
    if states:
        parts += [_bar(total, total.total_usd, 22), _by_state(total, states)]
    if analysis.prices:
        parts.append(tag("div.part.prices", *_prices(analysis.prices, total.currency)))
    if any(map(_name, lines)):
        parts.append(tag("div.part", tag("h3", "By workload"), _by_workload(total, lines, states)))
    return section("Cost", tag("div.panel.cost", *parts), id="cost")
