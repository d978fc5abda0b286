"""A real Slurm controller and two nodes. They ask for no login, so they get a network of their own."""

import os
import shutil
import signal
import stat
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.requirements import missing
from tests.support.services import Server, scratch_folder, wait_for

_CLIENTS = "sbatch", "scancel", "scontrol", "sinfo", "squeue"
_NODES = "gpu-1", "gpu-2"
_CONFIG = """ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
RequeueExit=7
MessageTimeout=4
RebootProgram=/bin/true
NodeName=gpu-[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7002] CPUs=16 Gres=gpu:h100:4
PartitionName=train Nodes=ALL Default=YES State=UP
"""
# Without a second address, Slurm can't resolve even 127.0.0.1.
_NETWORK = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec sleep infinity"


class Slurm:
    def __init__(self, folder, controller, nodes):
        self.controller, self._nodes = controller, nodes
        self.folder, self.path = folder, f"{folder / 'bin'}:{os.environ['PATH']}"

    def paste(self, command):
        environment = os.environ | {"PATH": self.path}
        return subprocess.run(
            ["sh", "-c", command],
            env=environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )

    def submit(self, options="", script="echo job $SLURM_JOB_ID; exec sleep 600"):
        """By default a job prints the number that its cgroup would have, and then waits."""
        done = self.paste(f"sbatch --parsable {options} --wrap '{script}'")
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def reboot(self, node):
        self._nodes[node].stop()
        self._nodes[node].start()

    def cancel_all(self):
        self.paste("scancel --partition=train")
        wait_for(lambda: not self.paste("squeue --noheader").stdout, "the jobs to end")

    def running(self):
        """The number of each job, by its id as Slurm shows it."""
        listed = self.paste("squeue --noheader --states=RUNNING --format='%i %A'").stdout
        return dict(map(str.split, listed.splitlines()))


@contextmanager
def slurm_cluster(more_config=""):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "ip", *_CLIENTS))):
        missing("Slurm (slurmctld, slurmd and slurm-client) and iproute2")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        missing("root, to give Slurm a network of its own")
    with scratch_folder() as folder, ExitStack() as stack:
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder) + more_config)
        (folder / "bin").mkdir()
        # Slurm hands out any character device as a GPU.
        for index in range(4):
            os.mknod(folder / f"nvidia{index}", stat.S_IFCHR, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/nvidia[0-3]\n")

        def start(name, ready, *command):
            (folder / name).mkdir()
            server = Server(command, folder / name, lambda server: ready in server.log(), signal.SIGKILL)
            stack.callback(server.stop)
            return server

        network = start("network", "ready", "unshare", "--net", "sh", "-c", _NETWORK)
        inside = ["nsenter", f"--target={network.pid}", "--net", "env", f"SLURM_CONF={folder}/slurm.conf"]
        for name in _CLIENTS:
            (folder / "bin" / name).write_text(
                f'#!/bin/sh\nexec {" ".join(inside)} {shutil.which(name)} "$@"\n'
            )
            (folder / "bin" / name).chmod(0o755)
        controller = start("controller", "Running as primary controller", *inside, "slurmctld", "-D")
        # With -b, a daemon that starts again says that its node has rebooted.
        nodes = {
            node: start(node, "started on", *inside, "slurmd", "-D", "-b", "-N", node) for node in _NODES
        }
        slurm = Slurm(folder, controller, nodes)
        try:
            yield slurm
        finally:
            # A job's processes would outlive its node's daemon.
            slurm.cancel_all()
