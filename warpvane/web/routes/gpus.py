"""The inventory of GPUs, and each card's record."""

import io
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from fastapi import Query

from schemas.clock import to_datetime
from sinks.history.gpu_search import GpuPlacement, find_cards
from sinks.history.metric_reader import Trace
from warpvane.finance.cost.exports import write_csv
from warpvane.web.api import (
    CsvFile,
    Hours,
    MaybeText,
    Page,
    Paging,
    Routes,
    Search,
    Text,
    TextFile,
    View,
    WholeView,
    matches,
)
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.gpu_page import GpuDetail, former_cards, gpu_detail, gpu_history, without_moved
from warpvane.web.views.models import Gpu, UnitKind
from warpvane.web.views.vendor_report import vendor_report

routes = Routes("gpus")
_MAX_FORMER = 50
_STATES: dict[str | None, Callable[[Gpu], object]] = {
    None: lambda gpu: True,
    "free": lambda gpu: any(unit.state == "free" for unit in gpu.units),
    "idle": lambda gpu: any(unit.idle_since for unit in gpu.units),
    "incident": lambda gpu: gpu.incidents,
}
# A GPU with no reading comes last.
_ORDERS: dict[str, Callable[[Gpu], float]] = {
    "activity": lambda gpu: float("inf") if gpu.activity_pct is None else gpu.activity_pct,
    "temperature": lambda gpu: -(gpu.temperature_c or 0),
    "memory": lambda gpu: -(gpu.memory_used_mib or 0) / (gpu.memory_total_mib or float("inf")),
}


class GpuPage(Page[Gpu], kw_only=True):
    """`former` has cards that match the search and that no node lists any more, the latest to leave first."""

    former: list[GpuPlacement]
    former_total: int


def _allocations(gpu: Gpu) -> Iterator[str]:
    return (f"{each.namespace}/{each.workload}" for unit in gpu.units for each in unit.occupants)


def _found(view: FleetView, pool: str | None, search: str, cards: list[GpuPlacement]) -> Iterator[Gpu]:
    named = {(each.cluster, each.node, each.id) for each in cards if not each.seen_until}
    for pool_view in view.pools:
        for gpu in pool_view.gpus() if pool in (None, pool_view.card.name) else ():
            if (
                not search
                or (gpu.cluster, gpu.node, gpu.id) in named
                or matches(search, gpu.node, gpu.id, gpu.model, *_allocations(gpu))
            ):
                yield gpu


@routes.get("/gpus")
def list_gpus(
    view: View,
    paging: Paging,
    pool: MaybeText = None,
    kind: UnitKind | None = None,
    state: Literal["free", "idle", "incident"] | None = None,
    sort: Literal["node", "activity", "temperature", "memory"] = "node",
    job: Annotated[str | None, Query(max_length=600, description="Held by this namespace/workload.")] = None,
    q: Search = "",
) -> GpuPage:
    """Physical GPUs with their units. `q` may also be a serial number, and finds cards that have left too."""
    cards = find_cards(view.database, q)
    found = without_moved(view, _found(view, pool, q, cards), cards)
    found = [gpu for gpu in found if kind in (None, gpu.kind) and _STATES[state](gpu)]
    if job:
        found = [gpu for gpu in found if job in _allocations(gpu)]
    if state == "free":
        fresh = {each.card.cluster for each in view.current_pools}
        found = [gpu for gpu in found if gpu.cluster in fresh]
    page = paging.of(sorted(found, key=_ORDERS[sort]) if sort in _ORDERS else found)
    items, former = list(map(view.masked, page.items)), former_cards(view, cards, found)
    return GpuPage(
        items, page.total, page.next, page.previous, former=former[:_MAX_FORMER], former_total=len(former)
    )


@routes.get("/gpu")
def get_gpu(view: WholeView, cluster: Text, node: Text, id: Text) -> GpuDetail:
    """One card, with its processes, Xids and past incidents. `id` may be its index or its serial."""
    return gpu_detail(view, cluster, node, id)


@routes.get("/gpu/history")
def get_gpu_history(view: WholeView, cluster: Text, node: Text, id: Text, hours: Hours = 6) -> Trace:
    """Its metrics over time. For a card that has left, `hours` count back from when it left."""
    return gpu_history(view, cluster, node, id, hours)


@routes.get("/gpu/history/export")
def export_gpu_history(view: WholeView, cluster: Text, node: Text, id: Text, hours: Hours = 6) -> CsvFile:
    """The same as CSV."""
    trace = gpu_history(view, cluster, node, id, hours)
    rows = (
        {"time": f"{to_datetime(at_ms):%Y-%m-%dT%H:%M:%SZ}", **dict(zip(trace.series, values, strict=True))}
        for at_ms, *values in zip(trace.times_ms, *trace.series.values(), strict=True)
    )
    write_csv(text := io.StringIO(), ["time", *trace.series], rows)
    ends = (f"{to_datetime(at_ms):%Y%m%dT%H%MZ}" for at_ms in (*trace.times_ms[:1], *trace.times_ms[-1:]))
    return CsvFile(text.getvalue(), f"{'-'.join([node, id, *ends])}.csv")


@routes.get("/gpu/report")
def export_gpu_report(view: WholeView, cluster: Text, node: Text, id: Text) -> TextFile:
    """Its identity, Xids and hardware faults as plain text, for a vendor return."""
    detail = gpu_detail(view, cluster, node, id)
    return TextFile(vendor_report(view, detail), f"gpu-{detail.card.serial or detail.id}.txt")
