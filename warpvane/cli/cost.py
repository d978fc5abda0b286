"""`cost`, with `pools`, `prices`, `close`, `reprice` and `audit`."""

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
from schemas.text import counted, listed
from sinks.database.connection import Database
from sinks.database.queries import Scope, workers_own_settings
from sinks.goodput.reading import read_groups
from sinks.ledger.billing import Policy
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import span_ms
from sinks.ledger.closing import close_month, find_closed_months
from sinks.ledger.pool_history import find_pools
from sinks.ledger.prices import DEFAULTS_DATE, Prices, money, moneys
from sinks.ledger.repricing import Repricing, find_movements
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ByOption,
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    check_note,
    common_settings_from,
    parse_period,
    print_json,
    warn,
    who,
)
from warpvane.finance.cost import listings, printing
from warpvane.finance.cost.exports import write_plain
from warpvane.finance.cost.focus import write_focus
from warpvane.finance.cost.period import Filters, LedgerPeriod
from warpvane.finance.cost.statement import GROUPINGS, choose, ledger_columns, statements
from warpvane.names import check_known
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


def _merged(context: typer.Context, own: Common) -> Common:
    return Common(*(inner or outer for inner, outer in zip(own, context.obj, strict=True)))  # type: ignore[arg-type]


@contextmanager
def _open_ledger(flags: Common, timezone: str | None = None) -> Iterator[tuple[Database, Prices]]:
    prices = common_settings_from(flags.config, more={("billing", "timezone"): timezone}).price_list()
    with open_database(flags.config, flags.database, flags.cluster) as (database, _):
        yield database, prices


def _set_only_on_workers(database: Database, prices: Prices, cluster: str | None) -> set[str]:
    return workers_own_settings(database, cluster).difference(prices.own_settings)


def _check_settings(database: Database, prices: Prices, cluster: str | None, needed: set[str]) -> None:
    if names := sorted(_set_only_on_workers(database, prices, cluster) & needed):
        raise UserError(
            f"the workers set {listed(names)}, and these settings leave the default;"
            " pass their file with --config, or --force if this is what you mean"
        )


def _period_ms(
    calendar: Calendar, month: str | None, since: str | None, until: str | None
) -> tuple[int, int]:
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
    cluster: ClusterOption = None,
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

    The ledger is hourly, so a period takes in every hour that it touches. JSON is in millionths,
    and has `cost` and `lines`, with `since`, `until`, `timezone`, `unallocated`, `usage`, `adjustments_usd`
    and `other_currencies` where they apply. /openapi.json describes these fields and the CSV's columns.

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
    with _open_ledger(flags, timezone) as (opened, prices), opened.transaction(write=False) as connection:
        if not timezone and "billing.timezone" in _set_only_on_workers(opened, prices, cluster):
            warn("the workers have a billing.timezone and these settings don't, so this is in UTC")
        calendar = Calendar(connection, prices.billing.zone)
        asked_ms = _period_ms(calendar, month, since, until)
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
        policy, is_json = period.policy, as_json or form is Format.JSON
        times = (
            {}
            if is_json
            else read_groups(connection, asked_ms, keys, {"cluster": cluster} if cluster else {})
        )
        codes = [each.total.cost.currency for each in found]
        later = {code: to_cents(period.adjusted_later((month or "").strip(), code)) for code in codes}
    chosen, others = choose(found, filters.currency, prices.currency)
    if is_json:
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
        code = each.total.cost.currency
        printing.print_statement(console, each, title, top, period_words, policy, bool(others), times)
        if amount := later.get(code):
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


