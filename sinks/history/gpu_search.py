"""Finds cards by their serial or UUID, and by the slot that they shared, wherever they are now."""

from datetime import datetime
from typing import Any

from msgspec import Struct
from sqlalchemy import ColumnElement, Row, and_, exists, func, or_, select

from sinks.database import tables
from sinks.database.connection import Database

# A shorter part of a serial, such as a GPU's index, would match most cards.
_LEAST_PART_CHARS = 4

_stay = tables.gpu_placements.c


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


def id_of(stay: Row[Any]) -> str:
    """How its node's events named the card. Placements that ended before ids were stored have no id."""
    return str(stay.gpu_id or stay.uuid or stay.gpu_index)


def placement_of(stay: Row[Any]) -> GpuPlacement:
    # An id that is no UUID passes to the next card in the slot.
    id = stay.serial if stay.seen_until and stay.serial and not stay.uuid else id_of(stay)
    names = stay.gpu_index, stay.pci, stay.model, stay.serial, stay.uuid
    return GpuPlacement(stay.cluster, stay.node, id, *names, stay.seen_from, stay.seen_until)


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
        for column in (_stay.serial, _stay.uuid)
    ]
    left_node = (func.lower(_stay.node) == name) & _stay.seen_until.is_not(None)
    query = select(tables.gpu_placements).where(or_(*named, left_node), *_is_last_stay())
    newest = _stay.seen_until.desc().nulls_first(), _stay.node, _stay.gpu_index, _stay.key
    with database.transaction(write=False) as connection:
        return list(map(placement_of, connection.execute(query.order_by(*newest))))


def _is_last_stay() -> list[ColumnElement[bool]]:
    other = tables.gpu_placements.alias("other").c
    is_later = other.seen_from > _stay.seen_from
    # The GPUs of one board have one serial, and are in use at the same time.
    is_apart = or_(other.seen_from >= _stay.seen_until, other.node != _stay.node)
    by_serial = and_(other.serial == _stay.serial, _stay.uuid.is_(None), is_apart)
    return [
        or_(_stay.uuid.is_not(None), _stay.serial.is_not(None)),
        ~exists().where(other.uuid == _stay.uuid, is_later),
        ~exists().where(by_serial, is_later),
    ]
