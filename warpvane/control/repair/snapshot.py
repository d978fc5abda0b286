"""A snapshot of a cluster for `repair`: its nodes from the scheduler, and their faults from the database."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

from sqlalchemy import or_

from detectors.hardware.unseen_repairs import ends_with_work
from schemas.usage import GpuUsage
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.reclaim_log import RECLAIM_LOG
from sinks.database.repair_log import REPAIR_LOG
from sinks.incidents.faults import own_faults
from sinks.incidents.rows import Stored, read_stored
from warpvane.control.hardware_faults import hardware_faults
from warpvane.control.journal import Journal
from warpvane.control.repair.scheduler import ScheduledNode, Scheduler
from warpvane.control.stored_cluster import StoredCluster


class RepairSnapshot(StoredCluster):
    def __init__(self, database: Database, scheduler: Scheduler, cluster: str, fresh_s: int) -> None:
        super().__init__(cluster, fresh_s, "repair")
        self.journal = Journal(database, REPAIR_LOG, cluster)
        self.under_way = [each for each in self.journal.states if not each.is_last]
        reclaimed = Journal(database, RECLAIM_LOG, cluster).states
        self.reclaims_cordons = {each.action.id for each in reclaimed if each.step == "cordoned"}
        # By the scheduler's names.
        self.nodes = scheduler.read_nodes()
        self.read_stored(database)
        self.check_identity(scheduler.identities())
        # What people see as open. Nothing else is grounds for taking a node.
        self.open_faults = hardware_faults(self.incidents)
        starts = [
            each.action.taken_at
            for each in self.under_way
            if each.action.taken_at and each.step != "kept_out"
        ]
        self.recent = _read_recent(database, cluster, min(starts)) if starts else []
        taken_at = {each.action.node: each.action.taken_at for each in self.under_way}
        # What the detectors still find, even if a person has closed its incident.
        self.found_faults = hardware_faults(
            each.unhandled
            for each in self.recent
            if not (each.unhandled.resolved_at or _was_repaired_before(each, taken_at))
        )
        self.gpus_by_node: dict[str, list[GpuUsage]] = defaultdict(list)
        for gpu in self.gpus:
            self.gpus_by_node[gpu.node].append(gpu)

    def scheduled(self, name: str) -> ScheduledNode | None:
        """The node that Warpvane knows by that name."""
        stored = self.stored_nodes.get(name)
        return self.nodes.get(stored.slurm.name if stored and stored.slurm else name)


def _was_repaired_before(stored: Stored, taken_at: Mapping[str, datetime | None]) -> bool:
    """An earlier reset's Xid may still be waiting for a job. Its GPU is sound, and so is the work on it."""
    handling, found = stored.shown.handling, stored.unhandled
    faults = [each for each in own_faults(found) if not each.resolved_at]
    return bool(handling and handling.as_repaired and faults) and all(
        ends_with_work(found, each)
        and handling
        and handling.at < (taken_at.get(each.node or "") or handling.at)
        for each in faults
    )


def _read_recent(database: Database, cluster: str, since: datetime) -> list[Stored]:
    row = tables.incidents.c
    is_recent = or_(row.resolved_at.is_(None), row.hidden_state.is_not(None), row.resolved_at >= since)
    with database.transaction(write=False) as connection:
        return read_stored(connection, row.cluster == cluster, is_recent)
