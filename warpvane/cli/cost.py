"""`cost`, and its commands for pools, prices, closing a month and repricing."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from schemas.clock import HOUR_MS, MAX_TIME_MS, to_datetime, to_ms
from schemas.errors import UserError
from schemas.ledger import round_usd
from schemas.text import counted, listed
from sinks.billing import Policy
from sinks.clock import wall_clock
from sinks.database import Database
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import Charges, span_ms
from sinks.ledger.closing import close_month
from sinks.ledger.pool_history import find_pools
from sinks.ledger.repricing import Repricing, find_movements
from sinks.prices import DEFAULTS_DATE, Prices, money
from sinks.queries import Scope
from warpvane.cli.options import (
    ByOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    check_note,
    parse_period,
    print_json,
    settings_from,
    warn,
    who,
)
from warpvane.cli.queries import Cluster, reading
from warpvane.cost import exports, printing
from warpvane.cost.statement import cost_lines, read_statement
from warpvane.names import check_known
from warpvane.reports import new_console

cost = typer.Typer()

Month = Annotated[str | None, typer.Option(metavar="YYYY-MM", help="One month in the billing time zone.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="From this time in the billing time zone, or age, as in 24h."),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Before this time or age.")]

_GROUPINGS = {
    **{name: (name,) for name in ("cluster", "project", "team", "namespace", "model", "capacity")},
    "pool": ("cluster", "pool"),
    "workload": ("namespace", "workload"),
    "user": ("user",),
    "cost-centre": ("cost_centre",),
}


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    FOCUS = "focus"


class Unallocated(StrEnum):
    APART = "apart"
    SHARED = "shared"


class _Common(NamedTuple):
    """Flags that are taken both before and after a command's word."""

    config: Path | None
    database: str | None
    as_json: bool
    cluster: str | None = None


def _merged(context: typer.Context, own: _Common) -> _Common:
    return _Common(*(inner or outer for inner, outer in zip(own, context.obj, strict=True)))  # type: ignore[arg-type]


@contextmanager
def _opened(flags: _Common, timezone: str | None = None) -> Iterator[tuple[Database, Prices]]:
    prices = settings_from(flags.config, more={("billing", "timezone"): timezone}).price_list()
    with reading(flags.config, flags.database, flags.cluster) as (database, _):
        yield database, prices


def _span_ms(calendar: Calendar, month: str | None, since: str | None, until: str | None) -> tuple[int, int]:
    if month and (since or until):
        raise UserError("--month is a whole period, so it goes with neither --since nor --until")
    if month:
        return calendar.span_ms(month.strip())
    return span_ms(calendar, Scope(None, *parse_period(since, until, calendar.zone)))


def _groupings(by: list[str] | None) -> list[str]:
    names = [name.strip().lower() for each in by or ["workload"] for name in each.split(",")]
    names = [name.replace("_", "-").replace("center", "centre") for name in names]
    for name in names:
        if name not in _GROUPINGS:
            raise UserError(f"--by {name!r} is none of {listed(sorted(_GROUPINGS), len(_GROUPINGS))}")
    return list(dict.fromkeys(names))


