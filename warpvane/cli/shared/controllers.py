"""What `reclaim` and `repair` share: planning or applying once, applying for ever, and printing the log."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import typer
from msgspec import Struct
from msgspec.structs import asdict
from rich.console import Console

from collectors.cluster.api import ApiError
from collectors.slurm.controller import SlurmError
from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from sinks.database.step_logs import StepLog
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import SinceOption, UntilOption, print_json, warn
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.control.journal import OvertakenError
from warpvane.control.printing import print_entries
from warpvane.reports.terminal import new_console
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.probe import PlainProbe
from warpvane.settings.all import Settings
from warpvane.settings.layers import KeyPath

logger = logging.getLogger(__name__)

OneCluster = Annotated[
    str | None,
    typer.Option("--cluster", metavar="NAME", help="Default: collect.cluster, or the database's only one."),
]
EveryOption = Annotated[
    int | None, typer.Option(min=10, max=600, metavar="SECONDS", help="With --apply, keep running.")
]
LimitOption = Annotated[int, typer.Option(min=1, max=100_000, help="The most to show; the newest are kept.")]

_Plan_co = TypeVar("_Plan_co", bound=Struct, covariant=True)


class Controller(Protocol[_Plan_co]):
    name: str
    # The entries written to the audit log, including those of a pass that then failed.
    done: list[Any]

    def check_account(self) -> None: ...
    def plan(self) -> _Plan_co: ...
    def apply(self) -> _Plan_co: ...


class Outer(NamedTuple):
    """The options that came before a subcommand's name."""

    config: Path | None
    database: str | None
    cluster: str | None
    kubeconfig: str | None
    context: str | None
    as_json: bool

    def under(self, config: Path | None, database: str | None, cluster: str | None, as_json: bool) -> "Outer":
        return self._replace(
            config=config or self.config,
            database=database or self.database,
            cluster=cluster or self.cluster,
            as_json=as_json or self.as_json,
        )


def kubernetes_flags(kubeconfig: str | None, context: str | None) -> dict[KeyPath, object]:
    return {("kubernetes", "kubeconfig"): kubeconfig, ("kubernetes", "context"): context}


def defers_to_subcommand(
    context: typer.Context, command: str, outer: Outer, apply: bool, every_s: int | None
) -> bool:
    if context.invoked_subcommand:
        if apply or every_s:
            raise UserError(f"`{command} {context.invoked_subcommand}` takes neither --apply nor --every")
        context.obj = outer
        return True
    if every_s and (outer.as_json or not apply):
        raise UserError("--every needs --apply, and logs its steps in place of --json")
    return False


def run_controller(
    controller: Controller[_Plan_co],
    print_plan: Callable[[Console, _Plan_co], None],
    settings: Settings,
    apply: bool,
    every_s: int | None,
    as_json: bool,
) -> None:
    console = new_console()
    try:
        if every_s:
            controller.check_account()
            log_to_stderr(settings.service.log_format)
            asyncio.run(_keep_applying(controller, every_s, settings))
            return
        plan = controller.apply() if apply else controller.plan()
    except (ApiError, OvertakenError, SlurmError) as error:
        raise UserError(str(error)) from error
    finally:
        if controller.done and not as_json:
            print_entries(console, controller.done)
            console.print()
    if as_json:
        print_json(asdict(plan) | {"done": controller.done})
    else:
        print_plan(console, plan)


async def _keep_applying(controller: Controller[Struct], every_s: int, settings: Settings) -> None:
    """A signal waits for the pass under way, so that no gang is left half evicted."""
    stop = stop_on_signal()
    problem: str | None = "it is starting"
    async with monitored(settings.service, PlainProbe(lambda: problem)):
        while not stop.is_set():
            next_s, before, problem_now = time.monotonic() + every_s, problem, None
            try:
                await asyncio.to_thread(controller.apply)
            except OvertakenError as error:
                logger.info("%s", error)
            except (ApiError, SlurmError, StoreUnavailableError, UserError) as error:
                problem_now = str(error)
            for entry in controller.done:
                logger.info("%s %s: %s", entry.action.id, entry.step, entry.summary)
            controller.done.clear()
            if (problem := problem_now) != before:
                level = logging.WARNING if problem else logging.INFO
                logger.log(level, "%s", problem or f"{controller.name} is at work")
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), max(next_s - time.monotonic(), 1))


def print_log(log: StepLog[Any], options: Outer, since: SinceOption, until: UntilOption, limit: int) -> None:
    with open_database(options.config, options.database, options.cluster, since, until) as (opened, scope):
        entries = log.find(opened, scope, limit + 1)
    if len(entries) > limit:
        warn(f"showing the newest {limit:,}; raise --limit for more")
    if options.as_json:
        print_json({"entries": entries[-limit:]})
    elif entries:
        print_entries(new_console(), entries[-limit:], with_cluster=not scope.cluster)
    else:
        print("Nothing is in the log.")
