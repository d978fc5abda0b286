"""How much of the GPU time that was held did useful work."""

from datetime import datetime
from typing import Any

from msgspec.structs import asdict

from schemas.clock import to_datetime
from schemas.goodput import Goodput, GoodputLine
from sinks.goodput.groups import Grouping, keys_of
from warpvane.web.api import MaybeText, Page, Paging, Routes, Shared, View
from warpvane.web.routes.cost import Period

routes = Routes("goodput")


class GoodputStatement(Goodput, frozen=True, kw_only=True):
    """Useful, lost and unmeasured hours add up to held hours, and the causes add up to `lost_usd`."""

    since: datetime
    until: datetime
    lines: Page[GoodputLine]


@routes.get("/goodput")
def get_goodput(
    view: View,
    shared: Shared,
    period: Period,
    paging: Paging,
    by: Grouping = "team",
    team: MaybeText = None,
    namespace: MaybeText = None,
    workload: MaybeText = None,
    run: MaybeText = None,
) -> GoodputStatement:
    """Goodput, and what was lost by cause. Days come in order, and other lines by what they lost."""
    named = {"team": team, "namespace": namespace, "workload": workload, "run": run}
    only, span_ms = {key: name for key, name in named.items() if name is not None}, period.span_ms(view)
    report = shared.goodput.report(view, span_ms, keys_of([by]), only)
    since, until = map(to_datetime, span_ms)
    figures: dict[str, Any] = asdict(report) | {"lines": paging.of(report.lines)}
    return GoodputStatement(since=since, until=until, **figures)
