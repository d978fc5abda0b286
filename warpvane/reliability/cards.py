"""Which card each failure was on, wherever that card is now."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from schemas.clock import MAX_TIME_MS, to_ms
from schemas.incidents import GpuRef
from sinks.database import tables
from sinks.database.connection import in_chunks
from warpvane.reliability.failures import Failure
from warpvane.reliability.service import NodeKey, Span


class _Stay(NamedTuple):
    node: NodeKey
    ref: GpuRef
    serial: str | None
    span: Span

    def has_slot_of(self, gpu: GpuRef) -> bool:
        return GpuRef(gpu.node, gpu.index, None, gpu.pci).is_same(self.ref)


@dataclass
class Card:
    """Where it was last seen."""

    node: NodeKey
    ref: GpuRef
    serial: str | None = None
    # Empty if no inventory has listed it.
    stays: list[tuple[NodeKey, Span]] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


def _read(connection: Connection, condition: ColumnElement[bool], until_ms: int) -> list[_Stay]:
    found = connection.execute(select(tables.gpu_placements).where(condition))
    return [
        _Stay(
            (row.cluster, row.node),
            GpuRef(row.node, row.gpu_index, row.uuid, row.pci),
            row.serial,
            Span(to_ms(row.seen_from), to_ms(row.seen_until) if row.seen_until else MAX_TIME_MS),
        )
        for row in found
        if to_ms(row.seen_from) < until_ms
    ]


def find_cards(
    connection: Connection, failures: Mapping[NodeKey, list[Failure]], until_ms: int
) -> tuple[list[Card], dict[NodeKey, list[Failure]]]:
    """The cards that have failed and are still installed, and the failures that each node still answers for.

    A failure leaves with its card, unless the next card in that slot fails too.
    """
    row = tables.gpu_placements.c
    on_node: dict[NodeKey, list[_Stay]] = defaultdict(list)
    for names in in_chunks({key[1] for key, own in failures.items() if any(each.gpu for each in own)}):
        for found in _read(connection, row.node.in_(names), until_ms):
            on_node[found.node].append(found)
    cards: dict[object, Card] = {}
    kept: dict[NodeKey, list[Failure]] = defaultdict(list)
    for key, own in failures.items():
        for failure in own:
            if (gpu := failure.gpu) is None:
                kept[key].append(failure)
                continue
            stay = _stay_of(gpu, failure.at_ms, on_node[key])
            ref = stay.ref if stay else gpu
            cards.setdefault(ref.uuid or (key, ref.label), Card(key, ref)).failures.append(failure)
            replaced_ms = _replaced_ms(stay, on_node[key]) if stay else None
            if stay is None or replaced_ms is None or _fails_after(replaced_ms, stay, own):
                kept[key].append(failure)
    stays: dict[object, list[_Stay]] = defaultdict(list)
    for uuids in in_chunks(each for each in cards if isinstance(each, str)):
        for found in _read(connection, row.uuid.in_(uuids), until_ms):
            stays[found.ref.uuid].append(found)
    for uuid, own_stays in stays.items():
        last, card = max(own_stays, key=lambda each: each.span.start_ms), cards[uuid]
        card.node, card.ref, card.serial = last.node, last.ref, last.serial
        card.stays = [(each.node, each.span) for each in own_stays]
        if _replaced_ms(last, on_node[last.node]) is not None:
            del cards[uuid]
    return list(cards.values()), kept


def _stay_of(gpu: GpuRef, at_ms: int, stays: list[_Stay]) -> _Stay | None:
    same = [each for each in stays if gpu.is_same(each.ref)]
    return min(same, key=lambda o: max(o.span.start_ms - at_ms, at_ms - o.span.end_ms, 0), default=None)


def _replaced_ms(stay: _Stay, stays: list[_Stay]) -> int | None:
    """Since when another card has had its slot. One that has only fallen off the bus is still there."""
    last = max((o for o in stays if o.has_slot_of(stay.ref)), key=lambda o: o.span.start_ms, default=stay)
    return last.span.start_ms if last.ref.uuid != stay.ref.uuid else None


def _fails_after(at_ms: int, slot: _Stay, failures: list[Failure]) -> bool:
    return any(each.at_ms >= at_ms and each.gpu and slot.has_slot_of(each.gpu) for each in failures)
