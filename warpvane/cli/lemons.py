"""`lemons`: the nodes and GPUs that fail more than their load explains."""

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
)
from warpvane.reliability.lemons import USUAL_PERIOD, find_ranking, lemon_report
from warpvane.reports.lemons import print_lemons
from warpvane.reports.terminal import new_console


def lemons(
    since: SinceOption = None,
    until: UntilOption = None,
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Find the nodes and GPUs that fail more than their load explains, by default in the last 30 days.

    It also gives the time between failures for each model, and the time to repair.

    Example: warpvane lemons
    Example: warpvane lemons --since 90d --json  # A longer time finds milder lemons
    """
    period, settings = past_period(since, until, USUAL_PERIOD), settings_from(config)
    with open_database(config, database, cluster) as (opened, _):
        ranking = find_ranking(opened, *period, settings.detection)
    found = lemon_report(ranking, lambda name, _: cluster in (None, name))
    if as_json:
        print_json(found)
    else:
        print_lemons(new_console(), found)
