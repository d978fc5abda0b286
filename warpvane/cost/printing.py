"""Statements, pools, prices and the audit trail for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo
from decimal import Decimal

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from schemas.clock import to_datetime
from schemas.ledger import LEDGER_STATES, Cost
from sinks.ledger.calendar import Settlement
from sinks.ledger.pool_history import PoolEntry, PoolHistory
from sinks.ledger.repricing import Movement
from sinks.prices import DEFAULTS_DATE, Prices, money
from warpvane.cost.statement import CostLine, in_cents

NONE = "(none)"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] = ()) -> Table:
    """A heading that starts with > is over figures."""
    columns = (
        Column(name[1:], justify="right", no_wrap=True) if name[0] == ">" else Column(name, overflow="fold")
        for name in headings
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(Text, row))
    if total:
        table.add_row(*map(Text, total), style="bold")
    return table


def local(moment: datetime, zone: tzinfo) -> str:
    return f"{moment.astimezone(zone):%Y-%m-%d %H:%M}"


def print_cost(
    console: Console,
    total: Cost,
    lines: Sequence[CostLine],
    title: str,
    most: int | None = None,
    brief: bool = True,
) -> None:
    total, lines = in_cents(total, lines)
    states = [state for state in LEDGER_STATES if any(getattr(each.cost, f"{state}_usd") for each in lines)]
    mixed = not brief and any(line.cost.source != total.source for line in lines)

    def cells(name: str, cost: Cost) -> list[str]:
        amounts = [cost.total_usd, *(getattr(cost, f"{state}_usd") for state in states)]
        row = [
            name,
            f"{cost.gpu_hours:,.1f}",
            *(money(each, cost.currency) if each else "-" for each in amounts),
        ]
        energy = "-" if cost.energy_kwh is None else f"{cost.energy_kwh:,.1f}"
        use = f"{cost.used_gpu_hours / cost.requested_gpu_hours:.0%}" if cost.requested_gpu_hours > 0 else "-"
        return row if brief else [*row, energy, use, *[cost.source] * mixed]

    named = [("/".join(filter(None, line.group.values())), line.cost) for line in lines]
    rows = (
        [cells(name or NONE, cost) for name, cost in named[:most]] if any(name for name, _ in named) else []
    )
    if rows and (rest := [cost for _, cost in named[len(rows) :]]):
        hours, amount = sum(each.gpu_hours for each in rest), sum(each.total_usd for each in rest)
        rows.append([f"{len(rest):,} more", f"{hours:,.1f}", money(Decimal(amount), total.currency)])
    headings = [title, ">GPU-hours", ">Total", *(f">{state.capitalize()}" for state in states)]
    headings += [] if brief else [">kWh", ">Use", *["Source"] * mixed]
    console.print(_table(headings, rows, cells("All GPUs", total)))
    if total.unpriced_gpu_hours:
        console.print(
            f"{total.unpriced_gpu_hours:,.1f} GPU-hours have no listed price and cost the fallback."
        )


def _pool_cells(entry: PoolEntry, currency: str) -> list[str]:
    gpus = ", ".join(f"{count:,} × {model or 'unknown'}" for model, count in entry.gpus.items())  # noqa: RUF001
    return [
        gpus or "-",
        money(entry.hourly_rate, currency),
        money(entry.running_cost, currency),
        entry.source,
    ]


_POOL_HEADINGS = "GPUs", ">An hour", ">Running cost", "Source"


def print_pools(console: Console, pools: Sequence[PoolHistory]) -> None:
    rows = (
        [each.cluster, each.pool or NONE, each.project or "-", *_pool_cells(each.entries[-1], each.currency)]
        for each in pools
    )
    console.print(_table(["Cluster", "Pool", "Project", *_POOL_HEADINGS], rows))


def print_pool_history(console: Console, pool: PoolHistory, zone: tzinfo) -> None:
    project = f", of project {pool.project}" if pool.project else ""
    console.print(f"Pool {pool.pool or NONE} in {pool.cluster}{project}", style="bold")
    rows = ([local(each.at, zone), each.event, *_pool_cells(each, pool.currency)] for each in pool.entries)
    console.print(_table([f"Time ({zone})", "Entry", *_POOL_HEADINGS], rows))


def print_prices(console: Console, prices: Prices) -> None:
    rows = [
        [
            *(each or "any" for each in (rate.model, rate.cluster, rate.pool, rate.capacity)),
            local(to_datetime(start_ms), prices.billing.zone) if start_ms else "always",
            f"{rate.per_hour:f}",
            f"AWS on-demand, {DEFAULTS_DATE}" if is_default else "your settings",
        ]
        for rate, _, start_ms, is_default in prices.listings
    ]
    fallback = [
        *["any"] * 4,
        "always",
        f"{prices.fallback.usd_per_hour.normalize():f}",
        "no price: the fallback",
    ]
    headings = ["Model", "Cluster", "Pool", "Capacity", "From", f">{prices.currency} an hour", "Source"]
    console.print(_table(headings, [*rows, fallback]))
    console.print("The first line that matches a GPU, and whose time has come, is its price.")


def print_settlements(console: Console, settlements: Iterable[Settlement], zone: tzinfo) -> None:
    rows = (
        [
            each.month,
            each.timezone,
            money(each.total, each.currency),
            local(each.closed_at, zone),
            each.closed_by,
            each.note,
        ]
        for each in settlements
    )
    console.print(_table(["Closed month", "Time zone", ">Total", "Closed", "By", "Note"], rows))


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
    console.print(
        _table(["Adjustment", "For", "Posted to", ">GPU-hours", ">Amount", "Made", "By", "Reason"], rows)
    )
