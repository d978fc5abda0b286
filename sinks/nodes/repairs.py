"""How repair automation records its steps, and how those combine with what is observed.

From its first step, automation holds the node. Only its steps then change the state, although faults and
the scheduler are still followed in `NodeRecord.observed`. The hold ends when a closed node is seen open
again, whoever opened it, or when the node leaves its cluster. So a person's uncordon always wins.

Record `draining` just before cordoning and `returning` just before uncordoning. The watcher's reports of
both are then put down to automation. The node is in service once the watcher has seen it open.
"""

from collections.abc import Callable, Sequence

from schemas.nodes import NodeRecord, Repair, RepairStep
from schemas.text import printable
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.incidents.rows import lock_clusters
from sinks.nodes.changes import Cause, Update, with_step, without_repair
from sinks.nodes.records import read_named, write_records


def record_step(
    database: Database,
    cluster: str,
    node: str,
    step: RepairStep,
    *,
    by: str,
    reason: str,
    incident_ids: Sequence[str] = (),
) -> bool:
    """Returns whether automation now holds the node at this step. Repeating a step records nothing.

    It is refused for an unknown node. Any step but `draining` is also refused for a node that is open and
    not held, as after a person's uncordon.
    """

    def update(record: NodeRecord) -> Update | None:
        if record.repair and record.repair.step == step:
            return record, None
        if not (step == "draining" or record.repair or record.observed.is_closed):
            return None
        ids = tuple(incident_ids) or (record.repair.incident_ids if record.repair else ())
        repair = Repair(
            step=step, by=printable(by), reason=printable(reason), incident_ids=ids, at=wall_clock()
        )
        return with_step(record, repair)

    return _update(database, cluster, node, update)


def release(database: Database, cluster: str, node: str, *, by: str, reason: str) -> bool:
    """Ends the hold, so that the state follows what is observed. Returns whether there was one.

    Call it on giving a node up, and on finding it open: the watcher may have missed a brief cordon.
    """
    cause = Cause("automation", printable(by), printable(reason))
    return _update(
        database,
        cluster,
        node,
        lambda found: without_repair(found, wall_clock(), cause) if found.repair else None,
    )


def _update(
    database: Database, cluster: str, node: str, update: Callable[[NodeRecord], Update | None]
) -> bool:
    with database.transaction() as connection:
        lock_clusters(connection, [cluster])
        before = read_named(connection, cluster, [node]).get(node)
        if before is None or (updated := update(before)) is None:
            return False
        record, change = updated
        write_records(database, connection, [record], [change] if change else [])
        return True
