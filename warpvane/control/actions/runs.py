"""Commands for work outside Kubernetes: a Slurm job, or a program on a plain server. Warpvane runs none."""

import re
import shlex

from warpvane.control.actions.errors import UnsupportedError
from warpvane.control.actions.events_and_logs import DEFAULT_LINES

# As the collector names a job, an array's task or its waiting tasks, or a heterogeneous job's component.
_SLURM_RUN = re.compile(
    r"slurm/(?:(?P<number>[0-9]{1,20})|(?P<task>[0-9]{1,20}_[0-9]{1,10})|(?P<array>[0-9]{1,20})_\*"
    r"|(?P<leader>[0-9]{1,20})\+[0-9]{1,10}|(?P<sluid>s[0-9A-Z]{13}))"
)
# The node, the process, and its start in seconds since boot. With ten digits there, it is the date at
# which a GPU was found in use by nobody known, and the number before it is that GPU's.
_PLAIN_RUN = re.compile(r"([A-Za-z0-9][\w.-]*)/([1-9][0-9]{0,9})@([0-9]{1,9})")
_TICKS_PER_S = 100

# Each action's sentence and command. `{}` stands for the job.
_SLURM = {
    "events": ("Shows the state and times of {}.", "scontrol show job {}"),
    "logs": ("Shows the end of the output of {}, if it is a batch job.", "scontrol show job {}"),
    "cancel": ("Ends {}, and what isn't saved is lost.", "scancel {}"),
    "hold": ("Stops {} and holds it in the queue. What isn't saved is lost.", "scontrol requeuehold {}"),
    "release": ("Lets {} be scheduled again.", "scontrol release {}"),
    "rerun": ("Stops {}, and queues it to run from the start.", "scontrol requeue {}"),
    "priority": (
        "Sets the priority that {} has if it is queued again.",
        "scontrol update JobId={} Priority=PRIORITY",
    ),
}
_WHILE_WAITING = {
    "events": _SLURM["events"],
    "cancel": ("Takes {} out of the queue.", "scancel --state=PENDING {}"),
    "hold": ("Keeps {} from starting.", "scontrol hold {}"),
    "release": _SLURM["release"],
    "priority": ("Sets the priority of {}.", _SLURM["priority"][1]),
}
_ONCE_ENDED = {
    "events": _SLURM["events"],
    "logs": _SLURM["logs"],
    "rerun": ("Queues {} to run from the start.", _SLURM["rerun"][1]),
}
# A heterogeneous job lists a file for each component, and its script writes to the first.
_TAIL_OF_OUTPUT = rf"sed -n 's/^ *StdOut=//p' | head -n 1 | xargs -r -d '\n' tail -n {DEFAULT_LINES} --"


def for_run(run: str, action: str, state: str = "running") -> tuple[str, str]:
    """The action's sentence and its command."""
    if found := _SLURM_RUN.fullmatch(run):
        return _for_slurm(found, action, state)
    if action == "cancel" and (found := _PLAIN_RUN.fullmatch(run)):
        return _end_process(found[1], found[2], int(found[3]))
    raise UnsupportedError("no scheduler that Warpvane knows has this work")


def _for_slurm(run: re.Match[str], action: str, state: str) -> tuple[str, str]:
    if action not in _SLURM:
        raise UnsupportedError("a Slurm job is ended by cancelling it")
    possible = {"waiting": _WHILE_WAITING, "finished": _ONCE_ENDED}.get(state, _SLURM)
    if action not in possible:
        raise UnsupportedError("it has ended" if state == "finished" else "it hasn't started")
    effect, command = possible[action]
    if number := run["number"]:
        # A collector that couldn't ask Slurm knows only this number. If the job is an array's last task,
        # Slurm would take the number for the whole array.
        own_id = f"squeue -h -j {number} -o '%A %i' | awk -F '[ +]' '$1 == {number} {{print $2}}'"
        job, command = f"Slurm job {number}", f"{own_id} | xargs -I ID {command.format('ID')}"
    elif leader := run["leader"]:
        # Slurm requeues these only whole, and ends them all with the first component.
        job, command = f"the whole of heterogeneous Slurm job {leader}", command.format(leader)
    elif array := run["array"]:
        if state != "waiting":
            raise UnsupportedError("none of the array's tasks waits any more")
        job, command = f"the waiting tasks of Slurm array {array}", command.format(array)
    elif task := run["task"]:
        job, command = f"only task {task} of its Slurm array", command.format(task)
    else:
        job, command = f"Slurm job {run['sluid']}", command.format(run["sluid"])
    return effect.format(job), f"{command} | {_TAIL_OF_OUTPUT}" if action == "logs" else command


def _end_process(node: str, pid: str, started_s: int) -> tuple[str, str]:
    """Checks the start time too, since the PID may have been reused by another program."""
    started = f'$(sed "s/.*) //" /proc/{pid}/stat | cut -d " " -f 20)'
    first, last = (started_s * _TICKS_PER_S + half * _TICKS_PER_S // 2 for half in (-1, 1))
    script = (
        f"t={started}; if [ ${{t:--99}} -ge {first} ] && [ $t -le {last} ]; then kill {pid};"
        f" else echo That process has ended.; false; fi"
    )
    effect = f"Asks process {pid} on {node} to end, if it still runs; other processes of its run may go on."
    return effect, shlex.join(["ssh", node, script])
