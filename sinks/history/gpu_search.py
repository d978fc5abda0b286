"""Finds cards by their serial or UUID, and by the slot that they shared, wherever they are now."""

from datetime import datetime
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, Row, and_, exists, func, or_, select

from sinks.database import tables
from sinks.database.connection import Database

# A shorter part of a serial, such as a GPU's index, would match most cards.
_LEAST_PART_CHARS = 4

_placement = tables.gpu_placements.c


class GpuPlacement(Struct, frozen=True):
    """A card in a slot. `cluster`, `node` and `id` open its record."""

    cluster: str
    node: str
    id: str
    index: int | None
    pci: str | None
    model: str | None
    serial: str | None
    uuid: str | None
    seen_from: datetime
    # None while it is there.
    seen_until: datetime | None


def id_of(row: Row[Any]) -> str:
    """How its node's events named the card. Placements that ended before ids were stored have no id."""
    return str(row.gpu_id or row.uuid or row.gpu_index)


def placement_of(row: Row[Any]) -> GpuPlacement:
    # An id that is no UUID passes to the next card in the slot.
    id = row.serial if row.seen_until and row.serial and not row.uuid else id_of(row)
    names = row.gpu_index, row.pci, row.model, row.serial, row.uuid
    return GpuPlacement(row.cluster, row.node, id, *names, row.seen_from, row.seen_until)


def find_cards(database: Database, name: str) -> list[GpuPlacement]:
    """The last place of each card whose serial or UUID contains `name`, or that was taken out of that node.

    Letter case is ignored. The newest come first.
    """
    name = name.strip().lower()
    # Postgres refuses even to look for a NUL.
    if not name or "\0" in name:
        return []
    # Every UUID starts with this.
    is_part = len(name.removeprefix("gpu-")) >= _LEAST_PART_CHARS
    named = [
        func.lower(column).contains(name, autoescape=True) if is_part else func.lower(column) == name
        for column in (_placement.serial, _placement.uuid)
    ]
    left_node = (func.lower(_placement.node) == name) & _placement.seen_until.is_not(None)
    query = select(tables.gpu_placements).where(or_(*named, left_node), *_is_last_placement())
    newest = _placement.seen_until.desc().nulls_first(), _placement.node, _placement.gpu_index, _placement.key
    with database.transaction(write=False) as connection:
        return list(map(placement_of, connection.execute(query.order_by(*newest))))


def _is_last_placement() -> list[ColumnElement[bool]]:
    other = tables.gpu_placements.alias("other").c
    is_later = other.seen_from > _placement.seen_from
    # The GPUs of one board have one serial, and are in use at the same time.
    is_apart = or_(other.seen_from >= _placement.seen_until, other.node != _placement.node)
    by_serial = and_(other.serial == _placement.serial, _placement.uuid.is_(None), is_apart)
    return [
        or_(_placement.uuid.is_not(None), _placement.serial.is_not(None)),
        ~exists().where(other.uuid == _placement.uuid, is_later),
        ~exists().where(by_serial, is_later),
    ]
