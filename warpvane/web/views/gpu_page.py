"""One card's page: its current readings, and its record on every node that has had it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from schemas.clock import HOUR_MS, to_ms
from schemas.events import Process
from schemas.metric_history import STEP_MS
from schemas.usage import GpuUsage
from schemas.vendors import vendor_of
from sinks.alerts.silenced import mark_silenced
from sinks.history.gpu_records import CardXid, PlacementPeriod, find_gpu_record, find_placement
from sinks.history.gpu_search import GpuPlacement
from sinks.history.metric_reader import Trace, read_gpu_history
from sinks.incidents.search import find_incident
from sinks.ledger.pool_changes import joined_pools_ms
from warpvane.reports.gpu_incidents import GpuIncident, on_gpu
from warpvane.web.views.fleet import FleetView, NotFoundError
from warpvane.web.views.models import Gpu


class Card(Struct):
    index: int | None
    model: str | None
    uuid: str | None = None
    serial: str | None = None
    pci: str | None = None
    driver: str | None = None
    vbios: str | None = None


class GpuDetail(Struct):
    """Lists are newest first."""

    cluster: str
    node: str
    id: str
    card: Card
    # Null for a card that has left.
    now: Gpu | None
    sm_clock_mhz: float | None = None
    power_limit_w: float | None = None
    processes: tuple[Process, ...] = ()
    placements: list[PlacementPeriod] = []
    incidents: list[GpuIncident] = []
    xids: list[CardXid] = []
    # False for a vendor whose driver logs no Xids.
    has_xids: bool = True
    # The cards that were in its slot on this node before it and after it.
    replaced: GpuPlacement | None = None
    replaced_by: GpuPlacement | None = None


def _present(view: FleetView, cluster: str, node: str, id: str) -> tuple[Gpu, GpuUsage] | tuple[None, None]:
    """Finds a GPU by its id, its serial or its index, which may be all that an incident has. None if gone."""
    placed = view.cluster_view(cluster).nodes.get(node)
    is_shown = placed and view.shows(placed.node.project)
    pairs = list(zip(placed.node.gpus, placed.usages, strict=True)) if placed and is_shown else []
    for found in [o for o in pairs if o[0].id == id] or [o for o in pairs if str(o[0].index) == id]:
        return found
    card = find_placement(view.database, cluster, node, id)
    for found in pairs:
        if card and not card.seen_until and found[0].id == card.id:
            return found
    if view.scope is not None and not (card and _pulled_from_projects(view, [card])):
        raise NotFoundError("there is no such GPU")
    return None, None


def _joined_ms(view: FleetView, cluster: str, nodes: list[str]) -> dict[str, int]:
    """When each node joined the visible projects. Its earlier history is another project's."""
    if (pools := view.pool_names()) is None:
        return dict.fromkeys(nodes, 0)
    return joined_pools_ms(view.database, cluster, nodes, lambda _, pool: pool in pools[cluster])


def _pulled_from_projects(view: FleetView, cards: list[GpuPlacement]) -> list[GpuPlacement]:
    """The cards that left a node of the visible projects after that node had joined them."""
    own = [each for each in cards if view.shows(view.project_of_node(each.cluster, each.node))]
    joined_ms = {
        cluster: _joined_ms(view, cluster, sorted({each.node for each in own if each.cluster == cluster}))
        for cluster in {each.cluster for each in own}
    }
    return [o for o in own if o.seen_until and to_ms(o.seen_until) > joined_ms[o.cluster][o.node]]


