"""Finds a process's owner: a pod or a Slurm job by its cgroup, and otherwise its user."""

import os
import pwd
import re
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from collectors.host import read_text
from schemas.events import Binding, Process
from schemas.text import clean_name

# Not anchored, since a path seen from another cgroup namespace starts with `..`.
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})\b")
# From Slurm 26.05, a job's folder is named by its SLUID.
_SLURM = re.compile(r"/slurm[^/]*/uid_\d+/job_(\d+)|slurmstepd\.scope/(?:job_(\d+)|(s[0-9A-Z]{13}))")
# They keep the driver warm or watch it, and are nobody's work. The kernel cuts names at 15 characters.
_DAEMONS = (
    "nvidia-persiste",
    "nvidia-cuda-mps",
    "nv-hostengine",
    "nv-fabricmanage",
    "dcgm-exporter",
    "Xorg",
    "gnome-",
)
# Children of these have nothing in common but their parent.
_LAUNCHERS = re.compile(
    r"(ba|z|da|k|c|tc|fi)?sh|systemd|init|tmux.*|screen|sshd.*|cron|containerd-shim|conmon|jupyter.*"
)
_RANKS_START_WITHIN_S = 60
_SQUEUE_TIMEOUT_S = 3
_SQUEUE_ROW = re.compile(r"(\w+)\|(\w+(?:\+\d+)?)\|([^|]*)\|([^|]*)\|(.*)")


class Owner(NamedTuple):
    """`binding` has no GPUs, and is None for a daemon."""

    program: str
    binding: Binding | None
    started_s: float
    family: frozenset[int]
    # The process has exited, though a GPU that no longer answers was last seen running it.
    ended: bool = False


class ProcessOwners:
    """Remembers each process while it is on a GPU, and one poll longer, for the Xid of its crash."""

    def __init__(self, node: str, proc_dir: Path) -> None:
        self._node = node
        self._proc_dir = proc_dir
        self._owners: dict[int, Owner] = {}
        self._previous: dict[int, Owner] = {}
        self._jobs: dict[str, Binding] = {}

    def update(self, pids: Collection[int], slurm_jobs: Collection[str]) -> None:
        self._previous, self._owners = (
            self._owners,
            {pid: self._checked(pid, self._owners[pid]) for pid in pids if pid in self._owners},
        )
        for pid in sorted(set(pids) - self._owners.keys()):
            if owner := self._look_up(pid, ask_slurm=True):
                self._owners[pid] = owner
        runs = {owner.binding.run for owner in self._owners.values() if owner.binding}
        self._jobs = {
            job: binding for job, binding in self._jobs.items() if binding.run in runs or job in slurm_jobs
        }

    def _checked(self, pid: int, owner: Owner) -> Owner:
        stat = self._stat(pid)
        return owner if stat and stat[2] == owner.started_s else owner._replace(ended=True)

    def get(self, pid: int) -> Owner | None:
        return self._owners.get(pid) or self._previous.get(pid)

    def have_ended(self, processes: Collection[Process]) -> bool:
        return bool(processes) and all((owner := self.get(each.pid)) and owner.ended for each in processes)

    def binding_of(self, pid: int) -> Binding | None:
        """Never blocks. A job that faults as it starts has not been seen on a GPU yet."""
        owner = self.get(pid) or self._look_up(pid, ask_slurm=False)
        return owner.binding if owner else None

    def _stat(self, pid: int) -> tuple[str, int, float] | None:
        """Name, parent and start time. The name may hold anything, brackets included."""
        match = re.fullmatch(
            r"(?s)\d+ \((.*)\) \S (\d+)(?: \S+){17} (\d+).*", read_text(self._proc_dir, f"{pid}/stat")
        )
        return (
            (clean_name(match[1]), int(match[2]), int(match[3]) / os.sysconf("SC_CLK_TCK")) if match else None
        )

    def _look_up(self, pid: int, ask_slurm: bool) -> Owner | None:
        if not (stat := self._stat(pid)):
            return None
        program, parent, started_s = stat
        parent_stat = self._stat(parent)
        family = frozenset(
            [pid, parent] if parent_stat and not _LAUNCHERS.fullmatch(parent_stat[0]) else [pid]
        )
        cgroup = read_text(self._proc_dir, f"{pid}/cgroup")
        binding = None
        if program.startswith(_DAEMONS):
            pass
        elif pods := _POD.findall(cgroup):
            uid = pods[-1].replace("_", "-")
            binding = Binding(uid, (), program, pod_uid=uid)
        elif job := _SLURM.search(cgroup):
            job_id, user = job[1] or job[2] or job[3], self._user(pid)
            if ask_slurm:
                binding = self.slurm_job(job_id, user, program)
            else:
                binding = self._jobs.get(job_id) or job_binding(job_id, "", user, program)
        else:
            binding = self._plain(pid, program, started_s, family)
        return Owner(program, binding, started_s, family)

    def _user(self, pid: int) -> str:
        match = re.search(r"(?m)^Uid:\s*(\d+)", read_text(self._proc_dir, f"{pid}/status"))
        try:
            return pwd.getpwuid(int(match[1])).pw_name if match else ""
        except KeyError:
            return f"uid-{match[1]}" if match else ""

    def _plain(self, pid: int, program: str, started_s: float, family: frozenset[int]) -> Binding:
        """Outside any pod or job, related processes that start together are ranks of one run."""
        user = self._user(pid)
        for other in list(self._owners.values()):
            kin = other.family & family and abs(other.started_s - started_s) <= _RANKS_START_WITHIN_S
            if kin and other.binding and other.binding.namespace == user:
                return other.binding
        return Binding(f"{self._node}/{pid}@{started_s:.0f}", (), program, user, user=user)

    def slurm_job(self, job: str, user: str = "", program: str = "") -> Binding:
        """Asks Slurm once a job. Where it can't be asked, the program stands in for the job's name."""
        if job not in self._jobs:
            self._jobs[job] = _ask_slurm(job) or job_binding(job, "", user, program or job)
        return self._jobs[job]


def job_binding(job: str, account: str, user: str, name: str) -> Binding:
    return Binding(f"slurm/{job}", (), f"{user}/{name}" if user else name, account, account, user=user)


def _ask_slurm(job: str) -> Binding | None:
    """A cgroup has only a number. An array's task goes by an id such as 36_3, and a component by 40+1."""
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A|%i|%a|%u|%j"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_SQUEUE_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    for line in done.stdout.splitlines():
        # An array's last task has the array's own number, for which Slurm lists every task.
        if (row := _SQUEUE_ROW.fullmatch(line)) and (row[1] == job or not job.isdecimal()):
            own_id, account, user, name = map(clean_name, row.groups()[1:])
            return job_binding(
                job if own_id == row[1] else own_id, "" if account == "(null)" else account, user, name
            )
    return None
