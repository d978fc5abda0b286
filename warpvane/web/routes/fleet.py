"""The overview: its cards, clusters, pools and nodes."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from warpvane.web.api import MaybeText, Page, Paging, Routes, Search, View, matches
from warpvane.web.views import overview as cards
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.models import Cluster, Node, Pool, UnitKind

routes = Routes("fleet")


@routes.get("/overview")
def get_overview(view: View) -> cards.Overview:
    """Allocation, utilisation, idleness and waiting work."""
    return cards.overview(view)


@routes.get("/clusters")
def list_clusters(view: View, paging: Paging) -> Page[Cluster]:
    """Each cluster, with its projects and the age of its data."""
    return paging.of(view.clusters())


@routes.get("/pools")
def list_pools(view: View, paging: Paging, pool: MaybeText = None) -> Page[Pool]:
    """Each pool's size, use, accumulated cost and warnings."""
    return paging.of(each.card for each in view.pools if pool in (None, each.card.name))


def _nodes(view: FleetView, pool: str | None, search: str) -> Iterator[Node]:
    for pool_view in view.pools:
        for node, *_ in pool_view.nodes if pool in (None, pool_view.card.name) else ():
            units = (unit for gpu in node.gpus for unit in gpu.units) if search else ()
            allocations = {f"{each.namespace}/{each.workload}" for unit in units for each in unit.occupants}
            if matches(search, node.name, node.pool, *(gpu.model for gpu in node.gpus[:1]), *allocations):
                yield node


@routes.get("/nodes")
def list_nodes(
    view: View,
    paging: Paging,
    pool: MaybeText = None,
    kind: UnitKind | None = None,
    q: Search = "",
    troubled: bool = False,
) -> Page[Node]:
    """Nodes with their GPUs and units, by cluster and NVLink domain.

    `kind` keeps those with such a GPU, and `troubled` those that aren't ready or have more than `info` open.
    """
    found = [
        node
        for node in _nodes(view, pool, q)
        if (kind is None or any(gpu.kind == kind for gpu in node.gpus))
        and (not troubled or node.state != "ready" or any(each.severity != "info" for each in node.incidents))
    ]
    page = paging.of(
        sorted(found, key=lambda node: (node.cluster, not node.nvlink_domain, node.nvlink_domain))
    )
    return replace(page, items=list(map(view.masked, page.items)))


@routes.get("/free")
def list_free(view: View, paging: Paging) -> Page[cards.FreeStock]:
    """The units that work could be given now, the dearest first."""
    return paging.of(cards.free_units(view))


@routes.get("/losses")
def list_losses(
    view: View, paging: Paging, state: cards.Unused = "free", by: Literal["model", "project"] = "model"
) -> Page[cards.Loss]:
    """What free or idle units cost an hour."""
    return paging.of(cards.losses(view, state, by))


@routes.get("/prices")
def list_prices(view: View, paging: Paging) -> Page[cards.Price]:
    """The hourly rate of each kind of GPU in the fleet."""
    return paging.of(cards.price_table(view))
