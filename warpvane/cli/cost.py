"""`cost` itself, and what it shares with the commands under it."""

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
from schemas.text import listed
from sinks.clock import wall_clock
from sinks.database import Database
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import Charges, as_booked_ms, span_ms
from sinks.prices import Prices, money
from sinks.queries import Scope, workers_own_settings
from warpvane.cli.options import (
    ConfigOption,
    DatabaseOption,
    JsonOption,
    parse_period,
    print_json,
    settings_from,
    warn,
)
from warpvane.cli.queries import Cluster, reading
from warpvane.cost import exports, printing
from warpvane.cost.sharing import Sharing
from warpvane.cost.statement import GROUPINGS, cost_lines, ledger_columns
from warpvane.reports import new_console

cost = typer.Typer()

Month = Annotated[str | None, typer.Option(metavar="YYYY-MM", help="One month in the billing time zone.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="From this time in the billing time zone, or age, as in 24h."),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Before this time or age.")]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    FOCUS = "focus"


class Unallocated(StrEnum):
    APART = "apart"
    SHARED = "shared"


class Common(NamedTuple):
    """Flags that are taken both before and after a command's word."""

    config: Path | None
    database: str | None
    as_json: bool
    cluster: str | None = None


def merged(context: typer.Context, own: Common) -> Common:
    return Common(*(inner or outer for inner, outer in zip(own, context.obj, strict=True)))  # type: ignore[arg-type]


@contextmanager
def opening(flags: Common, timezone: str | None = None) -> Iterator[tuple[Database, Prices]]:
    prices = settings_from(flags.config, more={("billing", "timezone"): timezone}).price_list()
    with reading(flags.config, flags.database, flags.cluster) as (database, _):
        yield database, prices


def _forgotten(database: Database, prices: Prices, cluster: str | None) -> set[str]:
    return workers_own_settings(database, cluster).difference(prices.own_settings)


def check_settings(database: Database, prices: Prices, cluster: str | None, needed: set[str]) -> None:
    if names := sorted(_forgotten(database, prices, cluster) & needed):
        raise UserError(
            f"the workers set {listed(names)}, and these settings leave the default;"
            " pass their file with --config, or --force if this is what you mean"
        )


def period_ms(calendar: Calendar, month: str | None, since: str | None, until: str | None) -> tuple[int, int]:
    if month and (since or until):
        raise UserError("--month is a whole period, so it goes with neither --since nor --until")
    if month:
        return calendar.span_ms(month.strip())
    return span_ms(calendar, Scope(None, *parse_period(since, until, calendar.zone)))


def _groupings(by: list[str] | None) -> list[str]:
    names = [name.strip().lower() for each in by or ["workload"] for name in each.split(",")]
    names = [name.replace("_", "-").replace("center", "centre") for name in names]
    for name in names:
        if name not in GROUPINGS:
            raise UserError(f"--by {name!r} is none of {listed(sorted(GROUPINGS), len(GROUPINGS))}")
    return list(dict.fromkeys(names))


@cost.callback(invoke_without_command=True)
def report(
    context: typer.Context,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            autocompletion=lambda: sorted(GROUPINGS),
            help=f"One or more of {', '.join(sorted(GROUPINGS))}. Default: workload.",
        ),
    ] = None,
    cluster: Cluster = None,
    month: Month = None,
    since: Since = None,
    until: Until = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The zone of months and times (billing.timezone).")
    ] = None,
    unallocated: Annotated[
        Unallocated | None,
        typer.Option(
            case_sensitive=False, help="Show unused GPUs' cost apart, or share it out (billing.unallocated)."
        ),
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In a table, sum up all but N lines.")
    ] = None,
    currency: Annotated[
        str | None, typer.Option(metavar="CODE", help="Only what was booked in this currency.")
    ] = None,
    form: Annotated[
        Format,
        typer.Option("--format", case_sensitive=False, help="focus is CSV with the FinOps FOCUS columns."),
    ] = Format.TABLE,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Show what GPU time cost, by state; close a month; or reprice one.

    The ledger is hourly, so a period takes in every hour that it touches.

    Example: warpvane cost --since 7d --top 10  # The last week's dearest workloads
    Example: warpvane cost --by project,team --month 2026-04 --format csv  # A month's bill
    """
    context.obj = flags = Common(config, database, as_json, cluster)
    if context.invoked_subcommand:
        if any((by, month, since, until, timezone, unallocated, top, currency, form is not Format.TABLE)):
            raise UserError(f"the flags of `cost {context.invoked_subcommand}` go after that word")
        return
    if as_json and form not in (Format.TABLE, Format.JSON):
        raise UserError(f"--json and --format {form} can't both be had")
    if form is Format.FOCUS and not (month or since):
        raise UserError("every FOCUS row states its period, so pass --month or --since")
    names = _groupings(by)
    keys = list(dict.fromkeys(key for name in names for key in GROUPINGS[name]))
    columns = exports.FOCUS_GROUPS if form is Format.FOCUS else ledger_columns(keys)
    with opening(flags, timezone) as (opened, prices), opened.transaction(write=False) as connection:
        if not timezone and "billing.timezone" in _forgotten(opened, prices, cluster):
            warn("the workers have a billing.timezone and these settings don't, so this is in UTC")
        calendar = Calendar(connection, prices.billing.zone)
        span = period_ms(calendar, month, since, until)
        sharing = Sharing(
            connection, calendar, prices.billing.unallocated, unallocated.value if unallocated else None
        )
        charges = sharing.read(cluster, span, columns)
        span = as_booked_ms(connection, span[0]), as_booked_ms(connection, span[1])
    policy = next(iter(sharing.applied)) if len(sharing.applied) == 1 else "mixed"
    if currency:
        kept = {
            key: [each for each in own if each.currency == currency.upper()] for key, own in charges.items()
        }
        charges = {key: own for key, own in kept.items() if own}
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
        more = {
            "since": start,
            "until": end,
            "timezone": (start or end) and str(calendar.zone),
            "unallocated": policy != "apart" and policy,
            "adjustments_usd": _adjustments(charges),
        }
        print_json({"cost": total, "lines": lines} | {key: value for key, value in more.items() if value})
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
        shared = {
            "shared": " Unallocated cost is shared out.",
            "mixed": " Some months share out unallocated cost.",
        }
        console.print(f"Period: {when}. Source: {total.source}.{shared.get(policy, '')}")
        for name, amount in _adjustments(charges).items():
            console.print(f"It includes {money(amount, total.currency)} of adjustments for {name}.")


def _adjustments(charges: Charges) -> dict[str, Decimal]:
    """What the period holds for closed months before it."""
    found: dict[str, Decimal] = {}
    for each in (charge for own in charges.values() for charge in own if charge.for_month):
        found[each.for_month] = found.get(each.for_month, 0) + each.gpu_ms * each.rate.usd_per_hour / HOUR_MS
    return {month: round_usd(amount) for month, amount in sorted(found.items())}
