"""Works out a node's next record, and the entry in its history, from an observation or a step of repair."""

from collections.abc import Iterable
from datetime import datetime
from functools import reduce
from typing import NamedTuple

from msgspec.structs import replace

from schemas.nodes import ChangeSource, NodeChange, NodeRecord, NodeState, Observation, Repair
from sinks.incidents.dismissals import Dismissals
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
    after = replace(before, repair=None)
    return _changed(after, _next_state(before, after), at, cause, _ids(after))


def first_seen(
    cluster: str, node: str, observed: Observation, dismissals: Dismissals, at: datetime
) -> Update:
    new = NodeRecord(
        cluster=cluster, node=node, state="in_service", since=at, changed_at=at, source="scheduler"
    )
    record, change = with_observation(new, observed, dismissals, at)
    if change is None:
        record = replace(
            record, source="scheduler" if observed.scheduler else "collector", reason="First seen."
        )
    return record, _as_change(record, None)


def on_leaving(before: NodeRecord, at: datetime, reason: str) -> NodeChange:
    source: ChangeSource = "scheduler" if before.observed.scheduler else "collector"
    _, change = _changed(before, before.state, at, Cause(source, "", reason), _ids(before))
    return replace(change, state=None, out_of_service=False)


def with_observation(
    before: NodeRecord, observed: Observation, dismissals: Dismissals, at: datetime
) -> Update:
    is_reopened = before.observed.is_closed and not observed.is_closed
    after = _dismissing(replace(before, observed=observed), dismissals)
    after = replace(after, repair=None) if is_reopened else after
    return _followed(before, after, at, _cause(before, after))


def with_dismissed(before: NodeRecord, dismissals: Dismissals, at: datetime, cause: Cause) -> Update:
    return _followed(before, _dismissing(before, dismissals), at, cause)


def _dismissing(record: NodeRecord, dismissals: Dismissals) -> NodeRecord:
    ids = (
        each.incident_id
        for each in record.observed.faults
        if each.incident_id in dismissals.false_ids
        or (each.ends_with_work and each.incident_id in dismissals.repaired_ids)
    )
    return replace(record, dismissed_ids=tuple(ids))


def _followed(before: NodeRecord, after: NodeRecord, at: datetime, cause: Cause) -> Update:
    """There is an entry for a new state, for a new fault, and when the node stops or resumes taking work."""
    state = _next_state(before, after)
    is_same = (state, _is_out(after), after.repair) == (before.state, _is_out(before), before.repair)
    if is_same and set(_ids(after)) <= set(_ids(before)):
        return after, None
    return _changed(after, state, at, cause, _ids(after) or _ids(before) or _repaired_ids(before))


def _next_state(before: NodeRecord, after: NodeRecord) -> NodeState:
    if after.repair:
        return before.state
    observations = (replace(each.observed, faults=each.faults) for each in (before, after))
    return reduce(advance, conditions(*observations), before.state)


def _repaired_ids(record: NodeRecord) -> tuple[str, ...]:
    """Until a node is back in service, its entries name the incidents that it was taken out for."""
    return record.incident_ids if record.out_since else ()


def _cause(before: NodeRecord, after: NodeRecord) -> Cause:
    was, now = before.observed, after.observed
    if was.is_closed and not now.is_closed:
        if before.repair and before.repair.step == "returning":
            return Cause("automation", before.repair.by, before.repair.reason)
        verb = "resumed" if now.scheduler == "slurm" else "uncordoned"
        return Cause("scheduler", "", f"It was {verb}{' with a fault still open' * bool(after.faults)}.")
    if (was.is_closed, was.is_down) != (now.is_closed, now.is_down):
        return Cause("scheduler", now.closed_by, now.reason or "It is ready again.")
    if began := [each for each in after.faults if each.incident_id not in _ids(before)]:
        return Cause("incident", "", began[0].summary)
    if was.has_work and not now.has_work:
        return Cause("scheduler", "", "Its last work has ended.")
    return Cause("incident", "", after.faults[0].summary if after.faults else "Its faults have ended.")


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


def _ids(record: NodeRecord) -> list[str]:
    return [each.incident_id for each in record.faults]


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
