"""Nodes' states as one caller may see them: the list, and one node's history, faults and next step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from schemas.cluster import ClusterNode
from schemas.incidents import GpuRef, PricedIncident
from schemas.nodes import (
    NODE_STATES,
    ChangeSource,
    NodeChange,
    NodeRecord,
    NodeState,
    ObservedFault,
    RepairStep,
)
from schemas.text import counting_order
from sinks.incidents.faults import own_faults
from sinks.incidents.search import find_incident
from sinks.nodes.records import NodeRow, find_nodes, list_states, node_history, read_named
from warpvane.web.views.fleet import FleetView, NotFoundError
from warpvane.web.views.node_advice import NodeAdvice, advise

_URGENCY: tuple[NodeState, ...] = ("failed", "draining", "in_repair", "checking", "suspect", "in_service")
_HIDDEN = "It involves another project's work."
_MAX_HISTORY = 500


class NodeStatus(Struct, kw_only=True):
    """`source`, `by`, `reason` and `incident_ids` are those of the last entry in its history."""

    cluster: str
    node: str
    state: NodeState
    since: datetime
    pool: str
    project: str
    # Null for a bare host.
    scheduler: str | None
    # Null while it takes work, as a failed node may.
    out_since: datetime | None
    source: ChangeSource
    by: str
    reason: str
    incident_ids: tuple[str, ...]
    # Null unless repair automation holds it.
    repair_step: RepairStep | None
    faults: tuple[ObservedFault, ...]


class NodeDetail(NodeStatus, kw_only=True):
    next_step: NodeAdvice
    # Those that its faults blame, or that it was taken out of service for.
    faulty_gpus: list[GpuRef]
    # Newest first.
    history: list[NodeChange]


def shown_rows(view: FleetView) -> list[NodeRow]:
    """Those that most need a person come first."""
    clusters, rows = {each.cluster for each in view.cluster_views}, list_states(view.database)
    pools = {pool for pool in {(row.cluster, row.pool) for row in rows} if view.shows_pool(*pool)}
    own = (row for row in rows if row.cluster in clusters and (row.cluster, row.pool) in pools)
    return sorted(own, key=lambda row: (_URGENCY.index(row.state), row.cluster, counting_order(row.node)))


def count_states(rows: Iterable[NodeRow]) -> dict[NodeState, int]:
    counts = Counter(row.state for row in rows)
    return {state: counts[state] for state in NODE_STATES}


def statuses(view: FleetView, rows: Sequence[NodeRow]) -> list[NodeStatus]:
    names: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        names[row.cluster].append(row.node)
    with view.database.transaction(write=False) as connection:
        records = {cluster: read_named(connection, cluster, own) for cluster, own in names.items()}
    found = (records[row.cluster].get(row.node) for row in rows)
    return [_status(view, record) for record in found if record]


def _status(view: FleetView, record: NodeRecord) -> NodeStatus:
    ids, reason = _redacted(view, record.incident_ids, record.source, record.reason)
    return NodeStatus(
        cluster=record.cluster,
        node=record.node,
        state=record.state,
        since=record.since,
        pool=record.observed.pool,
        project=view.project_of(record.cluster, record.observed.pool),
        scheduler=record.observed.scheduler or None,
        out_since=record.out_since,
        source=record.source,
        by=record.by,
        reason=reason,
        incident_ids=ids,
        repair_step=record.repair.step if record.repair else None,
        faults=tuple(
            each if _shows(view, each.incident_id) else replace(each, incident_id="", summary=_HIDDEN)
            for each in record.faults
        ),
    )


def _shows(view: FleetView, incident_id: str) -> bool:
    return view.scope is None or view.shows_id(incident_id)


def _redacted(
    view: FleetView, ids: tuple[str, ...], source: ChangeSource, reason: str
) -> tuple[tuple[str, ...], str]:
    """Any reason but the scheduler's may quote an incident."""
    shown = tuple(id for id in ids if _shows(view, id))
    return shown, reason if shown == ids or source == "scheduler" else _HIDDEN


def node_detail(view: FleetView, cluster: str, node: str) -> NodeDetail:
    record = next(
        (o for o in find_nodes(view.database, cluster, node=node) if (o.cluster, o.node) == (cluster, node)),
        None,
    )
    if record is None or not view.shows_pool(cluster, record.observed.pool):
        raise NotFoundError("there is no such node; it may have left its cluster")
    status = _status(view, record)
    ids = [each.incident_id for each in status.faults] + list(
        record.repair.incident_ids if record.repair else ()
    )
    found = (find_incident(view.database, id) for id in dict.fromkeys(ids))
    incidents = list(view.among(filter(None, found)))
    gpus = _faulty_gpus(incidents, node)
    placed = view.cluster_view(cluster).nodes.get(node)
    advice = advise(record, _scheduler_name(node, placed.listed if placed else None), incidents, bool(gpus))
    return NodeDetail(
        **{name: getattr(status, name) for name in NodeStatus.__struct_fields__},
        next_step=advice,
        faulty_gpus=gpus,
        history=shown_history(view, cluster, node),
    )


def shown_history(view: FleetView, cluster: str, node: str) -> list[NodeChange]:
    """A node's time in another project's pool is that project's."""
    shown = []
    for each in node_history(view.database, cluster, node)[: -_MAX_HISTORY - 1 : -1]:
        if view.shows_pool(cluster, each.pool):
            ids, reason = _redacted(view, each.incident_ids, each.source, each.reason)
            shown.append(replace(each, incident_ids=ids, reason=reason))
    return shown


def _scheduler_name(node: str, listed: ClusterNode | None) -> str:
    return (listed and listed.slurm and listed.slurm.name) or node


def _faulty_gpus(incidents: Iterable[PricedIncident], node: str) -> list[GpuRef]:
    found: list[GpuRef] = []
    for gpu in (gpu for incident in incidents for each in own_faults(incident) for gpu in each.gpus):
        if gpu.node == node and (gpu.uuid or gpu.index is not None) and not any(map(gpu.is_same, found)):
            found.append(gpu)
    return found
