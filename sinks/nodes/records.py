"""Reads and writes nodes' states and their history."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, func, insert, select

from schemas.nodes import NodeChange, NodeRecord, NodeState
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks

_state, _change = tables.node_states.c, tables.node_changes.c


def find_nodes(
    database: Database,
    cluster: str | None = None,
    states: Collection[NodeState] = (),
    node: str | None = None,
) -> list[NodeRecord]:
    """By cluster and name."""
    conditions = [
        *[_state.cluster == cluster] * bool(cluster),
        *[_state.node == node] * bool(node),
        *[_state.state.in_(states)] * bool(states),
    ]
    with database.transaction(write=False) as connection:
        return sorted(read_records(connection, *conditions), key=lambda each: (each.cluster, each.node))


class NodeRow(NamedTuple):
    cluster: str
    node: str
    pool: str
    state: NodeState


def list_states(database: Database) -> list[NodeRow]:
    """Every node in brief, which costs a large fleet far less than its records do."""
    query = select(_state.cluster, _state.node, _state.pool, _state.state)
    with database.transaction(write=False) as connection:
        return list(map(NodeRow._make, connection.execute(query)))


def count_by_pool(database: Database, cluster: str) -> dict[tuple[str, NodeState], int]:
    query = select(_state.pool, _state.state, func.count()).where(_state.cluster == cluster)
    with database.transaction(write=False) as connection:
        rows = connection.execute(query.group_by(_state.pool, _state.state))
        return {(pool, state): count for pool, state, count in rows}


def node_history(database: Database, cluster: str, node: str) -> list[NodeChange]:
    """Oldest first."""
    columns = (_change[name] for name in NodeChange.__struct_fields__)
    query = select(*columns).where(_change.cluster == cluster, _change.node == node).order_by(_change.id)
    with database.transaction(write=False) as connection:
        rows = connection.execute(query).all()
    return msgspec.convert(rows, list[NodeChange], from_attributes=True)


def read_records(connection: Connection, *conditions: ColumnElement[bool]) -> list[NodeRecord]:
    return msgspec.convert(
        connection.scalars(select(_state.record).where(*conditions)).all(), list[NodeRecord]
    )


def read_named(connection: Connection, cluster: str, nodes: Iterable[str]) -> dict[str, NodeRecord]:
    return {
        each.node: each
        for chunk in in_chunks(nodes)
        for each in read_records(connection, _state.cluster == cluster, _state.node.in_(chunk))
    }


def write_records(
    database: Database, connection: Connection, records: Iterable[NodeRecord], changes: Sequence[NodeChange]
) -> None:
    """The caller holds the cluster's row, which keeps other writers out."""
    repeated = ("cluster", "node", "state", "since", "out_since")
    rows = [
        {name: getattr(each, name) for name in repeated}
        | {"pool": each.observed.pool, "record": msgspec.to_builtins(each)}
        for each in records
    ]
    database.upsert(connection, tables.node_states, rows)
    write_changes(connection, changes)


def write_changes(connection: Connection, changes: Sequence[NodeChange]) -> None:
    if changes:
        statement = insert(tables.node_changes).values(stored_at=wall_clock())
        connection.execute(statement, [msgspec.structs.asdict(each) for each in changes])
