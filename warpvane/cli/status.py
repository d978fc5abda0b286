"""`status`: blind spots, waiting work and the health of the alert channels."""

import time
from pathlib import Path

from schemas.clock import to_datetime
from sinks.alerts.health import channel_health
from sinks.database.queries import find_objects, last_heard_ms
from sinks.history.usage import read_usage
from sinks.incidents.search import Sought, search_incidents
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    print_json,
    settings_from,
)
from warpvane.reports import terminal
from warpvane.reports.exported_fields import Exported, MissingFields
from warpvane.reports.status import (
    exported_gpus,
    print_channels,
    print_missing,
    print_status,
    reads_an_exporter,
)
from warpvane.reports.waiting import find_waiting


def status(
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Show what collectors can't see, what work waits and why, and how the alert channels fare.

    Where readings come from dcgm-exporter, it names the fields that detectors lack, and the lines to add.

    Example: warpvane status --cluster prod
    """
    with open_database(config, database, cluster) as (opened, scope):
        found, received_ms = find_objects(opened, scope), last_heard_ms(opened)
        channels, now_ms = channel_health(opened), time.time_ns() // 10**6
        waiting = {
            name: find_waiting(opened, name, own, received_ms[name], now_ms) for name, own in found.items()
        }
        silences = search_incidents(opened, Sought("open", kind="node_silent", cluster=scope.cluster))
        silences = [each for each in reversed(silences) if not each.cleared_at]
        missing = {
            name: _find_missing(name, exported_gpus(own, read_usage(opened, name)), config)
            for name, own in found.items()
            if any(map(reads_an_exporter, own))
        }
    if as_json:
        received_at = {name: to_datetime(at_ms) for name in found if (at_ms := received_ms[name]) is not None}
        silent = {
            name: [node for each in silences if each.cluster == name for node in each.nodes] for name in found
        }
        print_json(
            {
                "clusters": found,
                "last_heard_at": received_at,
                "silent_nodes": silent,
                "channels": channels,
                "waiting": waiting,
                "missing_fields": missing,
            }
        )
        return
    for name, objects in found.items():
        own = [each for each in silences if each.cluster == name]
        print_status(terminal.new_console(), name, objects, own, waiting[name], received_ms[name], now_ms)
        if name in missing:
            print_missing(terminal.new_console(), missing[name])
    if not found:
        print("No collector has reported.")
    print_channels(terminal.new_console(), channels)


def _find_missing(cluster: str, gpus: list[Exported], config: Path | None) -> MissingFields:
    # Only a fleet that is read through an exporter needs every detector loaded.
    detection = settings_from(config).detection
    from warpvane.reports.missing_fields import find_missing

    return find_missing(cluster, gpus, detection)
