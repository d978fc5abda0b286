"""Prints statements for a terminal."""

from collections.abc import Callable, Sequence
from datetime import datetime, tzinfo
from decimal import Decimal

from msgspec.structs import replace
from rich.console import Console

from schemas.goodput import Goodput, GoodputLine, add_up_goodput, goodput_of
from schemas.ledger import LEDGER_STATES, Cost
from sinks.goodput.groups import Groups
from sinks.ledger.prices import money
from warpvane.finance.cost.lost_time import describe_goodput, percent
from warpvane.finance.cost.statement import CostLine, Statement, in_cents, statement_in_cents
from warpvane.reports.table import print_table, unwrapped_width

NONE = "(none)"
_POLICY_NOTES = {
    "shared": " Unallocated cost is shared out.",
    "mixed": " Some months share out unallocated cost.",
}


def local(moment: datetime, zone: tzinfo) -> str:
    return f"{moment.astimezone(zone):%Y-%m-%d %H:%M}"


def print_cost(
    console: Console,
    total: Cost,
    lines: Sequence[CostLine],
    title: str,
    most: int | None = None,
    brief: bool = True,
    goodput: tuple[Goodput, Sequence[GoodputLine]] | None = None,
) -> None:
    """`goodput` is that of the whole and of the same groups, so that Busy isn't taken for useful work."""
    whole, by_group = goodput or (None, ())
    shares = {tuple(each.group.values()): each.goodput for each in by_group}
    _print_rounded(console, *in_cents(total, lines), title, most, brief, whole, shares.get)


def _print_rounded(
    console: Console,
    total: Cost,
    lines: Sequence[CostLine],
    title: str,
    most: int | None,
    brief: bool,
    whole: Goodput | None,
    share_of: Callable[[tuple[str, ...]], float | None],
) -> None:
    has_goodput = whole is not None and whole.goodput is not None
    states = [state for state in LEDGER_STATES if any(getattr(each.cost, f"{state}_usd") for each in lines)]
    mixed = not brief and any(line.cost.source != total.source for line in lines)

    def cells(name: str, cost: Cost, share: float | None) -> list[str]:
        amounts = [cost.total_usd, *(getattr(cost, f"{state}_usd") for state in states)]
        row = [
            name,
            f"{cost.gpu_hours:,.1f}",
            *(money(each, cost.currency) if each else "-" for each in amounts),
        ]
        energy = "-" if cost.energy_kwh is None else f"{cost.energy_kwh:,.1f}"
        use = f"{cost.used_gpu_hours / cost.requested_gpu_hours:.0%}" if cost.requested_gpu_hours > 0 else "-"
        useful = [percent(share)] * has_goodput
        return [*row, *useful] if brief else [*row, energy, use, *useful, *[cost.source] * mixed]

    is_grouped = any(name for line in lines for name in line.group.values())
    rows = [
        cells(_name(o), o.cost, share_of(tuple(o.group.values()))) for o in lines[: most if is_grouped else 0]
    ]
    if rows and (rest := [each.cost for each in lines[len(rows) :]]):
        hours, amount = sum(each.gpu_hours for each in rest), sum(each.total_usd for each in rest)
        rows.append([f"{len(rest):,} more", f"{hours:,.1f}", money(Decimal(amount), total.currency)])
    headings = [title, ">GPU-hours", ">Total", *(f">{state.capitalize()}" for state in states)]
    headings += [">kWh", ">Use"] * (not brief) + [">Goodput"] * has_goodput + ["Source"] * mixed
    rows.append(cells("All GPUs", total, whole.goodput if whole else None))
    parts: list[Sequence[int]] = [range(len(headings))]
    if not brief and unwrapped_width(headings, rows) > console.width:
        # Two tables, with the states in the second.
        parts = [[0, 1, 2, *range(3 + len(states), len(headings))], [0, *range(3, 3 + len(states))]]
    for number, part in enumerate(parts):
        picked = [[row[column] if column < len(row) else "" for column in part] for row in (headings, *rows)]
        console.line(number)
        print_table(console, picked[0], picked[1:-1], picked[-1])
    if whole and has_goodput:
        console.print(describe_goodput(whole))
    if total.unpriced_gpu_hours:
        console.print(
            f"{total.unpriced_gpu_hours:,.1f} GPU-hours have no listed price and cost the fallback."
        )


def _name(line: CostLine) -> str:
    """A dash stands for a part that is empty, so that the others can be told apart."""
    if not any(line.group.values()):
        return max(reversed(line.placeholders.values()), key=lambda each: "unallocated" in each, default=NONE)
    return "/".join(name or "-" for key, name in line.group.items() if name or key != "namespace")


def describe_period(bounds: Sequence[datetime | None], zone: tzinfo) -> str:
    ends = [f"{word} {local(at, zone)}" for word, at in zip(("from", "to"), bounds, strict=True) if at]
    return f"{' '.join(ends)} ({zone})" if ends else "all that is booked"


def print_statement(
    console: Console,
    statement: Statement,
    title: str,
    most: int | None,
    period: str,
    policy: str,
    names_currency: bool,
    times: Groups,
) -> None:
    """The period's own time, and apart from it what was posted for closed months."""
    total, lines = statement_in_cents(statement)
    currency = total.cost.currency
    if not lines:
        console.print(f"No GPU time is booked{f' in {currency}' * names_currency}.")
        return
    if names_currency:
        console.print(f"Booked in {currency}", style="bold")
    own_times = (o for some in times.values() for o in some if o.currency == currency)
    whole = add_up_goodput(own_times, currency)

    def share_of(group: tuple[str, ...]) -> float | None:
        return goodput_of([each for each in times.get(group, ()) if each.currency == currency])

    if used := [replace(o, cost=o.own) for o in lines if o.own.gpu_hours or o.own.total_usd]:
        _print_rounded(console, total.own, used, title, most, False, whole, share_of)
    if total.adjustments_usd:
        console.line(bool(used))
        _print_adjustments(console, Statement(total, lines), title, most)
    console.print(f"Period: {period}. Source: {total.cost.source}.{_POLICY_NOTES.get(policy, '')}")
    for month, amount in total.adjustments_usd.items():
        console.print(f"It includes {money(amount, currency)} of adjustments for {month}.")
    if total.adjustments_usd:
        console.print("`warpvane cost audit` says who made each adjustment, and why.")


def _print_adjustments(console: Console, statement: Statement, title: str, most: int | None) -> None:
    total, lines = statement
    months, currency = list(total.adjustments_usd), total.cost.currency

    def figures(line: CostLine) -> list[Decimal]:
        adjustments = (line.adjustments_usd.get(month, Decimal(0)) for month in months)
        return [line.own.total_usd, *adjustments, line.cost.total_usd]

    def cells(name: str, some: Sequence[CostLine]) -> list[str]:
        columns = zip(*map(figures, some), strict=True)
        return [name, *(money(sum(column, Decimal(0)), currency) for column in columns)]

    adjusted = [each for each in lines if each.adjustments_usd]
    rows = [cells(_name(each), [each]) for each in adjusted[:most]]
    if rest := [*adjusted[len(rows) :], *(each for each in lines if not each.adjustments_usd)]:
        rows.append(cells(f"{len(rest):,} more", rest))
    headings = [title, ">This period", *(f">Adjustment for {month}" for month in months), ">Net total"]
    print_table(console, headings, rows, cells("All GPUs", [total]))
