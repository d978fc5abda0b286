"""Which nodes `repair` may take, who repairs and checks them, and how long each step may last."""

import re
from typing import Annotated

from msgspec import Meta, Struct

_DAY_S = 86_400
_Timeout = Annotated[int, Meta(ge=60, le=7 * _DAY_S)]
_KUBELETS_CONDITIONS = ("Ready", "MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable")


class RepairSettings(Struct, frozen=True):
    account: str = "system:serviceaccount:warpvane:warpvane-repair"
    """The only Kubernetes user that may `--apply`."""
    partitions: tuple[str, ...] = ()
    """The Slurm partitions whose nodes may be taken. Kubernetes nodes opt in with a label."""
    autopilot: bool = False
    """Whether to take nodes of GKE Autopilot, which recreates a node that stays cordoned."""
    out_pct: Annotated[int, Meta(ge=0, le=50)] = 10
    """The share of a pool that may be out of service for any reason. One node always may."""
    fresh_s: Annotated[int, Meta(ge=30, le=600)] = 180
    """The oldest readings that count."""
    wait_s: Annotated[int, Meta(ge=0, le=_DAY_S)] = 120
    """How long a fault is known before its node is taken, in case it shows on many nodes."""
    drain_s: Annotated[int, Meta(ge=0, le=30 * _DAY_S)] = 14_400
    """How long work on sound GPUs has to finish."""
    remedy_command: tuple[str, ...] = ()
    """The program that carries out a remedy, and its arguments. It gets no `WARPVANE_*` or `PG*` variable."""
    remedy_job: str = ""
    """Or else the CronJob, as `namespace/name`, from which a Job is made for it."""
    condition: str = "WarpvaneRepairNeeded=True"
    """With neither, the Node condition that asks a repairer for the remedy. Its reason is `Reset`, `Reboot`
    or `Replace`. For medik8s, list it under `unhealthyConditions`."""
    remedy_s: _Timeout = 3_600
    """How long a remedy may take."""
    check_s: _Timeout = 1_800
    """How long after the remedy every GPU must be back."""
    clean_s: Annotated[int, Meta(ge=60, le=_DAY_S)] = 600
    """How long they must then stay free of faults."""
    diagnostic_command: tuple[str, ...] = ()
    """The program that must then succeed, and its arguments."""
    diagnostic_job: str = ""
    """Or else the CronJob, as `namespace/name`, whose Job must."""
    diagnostic_s: _Timeout = 3_600
    """How long the diagnostic may take."""
    repeat_s: Annotated[int, Meta(ge=3_600, le=30 * _DAY_S)] = 7 * _DAY_S
    """A node that has the same fault again within this time is kept out."""
    state_dir: str = "~/.local/state/warpvane/repair"
    """Where commands' output and outcomes are kept. It must outlast a restart."""

    def __post_init__(self) -> None:
        for task in ("remedy", "diagnostic"):
            if job := getattr(self, f"{task}_job"):
                if getattr(self, f"{task}_command"):
                    raise ValueError(f"set {task}_command or {task}_job, and not both")
                if not re.fullmatch(r"[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9.-]*", job):
                    raise ValueError(
                        f"{task}_job must be a CronJob's namespace and name, as in repairs/{task}"
                    )
        if not re.fullmatch(r"[A-Za-z][\w./-]*=(True|False)", self.condition):
            raise ValueError("condition must be a type and its bad status, as in WarpvaneRepairNeeded=True")
        if self.condition.partition("=")[0] in _KUBELETS_CONDITIONS:
            raise ValueError("condition can't be one that Kubernetes itself writes")
