"""Repairs' nodes and jobs in Slurm."""

import asyncio
import re
import shlex
from collections.abc import Collection, Mapping
from datetime import UTC, datetime

from collectors.slurm.controller import SlurmError, read_controller, run_command
from collectors.slurm.jobs import is_on_its_nodes, read_jobs
from collectors.slurm.nodes import DRAINED_ITSELF, states_of
from collectors.slurm.notation import gpus_by_type, hosts
from collectors.slurm.records import Job, Node, number, words
from schemas.cluster import REPAIR_MARK
from sinks.database.repair_log import Repair
from warpvane.control.repair.scheduler import RefusedError, ScheduledNode, Work
from warpvane.control.repair.settings import RepairSettings

REBOOT_STATES = {"REBOOT_REQUESTED", "REBOOT_ISSUED", "REBOOT"}
# A node that has rebooted is also DOWN, which resuming it undoes.
_CLOSED = {"DRAIN", "DOWN", "FAIL"}
# Whoever put the node in one of these has plans for it.
_CLAIMED = {"MAINTENANCE", "MAINT", "FUTURE", *REBOOT_STATES}
_UNFIT = {"NOT_RESPONDING", "INVALID_REG", "INVALID", "UNKNOWN", "ERROR", "POWERING_UP", *REBOOT_STATES}
_POWERED_DOWN = {"POWERED_DOWN", "POWERING_DOWN"}
_OUR_REASON = re.compile(rf"{REPAIR_MARK} (\w+)")
_NOT_REQUEUEABLE = re.compile("presently disabled|Only batch jobs")


def slurm_command(program: str, *arguments: str) -> str:
    return asyncio.run(run_command(program, *arguments)).decode(errors="replace")


def slurm_config() -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) *= (.*)$", slurm_command("scontrol", "show", "config")))


class Slurm:
    def __init__(self, settings: RepairSettings) -> None:
        self._settings = settings
        self._jobs: list[Job] = []
        # The nodes, as last read.
        self.records: dict[str, Node] = {}

    def read_nodes(self) -> Mapping[str, ScheduledNode]:
        self._jobs, nodes = asyncio.run(read_controller())
        self.records = {each.name: each for each in nodes}
        return {each.name: self._read_node(each) for each in nodes}

    def _read_node(self, node: Node) -> ScheduledNode:
        states, ours = set(states_of(node)), _OUR_REASON.match(node.reason)
        unfit = states & (_UNFIT | _POWERED_DOWN)
        # A node that is powered down for want of work is neither out of service nor there to take over.
        is_spare = bool(states & {*_POWERED_DOWN, "FUTURE"}) and not states & _CLOSED
        has_gpus = any(count for _, count in gpus_by_type(node.gres))
        is_opted_in = not set(node.partitions).isdisjoint(self._settings.partitions)
        is_by_slurm = "INVALID_REG" in states or DRAINED_ITSELF.match(node.reason)
        return ScheduledNode(
            name=node.name,
            uid="",
            joined_at=None,
            boot_id="",
            pools=tuple(node.partitions or [""]) if has_gpus and not is_spare else (),
            closed_by="nobody"
            if not states & (_CLOSED | _CLAIMED)
            else "warpvane"
            if ours and states & _CLOSED
            else "scheduler"
            if is_by_slurm
            else "other",
            action_id=ours[1] if ours else "",
            closed_how="+".join(states_of(node)) + (f' ("{node.reason}")' if node.reason else ""),
            unfitness=f"Slurm has it as {'+'.join(sorted(unfit))}" if unfit else "",
            offered_gpus=None,
            protection="" if is_opted_in else "none of its partitions is in repair.partitions",
        )

    def identities(self) -> Collection[str]:
        return self.records

    def work_on(self, name: str) -> list[Work]:
        found = [_read_work(job) for job in self._jobs if is_on_its_nodes(job) and name in hosts(job.nodes)]
        if not found and {"ALLOCATED", "MIXED"}.intersection(states_of(self.records[name])):
            return [Work("", "a job", "", False, True, None, "squeue doesn't list it; see PrivateData")]
        return found

    def check_unchanged(self, name: str) -> None:
        """Slurm has no conditional update, and listing its jobs can take long enough for someone to act."""
        reasons = slurm_command("sinfo", "--all", "--noheader", "--Node", f"--nodes={name}", "--format=%E")
        if reasons.partition("\n")[0].strip() != (self.records[name].reason.strip() or "none"):
            raise SlurmError(f"someone has just changed node {name}, so it is read again in the next pass")

    def _drain(self, name: str, reason: str) -> None:
        self.check_unchanged(name)
        slurm_command("scontrol", "update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}")

    def close(self, repair: Repair, dry_run: bool = False) -> None:
        if not dry_run:
            self._drain(repair.scheduler_name, reason_for(repair))

    def keep_closed(self, repair: Repair) -> None:
        """Slurm's reboot lifts the drain, and ReturnToService can bring back a node that is merely DOWN."""
        node = self.records[repair.scheduler_name]
        if not {"DRAIN", *REBOOT_STATES}.intersection(states_of(node)):
            self._drain(node.name, node.reason)

    def open(self, repair: Repair) -> None:
        self.check_unchanged(repair.scheduler_name)
        slurm_command("scontrol", "update", f"NodeName={repair.scheduler_name}", "State=RESUME")

    def evict(self, repair: Repair, work: Work, dry_run: bool = False) -> None:
        """A job goes back to the queue, unless it or its kind forbids that."""
        if dry_run:
            return
        try:
            try:
                slurm_command("scontrol", "requeue", work.id)
            except SlurmError as error:
                if not _NOT_REQUEUEABLE.search(str(error)):
                    raise
                slurm_command("scancel", f"--nodelist={repair.scheduler_name}", work.id)
        except SlurmError as error:
            raise RefusedError(str(error)) from error

    def announce(self, repair: Repair, reason: str, text: str, work: Work | None = None) -> None:
        """The node's reason says it already."""

    def command_to_open(self, name: str) -> str:
        return f"scontrol update NodeName={shlex.quote(name)} State=RESUME"


def reason_for(repair: Repair) -> str:
    return f"{REPAIR_MARK} {repair.id}: {repair.faults[0].cause}"


def _read_work(job: Job) -> Work:
    parts = read_jobs([job])
    # An array's own number would mean all of its tasks.
    array, task = number(job.array_job_id), number(job.array_task_id)
    id = f"{array}_{task}" if array and task is not None else str(job.job_id)
    # Requeueing a job submits it anew, and may clear its end.
    ended_s = max(number(job.end_time) or 0, number(job.submit_time) or 0)
    is_ending = "COMPLETING" in words(job.job_state)
    return Work(
        id=id,
        name=f"job {id}",
        run=parts[0].run if parts else "",
        holds_gpus=bool(parts),
        may_finish=True,
        leaves_at=datetime.fromtimestamp(ended_s, UTC) if is_ending else None,
        protection="",
    )
