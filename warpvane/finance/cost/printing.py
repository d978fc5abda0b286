"""Prints statements, pools, prices and adjustments for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo
from decimal import Decimal
from itertools import zip_longest

from msgspec.structs import replace
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from schemas.clock import to_datetime
from schemas.goodput import Goodput, GoodputLine, GoodputReport
from schemas.ledger import LEDGER_STATES, Cost
from sinks.ledger.closing import ClosedMonth
from sinks.ledger.pool_history import PoolEntry, PoolHistory
from sinks.ledger.prices import Prices, money, moneys
from sinks.ledger.repricing import Movement
from warpvane.finance.cost.lost_time import describe_goodput, percent
from warpvane.finance.cost.statement import CostLine, Statement, in_cents, statement_in_cents

NONE = "(none)"
_POLICY_NOTES = {
    "shared": " Unallocated cost is shared out.",
    "mixed": " Some months share out unallocated cost.",
}
_LEAST_NAME_CHARS, _GAP_CHARS = 10, 2


def _print_table(
    console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] = ()
) -> None:
    """A heading that starts with > is over figures. Those are never cut, however narrow the terminal."""
    rows, columns = list(rows), []
    for heading, width in zip(headings, widths := _widths(headings, [*rows, total]), strict=True):
        if heading[0] == ">":
            columns.append(Column(heading[1:], justify="right", no_wrap=True, min_width=width))
        else:
            columns.append(Column(heading, overflow="fold", min_width=min(width, _LEAST_NAME_CHARS)))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    least = sum(column.min_width or 0 for column in columns) + _GAP_CHARS * (len(widths) - 1)
    table.width = least if least > console.width else None
    for row in rows:
        table.add_row(*map(Text, row))
    if total:
        table.add_row(*map(Text, total), style="bold")
    console.print(table, crop=False)


def _widths(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    by_column = zip_longest([each.lstrip(">") for each in headings], *rows, fillvalue="")
    return [max(map(cell_len, column)) for column in by_column]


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
    has_goodput = whole is not None and whole.goodput is not None
    total, lines = in_cents(total, lines)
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

    named = [(_name(line), line.cost, shares.get(tuple(line.group.values()))) for line in lines]
    is_grouped = any(name for line in lines for name in line.group.values())
    rows = [cells(*each) for each in named[:most]] if is_grouped else []
    if rows and (rest := [cost for _, cost, _ in named[len(rows) :]]):
        hours, amount = sum(each.gpu_hours for each in rest), sum(each.total_usd for each in rest)
        rows.append([f"{len(rest):,} more", f"{hours:,.1f}", money(Decimal(amount), total.currency)])
    headings = [title, ">GPU-hours", ">Total", *(f">{state.capitalize()}" for state in states)]
    headings += [">kWh", ">Use"] * (not brief) + [">Goodput"] * has_goodput + ["Source"] * mixed
    rows.append(cells("All GPUs", total, whole.goodput if whole else None))
    parts: list[Sequence[int]] = [range(len(headings))]
    if not brief and sum(_widths(headings, rows)) + _GAP_CHARS * (len(headings) - 1) > console.width:
        # Two tables, with the states in the second.
        parts = [[0, 1, 2, *range(3 + len(states), len(headings))], [0, *range(3, 3 + len(states))]]
    for number, part in enumerate(parts):
        picked = [[row[column] if column < len(row) else "" for column in part] for row in (headings, *rows)]
        console.line(number)
        _print_table(console, picked[0], picked[1:-1], picked[-1])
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
    goodput: GoodputReport,
) -> None:
    """The period's own time, and apart from it what was posted for closed months."""
    total, lines = statement_in_cents(statement)
    currency = total.cost.currency
    if not lines:
        console.print(f"No GPU time is booked{f' in {currency}' * names_currency}.")
        return
    if names_currency:
        console.print(f"Booked in {currency}", style="bold")
    if used := [replace(o, cost=o.own, usage=None, adjustments_usd={}) for o in lines if o.own.gpu_hours]:
        print_cost(console, total.own, used, title, most, brief=False, goodput=(goodput, goodput.lines))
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
    _print_table(console, headings, rows, cells("All GPUs", [total]))


def _pool_cells(entry: PoolEntry) -> list[str]:
    gpus = ", ".join(f"{count:,} × {model or 'unknown'}" for model, count in entry.gpus.items())  # noqa: RUF001
    others = entry.other_currencies
    rates = {entry.currency: entry.hourly_rate} | {o.currency: o.hourly_rate for o in others if o.hourly_rate}
    costs = {entry.currency: entry.running_cost} | {o.currency: o.running_cost for o in others}
    return [gpus or "-", moneys(rates), moneys(costs), entry.source]


def _event(entry: PoolEntry) -> str:
    posted = (f"by {money(each.amount, each.currency)} for {each.for_month}" for each in entry.adjustments)
    return f"{entry.event} {', '.join(posted)}".strip()


_POOL_HEADINGS = "GPUs", ">An hour", ">Running cost", "Source"


def print_pools(console: Console, pools: Sequence[PoolHistory]) -> None:
    rows = (
        [each.cluster, each.pool or NONE, each.project or "-", *_pool_cells(each.entries[-1])]
        for each in pools
    )
    _print_table(console, ["Cluster", "Pool", "Project", *_POOL_HEADINGS], rows)


def print_pool_history(console: Console, pool: PoolHistory, zone: tzinfo) -> None:
    project = f", of project {pool.project}" if pool.project else ""
    console.print(f"Pool {pool.pool or NONE} in {pool.cluster}{project}", style="bold")
    rows = ([local(each.at, zone), _event(each), *_pool_cells(each)] for each in pool.entries)
    _print_table(console, [f"Time ({zone})", "Entry", *_POOL_HEADINGS], rows)


def print_prices(console: Console, prices: Prices) -> None:
    rows = [
        [
            *(
                place or "any"
                for place in (each.rate.model, each.rate.cluster, each.rate.pool, each.rate.capacity)
            ),
            local(to_datetime(each.start_ms), prices.billing.zone) if each.start_ms else "always",
            f"{each.rate.per_hour:f}",
            str(each.source or "your settings"),
        ]
        for each in prices.listings
    ]
    fallback = [
        *["any"] * 4,
        "always",
        f"{prices.fallback.usd_per_hour.normalize():f}",
        "no price: the fallback",
    ]
    headings = ["Model", "Cluster", "Pool", "Capacity", "From", f">{prices.currency} an hour", "Source"]
    _print_table(console, headings, [*rows, fallback])
    console.print("The first line that matches a GPU, and whose time has come, is its price.")


def print_settlements(console: Console, settlements: Iterable[ClosedMonth], zone: tzinfo) -> None:
    rows = (
        [
            each.month,
            each.timezone,
            moneys(each.totals),
            local(each.closed_at, zone),
            each.closed_by,
            each.note,
        ]
        for each in settlements
    )
    _print_table(console, ["Closed month", "Time zone", ">Total", "Closed", "By", "Note"], rows)


def print_movements(console: Console, movements: Iterable[Movement], zone: tzinfo) -> None:
    rows = (
        [
            *(
                each.id,
                each.for_month,
                each.posted_month,
                f"{each.gpu_hours:,.1f}",
                money(each.amount, each.currency),
            ),
            *(local(each.made_at, zone), each.made_by, each.reason),
        ]
        for each in movements
    )
    _print_table(
        console, ["Adjustment", "For", "Posted to", ">GPU-hours", ">Amount", "Made", "By", "Reason"], rows
    )
