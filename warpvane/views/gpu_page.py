"""One card: what it is doing now, and its record wherever it has sat."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from schemas.clock import HOUR_MS
from schemas.events import Process
from schemas.incidents import PricedIncident
from schemas.metric_history import STEP_MS
from schemas.use import GpuUse
from sinks.gpu_records import CardXid, Stay, find_gpu_record
from sinks.incident_search import find_incident
from sinks.ledger.pool_changes import joined_pools_ms
from sinks.metric_history import Trace, read_gpu_history
from warpvane.views.fleet import FleetView, NotFoundError
from warpvane.views.shapes import Gpu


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
    placements: list[Stay] = []
    incidents: list[PricedIncident] = []
    xids: list[CardXid] = []


def _present(view: FleetView, cluster: str, node: str, id: str) -> tuple[Gpu, GpuUse] | tuple[None, None]:
    """An incident may know a GPU by its index alone. A scoped caller sees only what is in its pools now."""
    placed = view.picture(cluster).nodes.get(node)
    if placed and view.shows(placed.node.project):
        pairs = list(zip(placed.node.gpus, placed.uses, strict=True))
        for found in [o for o in pairs if o[0].id == id] or [o for o in pairs if str(o[0].index) == id]:
            return found
    if view.scope is not None:
        raise NotFoundError("there is no such GPU")
    return None, None


def gpu_detail(view: FleetView, cluster: str, node: str, id: str) -> GpuDetail:
    gpu, use = _present(view, cluster, node, id)
    gpu, id = (view.masked(gpu), gpu.id) if gpu else (None, id)
    if record := find_gpu_record(view.database, cluster, node, id):
        names = record.uuid, record.serial, record.pci, record.driver, record.vbios
        detail = GpuDetail(cluster, node, id, Card(record.index, record.model, *names), gpu)
        detail.placements = [each for each in record.placements if _is_ours(view, each)]
        detail.incidents = [replace(o, evidence=()) for o in view.among(record.incidents)]
        detail.xids = list(_shown_xids(view, record.xids))
    elif gpu:
        detail = GpuDetail(cluster, node, id, Card(gpu.index, gpu.model), gpu)
    else:
        raise NotFoundError("there is no such GPU")
    if use:
        detail.sm_clock_mhz, detail.power_limit_w = use.sm_clock_mhz, use.power_limit_w
        detail.processes = use.processes
    return detail


def _is_ours(view: FleetView, stay: Stay) -> bool:
    if view.scope is None:
        return True
    return view.project_of_node(stay.cluster, stay.node) in view.scope


def _shown_xids(view: FleetView, xids: list[CardXid]) -> Iterator[CardXid]:
    ids = {each.incident_id for each in xids}
    if view.scope is not None:
        ids = {id for id in ids if (found := find_incident(view.database, id)) and view.shows_incident(found)}
    return (each for each in xids if each.incident_id in ids)


def gpu_history(view: FleetView, cluster: str, node: str, id: str, hours: int, hours_ago: int = 0) -> Trace:
    gpu, _ = _present(view, cluster, node, id)
    until_ms = max((view.picture(cluster).at_ms or view.now_ms) - hours_ago * HOUR_MS, 1)
    since_ms = max(until_ms - hours * HOUR_MS, 0)
    if pools := view.pool_names():
        # Before that the node did another project's work.
        joined_ms = joined_pools_ms(view.database, cluster, [node], lambda _, pool: pool in pools[cluster])[
            node
        ]
        if (since_ms := max(since_ms, joined_ms)) >= until_ms:
            return Trace([], STEP_MS // 1000, {})
    return read_gpu_history(view.database, cluster, node, gpu.id if gpu else id, since_ms, until_ms)
