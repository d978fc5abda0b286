"""Checks Slurm, by reading it once as `collect-cluster --slurm` would."""

import getpass
import os
from collections.abc import Iterator

from collectors.slurm.controller import SlurmError, read_controller
from collectors.slurm.watcher import read_objects, summarize
from schemas.cluster import ClusterNode
from schemas.errors import UserError
from schemas.text import listed
from warpvane.control.repair.settings import RepairSettings
from warpvane.control.repair.slurm import slurm_command, slurm_config
from warpvane.doctor.findings import Finding, failed, ok, warning
from warpvane.doctor.repair import check_repair_commands
from warpvane.doctor.threads import run_async

_CHECK = "controller"


def check_slurm() -> Iterator[Finding]:
    try:
        objects = read_objects(*run_async(read_controller()))
    except (SlurmError, UserError) as error:
        yield failed(_CHECK, str(error), "see that `squeue --json` shows this user everyone's jobs")
        return
    detail = f"Slurm lists {summarize(objects)}"
    if any(isinstance(each, ClusterNode) for each in objects):
        yield ok(_CHECK, detail)
    else:
        yield warning(_CHECK, detail, "give each GPU node its Gres=gpu:N in slurm.conf, or power one up")


def check_slurm_repair(settings: RepairSettings) -> Iterator[Finding]:
    """Slurm has no dry run, so this goes by who we are."""
    try:
        config, user = slurm_config(), getpass.getuser()
        partitions = slurm_command("sinfo", "--all", "--noheader", "--format=%R").split()
        is_admin = os.getuid() == 0 or config.get("SlurmUser", "").endswith(f"({os.getuid()})")
        if not is_admin:
            listing = slurm_command("scontrol", "show", "assoc_mgr", f"users={user}", "flags=users")
            is_admin = "AdminLevel=Administrator" in listing
    except (SlurmError, UserError) as error:
        yield failed("repair", str(error), "see that `scontrol show config` works for this user")
        return
    if is_admin:
        yield ok("repair", f"{user} may drain, reboot and resume nodes")
    else:
        yield failed("repair", f"{user} may not drain nodes", "run as SlurmUser, or as a Slurm administrator")
    if unknown := sorted(set(settings.partitions) - set(partitions)):
        yield failed(
            "repair.partitions", f"Slurm has no partition {listed(unknown)}", "see `sinfo` for their names"
        )
    elif not settings.partitions:
        yield warning(
            "repair.partitions", "no node has opted in", "list the partitions whose nodes may be taken"
        )
    if not settings.remedy_command and config.get("RebootProgram") == "(null)":
        fix = "set repair.remedy_command, or RebootProgram in slurm.conf"
        yield warning("repair.remedy_command", "a drained node will wait for a person", fix)
    yield from check_repair_commands(settings)
