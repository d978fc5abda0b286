"""`baselines show` and `baselines reset`: what has been learned of each workload."""

from datetime import datetime
from statistics import median
from typing import Annotated

import typer
from msgspec import Struct
from rich.console import Console

from detectors.baselines.table import split_rule_key, with_hours
from schemas.clock import to_datetime
from schemas.errors import UserError
from schemas.store import Level, PastRun
from schemas.text import counted, duration, listed
from sinks.database.connection import Database
from sinks.history.baselines import BaselineScope, baseline_names, find_baselines, reset_baselines
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    print_json,
    warn,
)
from warpvane.names import check_known
from warpvane.reports.terminal import figure, moment, new_console, say, sparkline
from warpvane.reports.units import split_unit

baselines = typer.Typer(
    no_args_is_help=True,
    help="""Show or reset what is usual for each workload.

    Example: warpvane baselines show --workload ml/train  # What has been learned of it
    Example: warpvane baselines reset --workload ml/train  # Learn it anew, after a change on purpose
    """,
)

Workload = Annotated[str | None, typer.Option(metavar="[NAMESPACE/]NAME", help="Only this workload.")]
Model = Annotated[str | None, typer.Option(metavar="TEXT", help="Only GPU models with this in their name.")]


class ShownBaseline(Struct):
    cluster: str
    workload: str
    model: str
    used_at: datetime
    levels: dict[str, Level]
    hours: dict[str, tuple[Level, ...]]
    runs: tuple[PastRun, ...]


@baselines.command()
def show(
    cluster: ClusterOption = None,
    workload: Workload = None,
    model: Model = None,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="The most to show.")] = 200,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Show baselines, as of each worker's last snapshot.

    Example: warpvane baselines show --workload ml/train
    """
    scope = BaselineScope(cluster, workload, model)
    with open_database(config, database, cluster) as (opened, _):
        _matching(opened, scope)
        found = [(name, with_hours(each)) for name, each in find_baselines(opened, scope, limit + 1)]
    if len(found) > limit:
        warn(f"showing the first {limit:,}; raise --limit for more")
    shown = [
        ShownBaseline(
            name, each.workload, each.model, to_datetime(each.used_ms), each.levels, each.hours, each.runs
        )
        for name, each in found[:limit]
    ]
    if as_json:
        print_json({"baselines": shown})
        return
    for baseline in shown:
        _print_baseline(new_console(), baseline)
    if not shown:
        print("No baselines are stored yet.")


@baselines.command()
def reset(
    cluster: ClusterOption = None,
    workload: Workload = None,
    model: Model = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Allow a reset that names neither a workload nor a model.")
    ] = False,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Forget baselines, so that they are learned anew.

    Running workers need no restart.

    Example: warpvane baselines reset --cluster prod --workload ml/train
    """
    if not (workload or model or everything):
        whose = f"cluster {cluster}" if cluster else "every cluster"
        raise UserError(f"pass --workload or --model, or --all to reset every baseline of {whose}")
    with open_database(config, database, cluster) as (opened, _):
        names = _matching(opened, BaselineScope(cluster, workload, model))
        if workload and len(owners := sorted({name for _, name, _ in names})) > 1:
            if workload not in owners:
                raise UserError(f"--workload {workload} could be {listed(owners, 8)}; give its namespace")
            names = [each for each in names if each[1] == workload]
        if names:
            reset_baselines(opened, names)
    if as_json:
        print_json({"reset": [dict(zip(BaselineScope._fields, each, strict=True)) for each in names]})
    else:
        which = listed([_title(*each) for each in names])
        say(new_console(), f"Reset {counted(len(names), 'baseline')}", f": {which}." if names else ".")


def _matching(database: Database, scope: BaselineScope) -> list[tuple[str, str, str]]:
    if "" in scope:
        raise UserError("--workload and --model can't be empty")
    if (names := baseline_names(database, scope)) or scope == BaselineScope(scope.cluster):
        return names
    if not baseline_names(database, scope._replace(model=None)):
        known = {name for _, name, _ in baseline_names(database, BaselineScope(scope.cluster))}
        check_known("baseline for the workload", scope.workload, sorted(known))
    models = {model for _, _, model in baseline_names(database, scope._replace(model=None))}
    check_known("baseline for the model", scope.model, sorted(filter(None, models)))
    return names


def _title(cluster: str, workload: str, model: str) -> str:
    return f"{workload} on {model or 'an unknown model'} in {cluster}"


def _print_baseline(console: Console, baseline: ShownBaseline) -> None:
    say(console, (_title(baseline.cluster, baseline.workload, baseline.model), "bold"))
    say(console, (f"Last ran {moment(baseline.used_at)} UTC", "dim"), indent=2)
    names = {key: _in_words(key) for key in sorted(baseline.levels | baseline.hours, key=split_rule_key)}
    width = max((len(name) for name, _ in names.values()), default=0)
    for key, (name, unit) in names.items():
        if level := baseline.levels.get(key):
            learned = f"{figure(level.mean)}{f' ± {figure(level.deviation)}' * bool(level.deviation)} {unit}"
            # A duration is counted instead of averaged, so it has no observation time to show.
            observed = "" if unit == "s" else f"from {duration(level.learned_s)}"
            say(console, f"{name:<{width}}  {learned:<22}  {observed}".rstrip(), indent=2)
        else:
            say(console, name, indent=2)
        means = [hour.mean if hour.learned_s else None for hour in baseline.hours.get(key, ())]
        known = [mean for mean in means if mean is not None]
        for days, own in (("weekdays", means[:24]), ("weekends", means[24:])):
            if seen := [mean for mean in own if mean is not None]:
                line = sparkline(own, 24, min(known), max(known))
                say(
                    console,
                    f"{days} 00h ",
                    (line, "cyan"),
                    f" 23h  {figure(min(seen))} to {figure(max(seen))} {unit}",
                    indent=4,
                )
    if runs := baseline.runs:
        peaks_mib = [run.peak_memory_mib for run in runs if run.peak_memory_mib is not None]
        peak = f", and {figure(median(peaks_mib))} MiB at its peak" if peaks_mib else ""
        length = duration(median(run.duration_s for run in runs))
        say(console, f"{counted(len(runs), 'recent run')}; the median takes {length}{peak}", indent=2)
    console.print()


def _in_words(key: str) -> tuple[str, str]:
    """A baseline's name and its unit. A rule's name stays as the user wrote it."""
    rule, metric = split_rule_key(key)
    name, unit = split_unit(metric)
    return name.replace("_", " ") + f" (rule {rule})" * bool(rule), unit