@cost.callback(invoke_without_command=True)
def report(
    context: typer.Context,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT", help=f"One or more of {', '.join(sorted(_GROUPINGS))}. Default: workload."
        ),
    ] = None,
    cluster: Cluster = None,
    month: Month = None,
    since: Since = None,
    until: Until = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="In place of billing.timezone.")
    ] = None,
    unallocated: Annotated[
        Unallocated | None, typer.Option(case_sensitive=False, help="In place of billing.unallocated.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In a table, sum up all but N lines.")
    ] = None,
    form: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="focus is CSV too.")
    ] = Format.TABLE,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Show what GPU time cost, by state; close a month; or reprice one.

    The ledger is hourly, so a period takes in every hour that it touches.

    Example: warpvane cost --by project,team --month 2026-04 --format csv
    """
    context.obj = flags = _Common(config, database, as_json, cluster)
    if context.invoked_subcommand:
        if any((by, month, since, until, timezone, unallocated, top, form is not Format.TABLE)):
            raise UserError(f"the flags of `cost {context.invoked_subcommand}` go after that word")
        return
    if as_json and form not in (Format.TABLE, Format.JSON):
        raise UserError(f"--json and --format {form} can't both be had")
    if form is Format.FOCUS and not (month or since):
        raise UserError("every FOCUS row states its period, so pass --month or --since")
    names = _groupings(by)
    keys = list(dict.fromkeys(key for name in names for key in _GROUPINGS[name]))
    columns = (
        exports.FOCUS_GROUPS if form is Format.FOCUS else [key.replace("user", "user_name") for key in keys]
    )
    with _opened(flags, timezone) as (opened, prices), opened.transaction(write=False) as connection:
        calendar = Calendar(connection, prices.billing.zone)
        span = _span_ms(calendar, month, since, until)
        closed = next(
            (each for name, each in calendar.settlements.items() if calendar.closed_ms[name] == span), None
        )
        policy: Policy = unallocated.value if unallocated else (closed or prices.billing).unallocated
        charges = read_statement(connection, calendar, cluster, span, columns, policy)
    if form in (Format.CSV, Format.FOCUS):
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    if form is Format.FOCUS:
        now_ms = to_ms(wall_clock())
        exports.write_focus(
            sys.stdout, charges, span if month or until else (span[0], now_ms + -now_ms % HOUR_MS)
        )
        return
    total, lines = cost_lines(charges, keys, prices.currency)
    start, end = (to_datetime(each) if 0 < each < MAX_TIME_MS else None for each in span)
    if as_json or form is Format.JSON:
        period = {"since": start, "until": end, "timezone": str(calendar.zone), "unallocated": policy}
        print_json({"cost": total, "lines": lines, **period, "adjustments_usd": _adjustments(charges)})
    elif form is Format.CSV:
        exports.write_plain(sys.stdout, keys, total, lines)
    elif not lines:
        print("No GPU time is booked.")
    else:
        title = "/".join(names).replace("-", " ").capitalize()
        printing.print_cost(console := new_console(), total, lines, title, top, brief=False)
        bounds = [
            f"{word} {printing.local(at, calendar.zone)}" for word, at in (("from", start), ("to", end)) if at
        ]
        when = f"{' '.join(bounds)} ({calendar.zone})" if bounds else "all that is booked"
        sharing = " Unallocated cost is shared out." * (policy == "shared")
        console.print(f"Period: {when}. Source: {total.source}.{sharing}")
        for name, amount in _adjustments(charges).items():
            console.print(f"It includes {money(amount, total.currency)} of adjustments for {name}.")


def _adjustments(charges: Charges) -> dict[str, Decimal]:
    """What the period holds for closed months before it."""
    found: dict[str, Decimal] = {}
    for each in (charge for own in charges.values() for charge in own if charge.for_month):
        found[each.for_month] = found.get(each.for_month, 0) + each.gpu_ms * each.rate.usd_per_hour / HOUR_MS
    return {month: round_usd(amount) for month, amount in sorted(found.items())}


@cost.command()
def pools(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="[POOL]", help="Show this pool's history.")] = None,
    cluster: Cluster = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List pools with their rate and running cost, or show one's history.

    Example: warpvane cost pools h100-spot
    """
    flags = _merged(context, _Common(config, database, as_json, cluster))
    with _opened(flags) as (opened, prices):
        found = find_pools(opened, prices, flags.cluster, "" if name == printing.NONE else name)
        if name and not found:
            check_known("pool", name, [each.pool for each in find_pools(opened, prices, flags.cluster, None)])
    if flags.as_json:
        print_json({"pools": found})
    elif not found:
        print("No pool has been booked.")
    elif name is None:
        printing.print_pools(new_console(), found)
    else:
        for each in found:
            printing.print_pool_history(new_console(), each, prices.billing.zone)


