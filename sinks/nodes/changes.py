"""Works out a node's next record, and the entry in its history, from an observation or a step of repair."""

from collections.abc import Iterable
from datetime import datetime
from functools import reduce
from typing import NamedTuple

from msgspec.structs import replace

from schemas.nodes import ChangeSource, NodeChange, NodeRecord, NodeState, Observation, Repair
from sinks.nodes.transitions import advance, conditions

Update = tuple[NodeRecord, NodeChange | None]


class Cause(NamedTuple):
    source: ChangeSource
    by: str
    reason: str


def with_step(before: NodeRecord, repair: Repair) -> Update:
    cause = Cause("automation", repair.by, repair.reason)
    after = replace(before, repair=repair)
    record, change = _changed(
        after, advance(before.state, repair.step), repair.at, cause, repair.incident_ids
    )
    return record, replace(change, step=repair.step)


def without_repair(before: NodeRecord, at: datetime, cause: Cause) -> Update:
    state = reduce(advance, conditions(before.observed, before.observed), before.state)
    return _changed(replace(before, repair=None), state, at, cause, _ids(before.observed))


def _changed(
    record: NodeRecord, state: NodeState, at: datetime, cause: Cause, incident_ids: Iterable[str]
) -> tuple[NodeRecord, NodeChange]:
    # Automation goes by the wall clock and observations by the log's, and no period may be negative.
    at = max(at, record.changed_at)
    after = replace(
        record,
        state=state,
        since=record.since if state == record.state else at,
        changed_at=at,
        out_since=(record.out_since or at) if _is_out(record) else None,
        incident_ids=tuple(dict.fromkeys(incident_ids)),
        **cause._asdict(),
    )
    return after, _as_change(after, record.state)


def _is_out(record: NodeRecord) -> bool:
    return record.observed.is_closed or record.observed.is_down or record.repair is not None


def _ids(*observations: Observation) -> list[str]:
    return [fault.incident_id for each in observations for fault in each.faults]


def _as_change(record: NodeRecord, previous_state: NodeState | None) -> NodeChange:
    return NodeChange(
        cluster=record.cluster,
        node=record.node,
        at=record.changed_at,
        previous_state=previous_state,
        state=record.state,
        out_of_service=record.out_since is not None,
        source=record.source,
        by=record.by,
        reason=record.reason,
        incident_ids=record.incident_ids,
        pool=record.observed.pool,
    )
