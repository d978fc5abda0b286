"""`capacity`: what each pool will need, when it is idle, and which workloads could ask for less."""

import re
from typing import Annotated

import typer
from msgspec.structs import replace

from schemas.errors import UserError
from sinks.clock import wall_clock
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    common_settings_from,
    print_json,
)
from warpvane.finance.capacity.forecast import MAX_HORIZON_DAYS
from warpvane.finance.capacity.plan import Question, make_plan
from warpvane.finance.capacity.printing import print_plan
from warpvane.finance.capacity.wording import worded
from warpvane.reports.terminal import new_console

_MAX_GPUS = 10_000_000


def capacity(
    cluster: ClusterOption = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Only this pool.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only GPU models with this in their name.")
    ] = None,
    horizon: Annotated[
        str, typer.Option(metavar="LENGTH", help="How far to look, as in 10d or 8w. At most 13w.")
    ] = "4w",
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=_MAX_GPUS, help="For one pool: a size to try, or its autoscaler's maximum."),
    ] = None,
    as_json: JsonOption = False,
    hourly: Annotated[bool, typer.Option("--hourly", help="With --json, add each hour's forecast.")] = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Forecast each pool's demand, and suggest smaller requests.

    It says when a pool runs out, and which hours of the week are usually idle.

    Example: warpvane capacity  # Every pool, four weeks ahead
    Example: warpvane capacity --pool h100-training --horizon 8w --gpus 512  # Would 512 GPUs be enough?
    """
    if hourly and not as_json:
        raise UserError("--hourly needs --json")
    question = Question(cluster, pool, model, _days(horizon), gpus)
    with open_database(config, database, cluster) as (opened, _):
        plan = worded(make_plan(opened, common_settings_from(config).price_list(), question), wall_clock())
    if as_json:
        print_json(plan if hourly else replace(plan, pools=[replace(each, hours=()) for each in plan.pools]))
    elif plan.pools:
        print_plan(new_console(), plan)
    else:
        print("No GPU time is booked.")


def _days(horizon: str) -> int:
    given = re.fullmatch(r"([0-9]{1,4}) ?([dw])", horizon.strip().lower())
    days = int(given[1]) * (7 if given[2] == "w" else 1) if given else 0
    if not 1 <= days <= MAX_HORIZON_DAYS:
        raise UserError(f"--horizon {horizon!r} must be like 10d or 8w, from 1 to {MAX_HORIZON_DAYS} days")
    return days