@cost.command()
def pools(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="[POOL]", help="Show this pool's history.")] = None,
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List pools with their rate and running cost, or show one's history.

    Example: warpvane cost pools
    Example: warpvane cost pools h100-training
    """
    flags = _merged(context, Common(config, database, as_json, cluster))
    with _open_ledger(flags) as (opened, prices):
        found = find_pools(opened, prices, flags.cluster, "" if name == printing.NONE else name)
        if name and not found:
            check_known("pool", name, [each.pool for each in find_pools(opened, prices, flags.cluster, None)])
    if flags.as_json:
        print_json({"pools": found})
    elif not found:
        print("No pool has been booked.")
    elif name is None:
        listings.print_pools(new_console(), found)
    else:
        for each in found:
            listings.print_pool_history(new_console(), each, prices.billing.zone)


@cost.command("prices")
def list_prices(context: typer.Context, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """List the prices of these settings, in the order in which they are tried.

    Example: warpvane cost prices --config warpvane.toml
    """
    flags = _merged(context, Common(config, None, as_json))
    prices = common_settings_from(flags.config).price_list()
    if not flags.as_json:
        listings.print_prices(new_console(), prices)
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
    month: Annotated[str, typer.Argument(metavar="YYYY-MM", help="A month that has ended.")],
    note: Annotated[str, typer.Option(metavar="TEXT", help="Stored with your name.")] = "",
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Even with time that is unpriced or yet to come, or other settings than the workers'.",
        ),
    ] = False,
    by: ByOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Settle a month for all clusters.

    Its totals never change again, and it can't be reopened.

    Example: warpvane cost close 2026-04
    """
    flags = _merged(context, Common(config, database, as_json))
    if flags.cluster:
        raise UserError("a month is closed for all clusters at once, so leave out --cluster")
    with _open_ledger(flags) as (opened, prices):
        _check_settings(opened, prices, None, set() if force else {"billing.timezone", "billing.unallocated"})
        closed = close_month(
            opened, prices.billing, month.strip(), who(by), check_note("--note", note), force
        )
    if flags.as_json:
        print_json(closed)
    else:
        print(f"Closed {closed.month} ({closed.timezone}) at {moneys(closed.totals)}.")


@cost.command()
def reprice(
    context: typer.Context,
    month: Month = None,
    since: Since = None,
    until: Until = None,
    cluster: ClusterOption = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Stored with your name.")] = "",
    force: Annotated[bool, typer.Option("--force", help="Even without the workers' settings.")] = False,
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
    flags = _merged(context, Common(config, database, as_json, cluster))
    if not (month or since):
        raise UserError("say what to reprice, with --month or --since")
    with _open_ledger(flags) as (opened, prices):
        _check_settings(opened, prices, flags.cluster, set() if force else {"prices", "billing.timezone"})
        with opened.transaction(write=False) as connection:
            span = _period_ms(Calendar(connection, prices.billing.zone), month, since, until)
        repricing = Repricing(prices, who(by), check_note("--reason", reason), dry_run)
        movements = repricing.run(opened, flags.cluster, *span)
    if models := sorted(repricing.unpriced_models):
        warn(f"these settings have no price for {listed(models)}, which keep the rate that they had")
    if months := sorted(repricing.pruned_months):
        warn(f"left {listed(months)} alone: its hours are past their retention")
    if months := sorted(repricing.foreign_months):
        warn(f"left {listed(months)} alone: closed in another currency than {prices.currency}")
    if flags.as_json:
        print_json({"dry_run": dry_run, "rows": repricing.rows, "adjustments": movements})
    elif not movements:
        print("Nothing to adjust.")
    else:
        listings.print_movements(new_console(), movements, prices.billing.zone)
        print(f"{'Would write' if dry_run else 'Wrote'} {counted(repricing.rows, 'adjustment row')}.")


@cost.command()
def audit(
    context: typer.Context,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List the closed months, and every adjustment with who made it and why.

    Example: warpvane cost audit
    """
    flags = _merged(context, Common(config, database, as_json))
    with _open_ledger(flags) as (opened, prices):
        zone, closed, movements = prices.billing.zone, find_closed_months(opened), find_movements(opened)
    if flags.as_json:
        print_json({"closed_months": closed, "adjustments": movements})
        return
    if closed:
        listings.print_settlements(new_console(), closed, zone)
    if movements:
        new_console().line(bool(closed))
        listings.print_movements(new_console(), movements, zone)
    if not (closed or movements):
        print("No month is closed, and nothing was adjusted.")
