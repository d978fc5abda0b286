"""Chooses the runner of a task, and finds it again from the log, whatever the settings have become."""

from functools import cached_property

from schemas.errors import UserError
from sinks.database.repair_log import Repair
from warpvane.control.repair.kubernetes import Kubernetes
from warpvane.control.repair.runners.command import Command, identify
from warpvane.control.repair.runners.condition import Condition
from warpvane.control.repair.runners.job import Job
from warpvane.control.repair.runners.runner import Outcome, Runner, variables
from warpvane.control.repair.runners.slurm_reboot import SlurmReboot
from warpvane.control.repair.scheduler import RefusedError
from warpvane.control.repair.settings import RepairSettings
from warpvane.control.repair.slurm import Slurm, slurm_config
from warpvane.control.repair.steps import Task


class _Person:
    name = "a person"

    def __init__(self, repair: Repair) -> None:
        self._is_replacement = repair.remedy == "replace"

    def outcome(self, has_begun: bool) -> Outcome:
        return Outcome("unwatched" if has_begun else "absent")

    def start(self, timeout_s: int) -> None:
        if self._is_replacement:
            raise RefusedError("its hardware must be replaced")

    def stop(self, is_node_gone: bool = False) -> None:
        pass


class Runners:
    def __init__(self, scheduler: Kubernetes | Slurm, cluster: str, settings: RepairSettings) -> None:
        self._scheduler, self._cluster, self._settings = scheduler, cluster, settings
        self._commands = {"remedy": settings.remedy_command, "diagnostic": settings.diagnostic_command}
        self._jobs = {"remedy": settings.remedy_job, "diagnostic": settings.diagnostic_job}
        if isinstance(scheduler, Slurm) and any(self._jobs.values()):
            raise UserError(f"{cluster} is a Slurm cluster, so give repair a command in place of each Job")

    @cached_property
    def _slurm_can_reboot(self) -> bool:
        return slurm_config().get("RebootProgram", "(null)") != "(null)"

    def choose(self, repair: Repair, task: Task, is_a_plan: bool = False) -> str:
        """As `Repair.runner` has it. Empty where there is no diagnostic."""
        if self._commands[task]:
            return f"command:{'' if is_a_plan else identify(self._settings.state_dir)}"
        if self._jobs[task]:
            return f"job:{self._jobs[task]}"
        if task == "diagnostic":
            return ""
        if isinstance(self._scheduler, Kubernetes):
            return f"condition:{self._settings.condition}"
        # A reboot resets the GPUs too.
        return "reboot" if repair.remedy != "replace" and self._slurm_can_reboot else "person"

    def find(self, repair: Repair, task: Task) -> Runner:
        (kind, _, where), scheduler = repair.runner.partition(":"), self._scheduler
        key, passed = f"{repair.id}-{task}", variables(self._cluster, repair)
        match kind, scheduler:
            case "command", _:
                return Command(self._settings.state_dir, where, key, self._commands[task], passed)
            case "job", Kubernetes():
                return Job(scheduler.api, where, key, repair.scheduler_name, passed)
            case "condition", Kubernetes():
                return Condition(scheduler, where, repair)
            case "reboot", Slurm():
                return SlurmReboot(scheduler, repair)
        return _Person(repair)
