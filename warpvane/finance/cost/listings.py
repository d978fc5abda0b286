"""Prints pools, prices, closed months and adjustments for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import tzinfo

from rich.console import Console

from schemas.clock import to_datetime
from sinks.ledger.closing import ClosedMonth
from sinks.ledger.pool_history import PoolEntry, PoolHistory
from sinks.ledger.prices import Prices, money, moneys
from sinks.ledger.repricing import Movement
from warpvane.finance.cost.printing import NONE, local
from warpvane.reports.table import print_table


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
    print_table(console, ["Cluster", "Pool", "Project", *_POOL_HEADINGS], rows)


def print_pool_history(console: Console, pool: PoolHistory, zone: tzinfo) -> None:
    project = f", of project {pool.project}" if pool.project else ""
    console.print(f"Pool {pool.pool or NONE} in {pool.cluster}{project}", style="bold")
    rows = ([local(each.at, zone), _event(each), *_pool_cells(each)] for each in pool.entries)
    print_table(console, [f"Time ({zone})", "Entry", *_POOL_HEADINGS], rows)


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
    print_table(console, headings, [*rows, fallback])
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
    print_table(console, ["Closed month", "Time zone", ">Total", "Closed", "By", "Note"], rows)


def print_movements(console: Console, movements: Iterable[Movement], zone: tzinfo) -> None:
    rows = (
        [
            *(
                each.id,
                each.for_month,
                each.posted_month,
                # Only late data adds hours. A repricing's 0.0 would read as if no hour had been repriced.
                f"{each.gpu_hours:,.1f}" if each.gpu_hours else "-",
                money(each.amount, each.currency),
            ),
            *(local(each.made_at, zone), each.made_by, each.reason),
        ]
        for each in movements
    )
    print_table(
        console,
        ["Adjustment", "For", "Posted to", ">Added GPU-hours", ">Amount", "Made", "By", "Reason"],
        rows,
    )