@cost.command("prices")
def list_prices(context: typer.Context, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """List the prices of these settings, in the order in which they are tried."""
    flags = _merged(context, _Common(config, None, as_json))
    prices = settings_from(flags.config).price_list()
    if not flags.as_json:
        printing.print_prices(new_console(), prices)
        return
    rates = [
        {name: getattr(rate, name) or None for name in ("model", "cluster", "pool", "capacity")}
        | {
            "per_hour": rate.per_hour,
            "from": to_datetime(start_ms) if start_ms else None,
            "default": is_default,
        }
        for rate, _, start_ms, is_default in prices.listings
    ]
    fallback = prices.fallback.usd_per_hour
    print_json(
        {"currency": prices.currency, "rates": rates, "fallback": fallback, "defaults_date": DEFAULTS_DATE}
    )


@cost.command()
def close(
    context: typer.Context,
    month: Annotated[str, typer.Argument(metavar="YYYY-MM")],
    note: Annotated[str, typer.Option(metavar="TEXT", help="Stored with your name.")] = "",
    force: Annotated[
        bool, typer.Option("--force", help="Even with time that is unpriced or yet to come.")
    ] = False,
    by: ByOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Settle a month for all clusters. Its totals never change again, and it can't be reopened.

    Example: warpvane cost close 2026-04
    """
    flags = _merged(context, _Common(config, database, as_json))
    if flags.cluster:
        raise UserError("a month is closed for all clusters at once, so leave out --cluster")
    with _opened(flags) as (opened, prices):
        closed = close_month(
            opened, prices.billing, month.strip(), who(by), check_note("--note", note), force
        )
    if flags.as_json:
        print_json(closed)
    else:
        print(f"Closed {closed.month} ({closed.timezone}) at {money(closed.total, closed.currency)}.")


@cost.command()
def reprice(
    context: typer.Context,
    month: Month = None,
    since: Since = None,
    until: Until = None,
    cluster: Cluster = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Stored with your name.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would change.")] = False,
    by: ByOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Book a period again under these settings, as adjustment rows.

    Those for a closed month go to the next open one.

    Example: warpvane cost reprice --month 2026-04 --reason "new contract" --dry-run
    """
    flags = _merged(context, _Common(config, database, as_json, cluster))
    if not (month or since):
        raise UserError("say what to reprice, with --month or --since")
    with _opened(flags) as (opened, prices):
        with opened.transaction(write=False) as connection:
            span = _span_ms(Calendar(connection, prices.billing.zone), month, since, until)
        repricing = Repricing(prices, who(by), check_note("--reason", reason), dry_run)
        movements = repricing.run(opened, flags.cluster, *span)
    if models := sorted(repricing.unpriced_models):
        warn(f"these settings have no price for {listed(models)}, which keep the rate that they had")
    if months := sorted(repricing.foreign_months):
        warn(f"left {listed(months)} alone: closed in another currency than {prices.currency}")
    if flags.as_json:
        print_json({"dry_run": dry_run, "rows": repricing.rows, "adjustments": movements})
    elif not movements:
        print("Nothing to adjust.")
    else:
        printing.print_movements(new_console(), movements, prices.billing.zone)
        print(f"{'Would write' if dry_run else 'Wrote'} {counted(repricing.rows, 'adjustment row')}.")


@cost.command()
def audit(
    context: typer.Context,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List the closed months, and every adjustment with who made it and why."""
    flags = _merged(context, _Common(config, database, as_json))
    with _opened(flags) as (opened, prices):
        zone, movements = prices.billing.zone, find_movements(opened)
        with opened.transaction(write=False) as connection:
            closed = list(Calendar(connection, zone).settlements.values())
    if flags.as_json:
        print_json({"closed_months": closed, "adjustments": movements})
        return
    if closed:
        printing.print_settlements(new_console(), closed, zone)
    if movements:
        printing.print_movements(new_console(), movements, zone)
    if not (closed or movements):
        print("No month is closed, and nothing was adjusted.")
