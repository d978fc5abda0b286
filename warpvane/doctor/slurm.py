"""Checks Slurm, by reading it once as `collect-cluster --slurm` would."""

from collections.abc import Iterator

from collectors.slurm.controller import SlurmError, read_controller
from collectors.slurm.watcher import read_objects, summarize
from schemas.cluster import ClusterNode
from schemas.errors import UserError
from warpvane.doctor.findings import Finding, failed, ok, warning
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
