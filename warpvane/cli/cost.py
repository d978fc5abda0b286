"""`cost` itself, and what it shares with the commands under it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from schemas.clock import MAX_TIME_MS, to_datetime
from schemas.errors import UserError
from schemas.ledger import to_cents
from schemas.text import listed
from sinks.database.connection import Database
from sinks.database.queries import Scope, workers_own_settings
from sinks.ledger.billing import Policy
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import span_ms
from sinks.ledger.prices import Prices, money
from warpvane.cli.incidents import Cluster, reading
from warpvane.cli.shared.options import (
    ConfigOption,
    DatabaseOption,
    JsonOption,
    parse_period,
    print_json,
    settings_from,
    warn,
)
from warpvane.finance.cost import printing
from warpvane.finance.cost.exports import write_plain
from warpvane.finance.cost.focus import write_focus
from warpvane.finance.cost.reading import Filters, LedgerPeriod
from warpvane.finance.cost.statement import GROUPINGS, choose, ledger_columns, statements
from warpvane.reports.terminal import new_console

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
    filters = Filters(cluster, None, currency.strip().upper() if currency else None)
    with opening(flags, timezone) as (opened, prices), opened.transaction(write=False) as connection:
        if not timezone and "billing.timezone" in _forgotten(opened, prices, cluster):
            warn("the workers have a billing.timezone and these settings don't, so this is in UTC")
        calendar = Calendar(connection, prices.billing.zone)
        asked_ms = period_ms(calendar, month, since, until)
        forced: Policy | None = unallocated.value if unallocated else None
        period = LedgerPeriod(connection, calendar, prices, asked_ms, filters, forced)
        if form in (Format.CSV, Format.FOCUS):
            _export(period, keys, form)
            return
        found = statements(period.charges(ledger_columns(keys)), keys, prices.currency)
        bounds = [
            to_datetime(at_ms) if 0 < asked < MAX_TIME_MS else None
            for asked, at_ms in zip(asked_ms, period.span_ms, strict=True)
        ]
        policy = period.policy
        codes = [each.total.cost.currency for each in found]
        later = {code: to_cents(period.adjusted_later((month or "").strip(), code)) for code in codes}
    chosen, others = choose(found, filters.currency, prices.currency)
    if as_json or form is Format.JSON:
        if others and not currency:
            booked = listed(sorted(codes))
            raise UserError(
                f"this period was booked in {booked}, and JSON has one `cost`; choose with --currency"
            )
        more = {
            "since": bounds[0],
            "until": bounds[1],
            "timezone": any(bounds) and str(calendar.zone),
            "unallocated": policy != "apart" and policy,
            "usage": chosen.total.usage,
            "adjustments_usd": chosen.total.adjustments_usd,
            "other_currencies": others,
        }
        figures = {"cost": chosen.total.cost, "lines": chosen.lines}
        print_json(figures | {key: value for key, value in more.items() if value})
        return
    console, title = new_console(), "/".join(names).replace("-", " ").capitalize()
    period_words = printing.describe_period(bounds, calendar.zone)
    for number, each in enumerate([chosen] if currency or not found else found):
        console.line(bool(number))
        printing.print_statement(console, each, title, top, period_words, policy, bool(others))
        if amount := later.get(code := each.total.cost.currency):
            console.print(
                f"This month was adjusted by {money(amount, code)} after it was closed. "
                "A later month's statement has the adjustment."
            )
    if others and currency:
        amounts = listed([money(each.total_usd, each.currency) for each in others])
        console.print(f"--currency leaves out {amounts}.")
    elif others:
        console.print("\nEach currency has its own total, since Warpvane knows no exchange rate.")


def _export(period: LedgerPeriod, keys: list[str], form: Format) -> None:
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    if form is Format.FOCUS:
        write_focus(sys.stdout, period)
    else:
        write_plain(sys.stdout, period, keys)
