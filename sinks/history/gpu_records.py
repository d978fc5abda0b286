"""One card's record, wherever it has been installed: what its page shows, and what a vendor asks for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import ColumnElement, Connection, Row, Text, cast, or_, select, tuple_

from schemas.clock import to_ms
from schemas.incidents import GpuRef, PricedIncident, XidTally
from sinks.database import tables
from sinks.database.connection import Database
from sinks.history.gpu_search import GpuPlacement, id_of, placement_of

MAX_INCIDENTS = 200
MAX_PLACEMENTS = 200

_placement, _blame, _incident = tables.gpu_placements.c, tables.incident_gpus.c, tables.incidents.c


class PlacementPeriod(Struct, frozen=True):
    cluster: str
    node: str
    index: int | None
    seen_from: datetime
    # None while it is there.
    seen_until: datetime | None
    pci: str | None = None
    # As that node named it.
    id: str = ""
    # The id that opens the card's record, also after another card has taken its slot and its `id`.
    record_id: str = ""


class CardXid(XidTally, frozen=True, kw_only=True):
    incident_id: str


class GpuRecord(Struct, frozen=True):
    """The identity is as last seen on the node that was asked about. Lists are newest first."""

    cluster: str
    node: str
    gpu_id: str
    uuid: str | None
    serial: str | None
    model: str | None
    pci: str | None
    index: int | None
    driver: str | None
    vbios: str | None
    placements: list[PlacementPeriod]
    # Whole, so their fields may be another GPU's. `named_as` has what each one calls this card.
    incidents: list[PricedIncident]
    named_as: dict[str, GpuRef]
    xids: list[CardXid]
    # The cards that were in its slot on that node just before it and just after it.
    replaced: GpuPlacement | None
    replaced_by: GpuPlacement | None


def find_gpu_record(database: Database, cluster: str, node: str, gpu_id: str) -> GpuRecord | None:
    """The last card that this node listed under that id or serial, or None if it never listed one."""
    with database.transaction(write=False) as connection:
        if not (here := _placements_under(connection, cluster, node, gpu_id, or_serial=True)):
            return None
        last, rows = here[0], _placements_of_card(connection, here)
        blamed: ColumnElement[bool] = _blame.placement.in_([each.key for each in rows])
        if last.uuid:
            blamed |= _blame.uuid == last.uuid
        identity = last.uuid, last.serial, last.model, last.pci, last.gpu_index, last.driver, last.vbios
        placements, xids = list(_periods(rows)), _xids(connection, last.uuid, rows, blamed)
        # Apart, or a card's many idle jobs would push out the fault for which it is returned.
        in_work = _blame.blame.is_not_distinct_from("application")
        incidents = [each for some in (in_work, ~in_work) for each in _incidents(connection, blamed & some)]
        incidents.sort(key=lambda each: (-to_ms(each.opened_at), each.id))
        named_as = _names(connection, blamed, [each.id for each in incidents])
        swaps = _swaps(connection, last)
        return GpuRecord(cluster, node, gpu_id, *identity, placements, incidents, named_as, xids, *swaps)


def find_placement(database: Database, cluster: str, node: str, gpu_id: str) -> GpuPlacement | None:
    """Where `find_gpu_record` would start, without reading the record."""
    with database.transaction(write=False) as connection:
        here = _placements_under(connection, cluster, node, gpu_id, or_serial=True)
    return placement_of(here[0]) if here else None


def last_swap_ms(connection: Connection, cluster: str, node: str, gpu_id: str) -> int:
    """When another card last gave up that id, or 0. Only an id that is no UUID can pass to another."""
    here = _placements_under(connection, cluster, node, gpu_id)
    other = next((each for each in here if _differ(each, here[0])), None)
    return to_ms(other.seen_until or here[0].seen_from) if other else 0


def _swaps(connection: Connection, own: Row[Any]) -> tuple[GpuPlacement | None, GpuPlacement | None]:
    """Indexes shift when a card is pulled, so a slot goes by its address wherever that is known."""
    slot = _placement.pci == own.pci if own.pci else _placement.gpu_index == own.gpu_index
    rows = _newest_placements(
        connection, _placement.cluster == own.cluster, _placement.node == own.node, slot
    )
    others = [each for each in rows if _differ(each, own)]
    before = [each for each in others if each.seen_until and each.seen_until <= own.seen_from]
    after = [each for each in others if own.seen_until and each.seen_from >= own.seen_until]
    return placement_of(before[0]) if before else None, placement_of(after[-1]) if after else None


def _placements_under(
    connection: Connection, cluster: str, node: str, gpu_id: str, or_serial: bool = False
) -> Sequence[Row[Any]]:
    # Postgres refuses even to look for a NUL.
    if "\0" in cluster + node + gpu_id:
        return []
    # Placements that ended before ids were stored go by the names that a collector would have given them.
    by_other_names = or_(
        _placement.uuid == gpu_id, _placement.uuid.is_(None) & (cast(_placement.gpu_index, Text) == gpu_id)
    )
    named = or_(_placement.gpu_id == gpu_id, _placement.gpu_id.is_(None) & by_other_names)
    here = _placement.cluster == cluster, _placement.node == node
    if (rows := _newest_placements(connection, *here, named)) or not or_serial:
        return rows
    return _newest_placements(connection, *here, _placement.serial == gpu_id)


def _newest_placements(connection: Connection, *conditions: ColumnElement[bool]) -> Sequence[Row[Any]]:
    newest = _placement.seen_from.desc(), _placement.seen_until.desc().nulls_first(), _placement.key
    query = select(tables.gpu_placements).where(*conditions).order_by(*newest).limit(MAX_PLACEMENTS)
    return connection.execute(query).all()


def _differ(one: Row[Any], other: Row[Any]) -> bool:
    """By the best name that both have."""
    for names in (("uuid",), ("serial",), ("pci", "model")):
        if shared := [name for name in names if getattr(one, name) and getattr(other, name)]:
            return any(getattr(one, name) != getattr(other, name) for name in shared)
    return False


def _placements_of_card(connection: Connection, here: Sequence[Row[Any]]) -> Sequence[Row[Any]]:
    last, own = here[0], []
    for each in here:
        if _differ(each, last):
            break
        own.append(each.key)
    same: ColumnElement[bool] = _placement.key.in_(own)
    if last.uuid:
        return _newest_placements(connection, same | (_placement.uuid == last.uuid))
    if last.serial:
        # The GPUs of one board have one serial, and are in use at the same time.
        apart: ColumnElement[bool] = _placement.seen_until <= last.seen_from
        if last.seen_until:
            apart |= _placement.seen_from >= last.seen_until
        same |= (_placement.serial == last.serial) & or_(apart, _placement.node != last.node)
    return _newest_placements(connection, same)


def _periods(rows: Sequence[Row[Any]]) -> Iterator[PlacementPeriod]:
    """A node that is switched off can't say that its card has left, but the card's next node can."""
    for each in rows:
        ends = [later.seen_from for later in rows if each.uuid and later.seen_from > each.seen_from]
        until = min(filter(None, [each.seen_until, *ends]), default=None)
        yield PlacementPeriod(
            each.cluster,
            each.node,
            each.gpu_index,
            each.seen_from,
            until,
            each.pci,
            id_of(each),
            placement_of(each).id,
        )


def _incidents(
    connection: Connection, blamed: ColumnElement[bool], *conditions: ColumnElement[bool]
) -> list[PricedIncident]:
    query = select(_incident.state).where(_incident.id.in_(select(_blame.incident_id).where(blamed)))
    newest = query.where(*conditions).order_by(_incident.opened_at.desc(), _incident.id).limit(MAX_INCIDENTS)
    return msgspec.convert(connection.scalars(newest).all(), list[PricedIncident])


def _names(connection: Connection, blamed: ColumnElement[bool], ids: list[str]) -> dict[str, GpuRef]:
    """What each of those incidents calls the card, if it blames it."""
    names = select(_blame.incident_id, _blame.node, _blame.gpu_index, _blame.named_uuid, _blame.pci)
    rows = connection.execute(names.where(blamed, _blame.incident_id.in_(ids)))
    return {incident_id: GpuRef(*gpu) for incident_id, *gpu in rows}


def _xids(
    connection: Connection, uuid: str | None, rows: Sequence[Row[Any]], blamed: ColumnElement[bool]
) -> list[CardXid]:
    """A burst has the lines of a whole node, so this card's may be in an incident that blames another."""
    nodes, own_keys = sorted({(each.cluster, each.node) for each in rows}), {each.key for each in rows}
    beside = tuple_(_blame.cluster, _blame.node).in_(nodes)
    bursts = {
        each.id: each
        for which in (blamed, beside)
        for each in _incidents(connection, which, _incident.kind == "xid")
    }
    named_as = _names(connection, blamed, list(bursts))
    at_address: dict[tuple[str, str, str | None], list[Row[Any]]] = defaultdict(list)
    for each in _newest_placements(connection, tuple_(_placement.cluster, _placement.node).in_(nodes)):
        at_address[each.cluster, each.node, each.pci].append(each)

    def is_own(incident: PricedIncident, line: XidTally) -> bool:
        newest_first = at_address[incident.cluster, line.device.node, line.device.pci]
        there = next((each for each in newest_first if each.seen_from <= line.first_at), None)
        # A burst that outlasts a swap goes on calling that address by the old card's name.
        if there is None or there.seen_from <= incident.started_at:
            if uuid and line.device.uuid:
                return line.device.uuid == uuid
            if incident.id in named_as:
                return line.device.is_same(named_as[incident.id])
        return there is not None and there.key in own_keys

    lines = [
        CardXid(**asdict(line), incident_id=each.id)
        for each in bursts.values()
        for line in each.xids
        if is_own(each, line)
    ]
    return sorted(lines, key=lambda line: (line.last_at, line.first_at, line.code), reverse=True)
