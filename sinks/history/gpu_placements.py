"""Where each card has been installed, and which card each incident blamed.

A placement is one card's unbroken time in one slot. The rows depend on the log alone, and not on where
commits fall or how often an inventory is repeated.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, select, update

from schemas.clock import to_datetime
from schemas.events import MAX_GPUS_PER_NODE, GpuInfo
from schemas.incidents import Blame, GpuRef, Incident
from schemas.store import NodeGpus
from schemas.text import digest, printable
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.incidents.faults import own_faults

# An Xid can be read before its node's first inventory. A card that is listed later may be the replacement.
_LISTED_WITHIN = timedelta(minutes=10)
# Event times wobble by seconds. An inventory that is older than this is from a log that was read before.
_OUT_OF_ORDER = timedelta(minutes=1)
# Twice the most that a node may have. One that invents cards without end must not fill the table.
MAX_PLACEMENTS_A_DAY, _DAY = 2 * MAX_GPUS_PER_NODE, timedelta(days=1)

_BLAMED = (
    select(
        *tables.incident_gpus.c["incident_id", "blame", "adds_up", "node", "gpu_index", "named_uuid", "pci"]
    )
    .where(tables.incident_gpus.c.incident_id.in_(bindparam("ids")))
    .order_by(tables.incident_gpus.c.number)
)


class _Placement(Struct, frozen=True):
    key: str
    cluster: str
    node: str
    gpu_index: int | None
    pci: str | None
    uuid: str | None
    serial: str | None
    model: str | None
    seen_from: datetime
    seen_until: datetime | None = None
    gpu_id: str | None = None
    driver: str | None = None
    vbios: str | None = None

    def is_card(self, gpu: GpuInfo) -> bool:
        """Whether this is that card, by every name that both have. Indexes shift when a neighbour is lost."""
        slot = (self.pci, gpu.pci) if self.pci and gpu.pci else (self.gpu_index, gpu.index)
        names = [slot, (self.uuid, gpu.uuid), (self.serial, gpu.serial)]
        # A driver may spell a model anew, so that counts only for a card with no name of its own.
        if not any(own and its for own, its in names[1:]):
            names.append((self.model, gpu.model))
        return all(own == its for own, its in names if own is not None and its is not None)

    def updated_from(self, gpu: GpuInfo) -> "_Placement":
        updates = {"gpu_index": gpu.index, "gpu_id": gpu.id} | {
            name: getattr(gpu, name) for name in ("pci", "uuid", "serial", "model", "driver", "vbios")
        }
        return replace(self, **{name: value for name, value in updates.items() if value is not None})


_History = dict[str, _Placement]


def write_placements(
    database: Database, connection: Connection, cluster: str, inventories: Sequence[NodeGpus]
) -> None:
    if not inventories:
        return
    until = tables.gpu_placements.c.seen_until
    recent = until.is_(None) | (until > to_datetime(min(each.at_ms for each in inventories)) - _DAY)
    histories = _read_histories(connection, cluster, {each.node for each in inventories}, recent)
    changed: _History = {}
    unwritten: _History = {}
    for inventory in inventories:
        # After a reboot we ask where else its cards have been, and that may be in this very commit.
        if inventory.booted_ms is not None:
            _flush(database, connection, unwritten)
        history = histories[inventory.node]
        before = dict(history)
        _take_in(connection, cluster, history, inventory)
        updates = {key: each for key, each in history.items() if before.get(key) != each}
        unwritten |= updates
        changed |= updates
    _flush(database, connection, unwritten)
    _blame_anew(connection, cluster, changed)


def write_earlier_placements(
    database: Database,
    connection: Connection,
    cluster: str,
    inventories: Sequence[NodeGpus],
    last_seen_ms: Mapping[str, int],
) -> None:
    """For inventories from before all that are stored. A card that has stayed keeps its one placement."""
    earlier: dict[str, _History] = defaultdict(dict)
    for inventory in inventories:
        _take_in(connection, cluster, earlier[inventory.node], inventory)
    later = _read_histories(connection, cluster, earlier)
    changed: _History = {}
    for each in (each for history in earlier.values() for each in history.values()):
        gpu = GpuInfo(
            "", index=each.gpu_index, pci=each.pci, uuid=each.uuid, serial=each.serial, model=each.model
        )
        if each.seen_until:
            changed[each.key] = each
        elif same := next((own for own in later[each.node].values() if own.is_card(gpu)), None):
            changed[same.key] = replace(same, seen_from=each.seen_from)
        else:
            changed[each.key] = replace(each, seen_until=to_datetime(last_seen_ms[each.node]))
    _flush(database, connection, dict(changed))
    _blame_anew(connection, cluster, changed)


def read_listed_gpus(connection: Connection, cluster: str) -> dict[str, list[str]]:
    row, uuids = tables.gpu_placements.c, defaultdict(list)
    present = row.cluster == cluster, row.seen_until.is_(None), row.uuid.is_not(None)
    for node, uuid in connection.execute(select(row.node, row.uuid).where(*present)):
        uuids[node].append(uuid)
    return uuids


def _flush(database: Database, connection: Connection, unwritten: _History) -> None:
    now = wall_clock()
    rows = [asdict(each) | {"closed_at": each.seen_until and now} for each in unwritten.values()]
    database.upsert(connection, tables.gpu_placements, rows)
    unwritten.clear()


def _take_in(connection: Connection, cluster: str, history: _History, inventory: NodeGpus) -> None:
    at = to_datetime(inventory.at_ms)
    latest = max((each.seen_until or each.seen_from for each in history.values()), default=at)
    if at < latest - _OUT_OF_ORDER:
        return
    at = max(at, latest)
    present = [each for each in history.values() if each.seen_until is None]
    booted = None if inventory.booted_ms is None else to_datetime(inventory.booted_ms)
    away = _seen_elsewhere(connection, present, booted) if booted else {}
    room = MAX_PLACEMENTS_A_DAY - sum(each.seen_from > at - _DAY for each in history.values())
    for gpu in map(_storable, inventory.gpus):
        known = next((each for each in present if each.is_card(gpu)), None)
        if known and known.key not in away:
            present.remove(known)
            history[known.key] = known.updated_from(gpu)
            continue
        if (room := room - 1) < 0:
            continue
        since = booted if known and booted else at
        key = digest(cluster, inventory.node, gpu.id, since.isoformat())
        # A card can leave and come back within one millisecond of the log.
        while key in history:
            key = digest(key)
        history[key] = _Placement(
            key, cluster, inventory.node, gpu.index, gpu.pci, gpu.uuid, gpu.serial, gpu.model, since
        ).updated_from(gpu)
    for gone in present:
        history[gone.key] = replace(gone, seen_until=away.get(gone.key, at))


def _storable(gpu: GpuInfo) -> GpuInfo:
    texts = {name: getattr(gpu, name) for name in ("uuid", "serial", "driver", "vbios")}
    return replace(gpu, **{name: printable(text) for name, text in texts.items() if text})


def _seen_elsewhere(
    connection: Connection, present: list[_Placement], booted: datetime
) -> dict[str, datetime]:
    """When each of these cards turned up in another slot, while its own node was off."""
    own, other = tables.gpu_placements, tables.gpu_placements.alias("other")
    query = (
        select(own.c.key, func.min(other.c.seen_from))
        .join_from(own, other, (other.c.uuid == own.c.uuid) & (other.c.seen_from > own.c.seen_from))
        .where(own.c.key.in_([each.key for each in present]), other.c.seen_from < booted)
        .group_by(own.c.key)
    )
    return dict(connection.execute(query).all())


def _read_histories(
    connection: Connection, cluster: str, nodes: Iterable[str], *conditions: ColumnElement[bool]
) -> dict[str, _History]:
    row = tables.gpu_placements.c
    query = select(*(row[name] for name in _Placement.__struct_fields__))
    query = query.where(row.cluster == cluster, *conditions)
    histories: dict[str, _History] = defaultdict(dict)
    for chunk in in_chunks(nodes):
        for found in connection.execute(query.where(row.node.in_(chunk)).order_by(row.seen_from, row.key)):
            histories[found.node][found.key] = _Placement(*found)
    return histories


def write_blame(database: Database, connection: Connection, incidents: Sequence[Incident]) -> None:
    """An alert also lists the GPUs of the incidents that it inhibits, but those have rows of their own."""
    row = tables.incident_gpus.c
    stored: dict[str, list[tuple[str, bool, GpuRef]]] = defaultdict(list)
    for chunk in in_chunks(each.id for each in incidents):
        for incident_id, blame, adds_up, *gpu in connection.execute(_BLAMED, {"ids": chunk}):
            stored[incident_id].append((blame, adds_up, GpuRef(*gpu)))
    changed = [
        each
        for each in incidents
        if stored.get(each.id, []) != [(_blame(each, gpu), _adds_up(each), gpu) for gpu in blamed_gpus(each)]
    ]
    for chunk in in_chunks(each.id for each in changed if each.id in stored):
        connection.execute(delete(tables.incident_gpus).where(row.incident_id.in_(chunk)))
    for cluster in {each.cluster for each in changed}:
        own = [each for each in changed if each.cluster == cluster]
        histories = _read_histories(
            connection, cluster, {gpu.node for each in own for gpu in blamed_gpus(each)}
        )
        rows = [
            {"incident_id": each.id, "number": number, "cluster": cluster, "node": gpu.node}
            | {"gpu_index": gpu.index, "named_uuid": gpu.uuid, "pci": gpu.pci}
            | {"opened_at": each.opened_at, "blame": _blame(each, gpu), "adds_up": _adds_up(each)}
            | _card(histories[gpu.node], gpu, each.started_at, each.opened_at)
            for each in own
            for number, gpu in enumerate(blamed_gpus(each))
        ]
        database.upsert(connection, tables.incident_gpus, rows)


def blamed_gpus(incident: Incident) -> tuple[GpuRef, ...]:
    """A GPU that has recovered keeps the incident on its record."""
    named = (incident.own or incident).gpus
    ended = [gpu for each in own_faults(incident) for gpu in each.gpus if not any(map(gpu.is_same, named))]
    return (*named, *dict.fromkeys(ended))


def _blame(incident: Incident, gpu: GpuRef) -> Blame:
    """One burst of Xids can hold a driver's fault on this GPU and a hardware fault on the next."""
    own = (each for each in own_faults(incident) if each.is_on(gpu.node, gpu) and not each.is_in_work)
    return next((each.blame for each in own), incident.own_blame)


