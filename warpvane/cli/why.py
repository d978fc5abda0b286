"""`why`: the story of a workload, a pod or a Slurm job."""

import difflib
from typing import Annotated

import typer

from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.text import listed, printable, qualified
from sinks.clock import wall_clock
from sinks.runs.search import WorkloadKey, recent_workloads, workloads_named
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    common_settings_from,
    print_json,
)
from warpvane.reports.runs import Answer, print_answer
from warpvane.reports.terminal import new_console
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.models import Work
from warpvane.web.views.runs import has_failed, run_story, runs_of, summaries
from warpvane.web.views.view_cache import ViewCache

_MOST_OTHERS, _MOST_WAITING = 10, 5


def why(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="A workload, a pod or a Slurm job's id, with NAMESPACE/ if need be."
        ),
    ],
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Tell why a job was slow or died, and what that cost.

    Example: warpvane why research/pretrain-70b
    Example: warpvane why 48213 --json  # A Slurm job
    """
    if not name.strip():
        raise UserError("give the name of a workload or a pod, or a Slurm job's id")
    prices = common_settings_from(config).price_list()
    with open_database(config, database, cluster) as (opened, _):
        views = ViewCache(opened, prices).cluster_views()
        answer = _answer(
            FleetView(opened, prices, views, to_ms(wall_clock()), cluster=cluster), printable(name)
        )
    if as_json:
        print_json(answer)
    else:
        print_answer(new_console(), answer)


def _key(work: Work) -> WorkloadKey:
    return WorkloadKey(work.cluster, work.namespace, work.workload)


def _is_named(work: Work, name: str) -> bool:
    job_id = work.name.removeprefix("slurm/").removesuffix("_*")
    own = work.name, job_id, work.workload, work.workload.rpartition("/")[2]
    return any(name in (each, qualified(work.namespace, each)) for each in own)


def _answer(view: FleetView, name: str) -> Answer:
    waiting = [
        each for each in view.all_work() if each.state in ("waiting", "held") and _is_named(each, name)
    ]
    with view.database.transaction(write=False) as connection:
        found = workloads_named(connection, name, view.cluster)
        if not (keys := sorted({*found, *map(_key, waiting)})):
            raise UserError(_unknown(name, recent_workloads(connection, view.cluster)))
    if keys[1:]:
        raise UserError(_ambiguous(name, keys))
    key, told, runs = keys[0], [], []
    if key in found:
        runs = runs_of(view, key.cluster, found[key], most=_MOST_OTHERS + 2)
        told = list(dict.fromkeys([*runs_of(view, key.cluster, found[key], has_failed(), most=1), *runs[:1]]))
    return Answer(
        *key,
        waiting=waiting[:_MOST_WAITING],
        runs=[run_story(view, key.cluster, run) for run in told],
        other_runs=summaries(view, key.cluster, [run for run in runs if run not in told][:_MOST_OTHERS]),
        is_stale=view.has_gone_quiet(key.cluster),
    )


def _unknown(name: str, known: list[WorkloadKey]) -> str:
    if not known:
        return f"no run is stored yet, so nothing is known of {name!r}"
    names = {qualified(key.namespace, key.workload): key.workload for key in known}
    close = difflib.get_close_matches(name, {*names, *names.values()}, 5)
    # A pod's name starts with its workload's.
    near = [full for full, own in names.items() if name in full or own in name or {full, own} & {*close}]
    hint = (
        f"the nearest workloads are {listed(near, 5)}" if near else "only work that asks for GPUs is followed"
    )
    return f"no workload, pod or job is called {name!r}; {hint}"


def _ambiguous(name: str, keys: list[WorkloadKey]) -> str:
    if len({key.cluster for key in keys}) > 1:
        choices = [f"{qualified(key.namespace, key.workload)} in {key.cluster}" for key in keys]
        return f"{name!r} fits {listed(choices, 8)}; give one's full name, and --cluster"
    choices = [qualified(key.namespace, key.workload) for key in keys]
    return f"{name!r} fits {listed(choices, 8)}; give one's full name"
