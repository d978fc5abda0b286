"""One pass of `repair`: read the cluster, plan and, if asked, act."""

import getpass
import uuid
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from collectors.cluster.api import CONFLICT, NO_ANSWER, ApiError
from collectors.slurm.controller import SlurmError
from schemas.errors import UserError
from sinks.database.connection import Database
from sinks.database.repair_log import Repair, RepairEntry
from warpvane.control.account import check_account
from warpvane.control.printing import Note
from warpvane.control.repair import wording
from warpvane.control.repair.apply import Context, Stepper
from warpvane.control.repair.drain import plan_drain
from warpvane.control.repair.kubernetes import Kubernetes
from warpvane.control.repair.plan import Planner
from warpvane.control.repair.records import Move, Recorder
from warpvane.control.repair.runners.choice import Runners
from warpvane.control.repair.slurm import Slurm
from warpvane.control.repair.snapshot import RepairSnapshot
from warpvane.settings.all import Settings

# A whole repair has fewer steps. This bounds a pass in which, say, a controller replaces each evicted pod.
_MOST_READS = 20


class PlannedRepair(Struct, frozen=True):
    repair: Repair
    # The work that would be evicted at once, and the rest, which may finish.
    evicts: list[str]
    waits_for: list[str]
    # Who would carry out the remedy. Empty for a node that is to be kept out.
    handed_to: str


class Plan(Struct, frozen=True):
    cluster: str
    at: datetime
    repairs: list[PlannedRepair]
    # The newest entry of each repair that has yet to end.
    under_way: list[RepairEntry]
    spared: list[Note]


class Repairer:
    name = "repair"

    def __init__(
        self, database: Database, scheduler: Kubernetes | Slurm, cluster: str, settings: Settings
    ) -> None:
        # The entries written to the audit log, including those of a pass that then failed.
        self.done: list[RepairEntry] = []
        self._database, self._scheduler, self._cluster, self._settings = (
            database,
            scheduler,
            cluster,
            settings,
        )
        self._account = settings.repair.account if isinstance(scheduler, Kubernetes) else getpass.getuser()

    def check_account(self) -> None:
        if isinstance(self._scheduler, Kubernetes):
            check_account(self._scheduler.api, self._account, self.name)

    def _read_cluster(self) -> Context:
        database, scheduler, settings = self._database, self._scheduler, self._settings
        runners = Runners(scheduler, self._cluster, settings.repair)
        snapshot = RepairSnapshot(database, scheduler, self._cluster, settings.repair.fresh_s)
        recorder = Recorder(database, snapshot, self._account)
        return Context(database, scheduler, runners, snapshot, recorder, settings)

    def _planned(self, snapshot: RepairSnapshot) -> Planner:
        if snapshot.staleness:
            raise UserError(f"{snapshot.staleness}, so no repair is planned or taken further")
        planner = Planner(snapshot, self._settings)
        planner.run()
        return planner

    def plan(self) -> Plan:
        context = self._read_cluster()
        snapshot, planner = context.snapshot, self._planned(context.snapshot)
        repairs = [_described(context, each) for each in planner.repairs]
        return Plan(snapshot.cluster, snapshot.now, repairs, snapshot.under_way, planner.spared)

    def apply(self) -> Plan:
        """Each repair takes one step on each snapshot, until none has a step to take."""
        self.check_account()
        # One node's trouble holds up no other. By the node's name.
        errors: dict[str, ApiError | SlurmError] = {}
        for _ in range(_MOST_READS):
            context = self._read_cluster()
            snapshot = context.snapshot
            try:
                spared = self._act(context, errors)
            finally:
                self.done += snapshot.journal.written
            if not snapshot.journal.written:
                break
        for error in errors.values():
            # Someone, mostly kubelet, wrote to the node just then. The next pass reads it again.
            if not (isinstance(error, ApiError) and error.status == CONFLICT):
                raise error
        return Plan(snapshot.cluster, snapshot.now, [], snapshot.under_way, spared)

    def _act(self, context: Context, errors: dict[str, ApiError | SlurmError]) -> list[Note]:
        snapshot = context.snapshot
        for entry in snapshot.under_way:
            if entry.action.node not in errors:
                try:
                    Stepper(context, entry).advance()
                except (ApiError, SlurmError) as error:
                    if isinstance(error, ApiError) and error.status == NO_ANSWER:
                        raise
                    errors[entry.action.node] = error
        if snapshot.journal.written:
            return []
        planner = self._planned(snapshot)
        for planned in planner.repairs:
            repair = replace(planned, id=uuid.uuid4().hex[:12], taken_at=snapshot.now)
            try:
                self._scheduler.close(repair, dry_run=True)
            except ApiError as error:
                errors[repair.node] = error
                continue
            snapshot.check_age()
            summary = f"Taking node {repair.node} out, {wording.purpose(repair)}: {repair.faults[0].summary}"
            context.recorder.record(None, Move("cordoning", repair, summary))
        return planner.spared


def _described(context: Context, repair: Repair) -> PlannedRepair:
    work = context.scheduler.work_on(repair.scheduler_name)
    drain = plan_drain(context.snapshot, repair, work, is_overdue=not context.settings.repair.drain_s)
    evicts = [each.name for each, _ in drain.due if not each.protection]
    waits_for = [each.name for each in drain.remaining if each.name not in evicts]
    chosen = replace(repair, id="ID", runner=context.runners.choose(repair, "remedy", is_a_plan=True))
    return PlannedRepair(
        repair, evicts, waits_for, "" if repair.repeats else context.runners.find(chosen, "remedy").name
    )