def _adds_up(incident: Incident) -> bool:
    return incident.caused_by is None and incident.resolution != "false_positive"


def _blame_anew(connection: Connection, cluster: str, changed: _History) -> None:
    """An incident may have been stored before the inventory that says which card it meant."""
    row, incident = tables.incident_gpus.c, tables.incidents.c
    query = (
        select(tables.incident_gpus, incident.started_at)
        .join_from(tables.incident_gpus, tables.incidents, row.incident_id == incident.id)
        .where(row.cluster == cluster)
    )
    earliest: dict[str, datetime] = {}
    for each in changed.values():
        earliest[each.node] = min(earliest.get(each.node, each.seen_from), each.seen_from)
    # A placement that began well after an incident can't take it from the card that it has.
    doubtful = [
        found
        for chunk in in_chunks(earliest)
        for found in connection.execute(query.where(row.node.in_(chunk)))
        if found.placement is None
        or found.placement in changed
        or found.opened_at >= earliest[found.node] - _LISTED_WITHIN
    ]
    histories = _read_histories(connection, cluster, {found.node for found in doubtful})
    changes = []
    for found in doubtful:
        gpu = GpuRef(found.node, found.gpu_index, found.named_uuid, found.pci)
        card = _card(histories[gpu.node], gpu, found.started_at, found.opened_at)
        if card != {"placement": found.placement, "uuid": found.uuid}:
            changes.append(card | {"of": found.incident_id, "at": found.number})
    if changes:
        own = row.incident_id == bindparam("of"), row.number == bindparam("at")
        connection.execute(update(tables.incident_gpus).where(*own), changes)


def _card(history: _History, gpu: GpuRef, started_at: datetime, opened_at: datetime) -> dict[str, Any]:
    """A UUID means one card at any time. An address or an index means the card that was there then."""

    def was_there(placement: _Placement) -> bool:
        return placement.seen_from - _LISTED_WITHIN <= opened_at and started_at <= (
            placement.seen_until or started_at
        )

    candidates = [
        each
        for each in history.values()
        if (each.uuid == gpu.uuid if gpu.uuid and each.uuid else was_there(each))
        and gpu.is_same(GpuRef(each.node, each.gpu_index, each.uuid, each.pci))
    ]
    found = min(candidates, key=lambda each: (not was_there(each), each.seen_from, each.key), default=None)
    return {"placement": found and found.key, "uuid": gpu.uuid or (found and found.uuid)}