def gpu_detail(view: FleetView, cluster: str, node: str, id: str) -> GpuDetail:
    gpu, usage = _present(view, cluster, node, id)
    gpu, id = (view.masked(gpu), gpu.id) if gpu else (None, id)
    if record := find_gpu_record(view.database, cluster, node, id):
        names = record.uuid, record.serial, record.pci, record.driver, record.vbios
        detail = GpuDetail(cluster, node, id, Card(record.index, record.model, *names), gpu)
        detail.placements = [each for each in record.placements if _is_ours(view, each)]
        incidents = mark_silenced(view.database, view.among(record.incidents))
        detail.incidents = [on_gpu(each, record.named_as[each.id], detail.card.model) for each in incidents]
        detail.xids = list(_shown_xids(view, record.xids))
        if view.scope is None:
            detail.replaced, detail.replaced_by = record.replaced, record.replaced_by
        if gpu and _is_unread(view, gpu) and not _is_on(record.placements[0], cluster, node):
            detail.now = usage = None
    elif gpu:
        detail = GpuDetail(cluster, node, id, Card(gpu.index, gpu.model), gpu)
    else:
        raise NotFoundError("there is no such GPU")
    detail.has_xids = vendor_of(detail.card.model).has_xids
    if usage:
        detail.sm_clock_mhz, detail.power_limit_w = usage.sm_clock_mhz, usage.power_limit_w
        detail.processes = usage.processes
    return detail


def _is_unread(view: FleetView, gpu: Gpu) -> bool:
    """A card stays in the cluster view while its node reports it missing, or is switched off."""
    return gpu.activity_pct is None or view.is_stale(gpu.cluster)


def _is_on(placement: PlacementPeriod, cluster: str, node: str) -> bool:
    return (placement.cluster, placement.node) == (cluster, node)


def _is_ours(view: FleetView, placement: PlacementPeriod) -> bool:
    if view.scope is None:
        return True
    return view.project_of_node(placement.cluster, placement.node) in view.scope


def _shown_xids(view: FleetView, xids: list[CardXid]) -> Iterator[CardXid]:
    ids = {each.incident_id for each in xids}
    if view.scope is not None:
        ids = {id for id in ids if (found := find_incident(view.database, id)) and view.shows_incident(found)}
    return (each for each in xids if each.incident_id in ids)


def without_moved(view: FleetView, gpus: Iterable[Gpu], cards: list[GpuPlacement]) -> list[Gpu]:
    """Leaves out a GPU's old slot if `cards` says that the card is now in another node."""
    places = {each.id: (each.cluster, each.node) for each in cards if each.uuid and not each.seen_until}
    return [
        gpu
        for gpu in gpus
        if places.get(gpu.id) in (None, (gpu.cluster, gpu.node)) or not _is_unread(view, gpu)
    ]


def former_cards(view: FleetView, cards: list[GpuPlacement], listed: list[Gpu]) -> list[GpuPlacement]:
    """The cards that have left their node and aren't `listed`."""
    clusters = {each.cluster for each in view.cluster_views}
    shown = {(gpu.cluster, gpu.node, gpu.id) for gpu in listed}
    return [
        each
        for each in (cards if view.projects is None else _pulled_from_projects(view, cards))
        if view.cluster in (None, each.cluster)
        and (each.seen_until or each.cluster not in clusters)
        and (each.cluster, each.node, each.id) not in shown
    ]


def gpu_history(view: FleetView, cluster: str, node: str, id: str, hours: int) -> Trace:
    """Up to the cluster's newest data or, for a card that has left, up to when it left."""
    gpu, _ = _present(view, cluster, node, id)
    until_ms = view.cluster_view(cluster).at_ms or view.now_ms
    id = gpu.id if gpu else id
    record = None if gpu and not _is_unread(view, gpu) else find_gpu_record(view.database, cluster, node, id)
    if record and (placement := next((o for o in record.placements if _is_on(o, cluster, node)), None)):
        id, until_ms = placement.id, to_ms(placement.seen_until) if placement.seen_until else until_ms
    return read_history(view, cluster, node, id, until_ms - hours * HOUR_MS, until_ms)


def read_history(view: FleetView, cluster: str, node: str, id: str, since_ms: int, until_ms: int) -> Trace:
    since_ms, until_ms = max(since_ms, _joined_ms(view, cluster, [node])[node]), max(until_ms, 1)
    if since_ms >= until_ms:
        return Trace([], STEP_MS // 1000, {})
    return read_gpu_history(view.database, cluster, node, id, since_ms, until_ms)
