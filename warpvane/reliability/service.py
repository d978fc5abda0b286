"""When each node was in its cluster, and when and why it was out of service."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, and_, func, select

from schemas.clock import HOUR_MS, to_datetime, to_ms
from sinks.database import tables

# A cluster and a node's name.
NodeKey = tuple[str, str]


class Span(NamedTuple):
    start_ms: int
    end_ms: int

    @property
    def length_ms(self) -> int:
        return max(self.end_ms - self.start_ms, 0)

    def within(self, other: "Span") -> "Span":
        return Span(max(self.start_ms, other.start_ms), min(self.end_ms, other.end_ms))


@dataclass
class Outage:
    """One unbroken time out of service."""

    start_ms: int
    # Its scheduler found it unfit before anyone had closed it.
    began_down: bool
    # The faults that it had as it left service.
    incident_ids: tuple[str, ...]
    # None while it lasts.
    end_ms: int | None = None
    # It left its cluster, and never took work again.
    has_left: bool = False
    # Set once a failure is found behind it. Any other outage is planned.
    is_failure: bool = False

    def span(self, period: Span) -> Span:
        return Span(self.start_ms, period.end_ms if self.end_ms is None else self.end_ms).within(period)


@dataclass
class ServedNode:
    """A node that had GPUs in the period, with the pool, model and GPUs that it last had."""

    pool: str
    model: str
    gpus: int
    # Up to its cluster's last data.
    period: Span
    stays: list[Span] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    has_left: bool = False
    # Every pool that it was in.
    pools: frozenset[str] = frozenset()

    def hours_in_service(self, during: Span | None = None) -> float:
        stays = [each.within(during) for each in self.stays] if during else self.stays
        out_ms = sum(outage.span(stay).length_ms for outage in self.outages for stay in stays)
        return (sum(each.length_ms for each in stays) - out_ms) / HOUR_MS

    @property
    def hours_out_after_failures(self) -> float:
        return sum(each.span(self.period).length_ms for each in self.outages if each.is_failure) / HOUR_MS


def read_nodes(connection: Connection, period: Span) -> dict[NodeKey, ServedNode]:
    """A cluster's time after its last data is unknown, and so neither in service nor out."""
    cluster, row = tables.clusters.c, tables.pool_changes.c
    heard_ms = dict(connection.execute(select(cluster.name, cluster.last_time_ms)).all())
    changes = defaultdict(list)
    query = select(row.cluster, row.node, row.changed_at, row.holdings).order_by(row.changed_at)
    for name, node, at, holdings in connection.execute(
        query.where(row.changed_at < to_datetime(period.end_ms))
    ):
        changes[name, node].append((to_ms(at), holdings))
    nodes: dict[NodeKey, ServedNode] = {}
    for key, own in changes.items():
        known = period.within(Span(0, heard_ms.get(key[0]) or period.end_ms))
        ends_ms = [*(at_ms for at_ms, _ in own[1:]), known.end_ms]
        held = [
            (Span(at_ms, end_ms).within(known), o) for (at_ms, o), end_ms in zip(own, ends_ms, strict=True)
        ]
        if held := [(stay, holdings) for stay, holdings in held if holdings and stay.length_ms]:
            last = held[-1][1]
            pool, model, *_ = max(last, key=lambda each: each[3])
            gpus, stays = max(sum(each[3] for each in last), 1), [stay for stay, _ in held]
            pools = frozenset({pool, *(each[0] for _, holdings in held for each in holdings if each[0])})
            nodes[key] = ServedNode(pool, model, gpus, known, stays, has_left=not own[-1][1], pools=pools)
    _add_outages(connection, nodes, period)
    return nodes


def _add_outages(connection: Connection, nodes: dict[NodeKey, ServedNode], period: Span) -> None:
    row = tables.node_changes.c
    columns = row.cluster, row.node, row.at, row.state, row.out_of_service, row.incident_ids
    # Nothing counts from before a node was last in service ahead of the period.
    earlier = select(row.cluster, row.node, func.max(row.id).label("id"))
    earlier = earlier.where(row.at < to_datetime(period.start_ms), ~row.out_of_service)
    last = earlier.group_by(row.cluster, row.node).subquery()
    query = (
        select(*columns)
        .outerjoin(last, and_(last.c.cluster == row.cluster, last.c.node == row.node))
        .where(row.id > func.coalesce(last.c.id, 0), row.at < to_datetime(period.end_ms))
        .order_by(row.id)
    )
    going_on: dict[NodeKey, Outage] = {}
    for cluster, name, at, state, is_out, incident_ids in connection.execute(query):
        key = cluster, name
        if is_out and key not in going_on and key in nodes:
            going_on[key] = Outage(to_ms(at), state == "failed", tuple(incident_ids))
            nodes[key].outages.append(going_on[key])
        elif not is_out and (outage := going_on.pop(key, None)):
            outage.end_ms, outage.has_left = to_ms(at), state is None
