"""`report`: a period's goodput, losses, lemons and response times."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    SinceOption,
    UntilOption,
    past_period,
    print_json,
    settings_from,
    warn,
)
from warpvane.cli.shared.pages import check_page, write_page
from warpvane.reliability.lemons import find_ranking
from warpvane.reports.fleet.printing import print_report
from warpvane.reports.fleet.report import WEEK, Audience, make_report
from warpvane.reports.terminal import new_console


def report(
    since: SinceOption = None,
    until: UntilOption = None,
    cluster: ClusterOption = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one page with charts, to send on.")
    ] = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Report goodput, money lost, lemons and response times, by default for the last 7 days.

    A date begins in billing.timezone.

    Example: warpvane report --since 7d
    Example: warpvane report --since 2026-04-01 --until 2026-05-01 --html april.html
    """
    settings = settings_from(config)
    prices = settings.price_list()
    period = past_period(since, until, WEEK, prices.billing.zone)
    if html:
        check_page(html)
    with open_database(config, database, cluster) as (opened, _):
        rank = partial(find_ranking, opened, settings=settings.detection)
        found = make_report(opened, prices, rank, Audience(cluster), *period)
    if html:
        # Only the page needs Jinja2, which is slow to import.
        from warpvane.reports.html.fleet_report import render_fleet_report

        write_page(html, render_fleet_report(found, cluster))
    if as_json:
        print_json(found)
    else:
        print_report(new_console(), found)
    if html:
        warn(f"wrote {html}")
