"""`cost pools`, `prices`, `close`, `reprice` and `audit`."""

from typing import Annotated

import typer

from schemas.clock import to_datetime
from schemas.errors import UserError
from schemas.text import counted, listed
from sinks.ledger.calendar import Calendar
from sinks.ledger.closing import close_month, find_closed_months
from sinks.ledger.pool_history import find_pools
from sinks.ledger.prices import DEFAULTS_DATE, moneys
from sinks.ledger.repricing import Repricing, find_movements
from warpvane.cli.cost import Common, Month, Since, Until, check_settings, cost, merged, opening, period_ms
from warpvane.cli.incidents import Cluster
from warpvane.cli.shared.options import (
    ByOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    check_note,
    print_json,
    settings_from,
    warn,
    who,
)
from warpvane.finance.cost import printing
from warpvane.names import check_known
from warpvane.reports.terminal import new_console

__all__ = ["cost"]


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

    Example: warpvane cost pools
    Example: warpvane cost pools h100-training
    """
    flags = merged(context, Common(config, database, as_json, cluster))
    with opening(flags) as (opened, prices):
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
    """List the prices of these settings, in the order in which they are tried.

    Example: warpvane cost prices --config warpvane.toml
    """
    flags = merged(context, Common(config, None, as_json))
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
    flags = merged(context, Common(config, database, as_json))
    if flags.cluster:
        raise UserError("a month is closed for all clusters at once, so leave out --cluster")
    with opening(flags) as (opened, prices):
        check_settings(opened, prices, None, set() if force else {"billing.timezone", "billing.unallocated"})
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
    cluster: Cluster = None,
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
    flags = merged(context, Common(config, database, as_json, cluster))
    if not (month or since):
        raise UserError("say what to reprice, with --month or --since")
    with opening(flags) as (opened, prices):
        check_settings(opened, prices, flags.cluster, set() if force else {"prices", "billing.timezone"})
        with opened.transaction(write=False) as connection:
            span = period_ms(Calendar(connection, prices.billing.zone), month, since, until)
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
        printing.print_movements(new_console(), movements, prices.billing.zone)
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
    flags = merged(context, Common(config, database, as_json))
    with opening(flags) as (opened, prices):
        zone, closed, movements = prices.billing.zone, find_closed_months(opened), find_movements(opened)
    if flags.as_json:
        print_json({"closed_months": closed, "adjustments": movements})
        return
    if closed:
        printing.print_settlements(new_console(), closed, zone)
    if movements:
        printing.print_movements(new_console(), movements, zone)
    if not (closed or movements):
        print("No month is closed, and nothing was adjusted.")
