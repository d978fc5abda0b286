"""Runs, their attempts, and what a failure is put down to.

A run is named by its cluster and `run`, as in allocations and incidents. Each restart or requeue begins
another attempt at the same run. The attempt is what is stored.
"""

import re
from typing import Literal, get_args

from msgspec import Struct

from schemas.clock import MINUTE_MS
from schemas.cluster import WorkloadClass
from schemas.incidents import Blame, GpuRef
from schemas.text import qualified

# With `bindings` only a collector or Prometheus saw the run, and neither knows how a program exits.
RunSource = Literal["kubernetes", "slurm", "bindings"]
# A run that was deleted or cancelled is `stopped`. One that was preempted or ran out of time has `failed`.
Outcome = Literal["running", "succeeded", "failed", "stopped", "unknown"]
FailureCause = Literal[
    "hardware", "driver", "gpu_memory", "host_memory", "preemption", "time_limit", "application", "unknown"
]
FAILURE_CAUSES: tuple[FailureCause, ...] = get_args(FailureCause)
HardwareState = Literal["fine", "faulty", "unknown"]

# A fault counts from this long before an exit to this long after, as in Meta's study of its clusters.
BEFORE_EXIT_MS, AFTER_EXIT_MS = 10 * MINUTE_MS, 5 * MINUTE_MS
# A job whose GPU has broken waits for its collective to time out, which takes up to half an hour by default.
STALLED_MS = 35 * MINUTE_MS

# Exit reasons, as Kubernetes and Slurm spell them.
DELETED, REQUEUED = "Deleted", "REQUEUED"
STOPPED = frozenset({DELETED, "CANCELLED", "REVOKED"})
OUT_OF_MEMORY = frozenset({"OOMKilled", "OUT_OF_MEMORY"})
OUT_OF_TIME = frozenset({"DeadlineExceeded", "TIMEOUT", "DEADLINE"})
PREEMPTED = frozenset(
    {"PreemptionByScheduler", "PreemptionByKubeScheduler", "Preempting", "PREEMPTED", "WorkloadEvicted"}
)
EVICTED = frozenset(
    {"Evicted", "EvictionByEvictionAPI", "TerminationByKubelet", "Terminated", "NodeShutdown", "Shutdown"}
)
NODE_LOST = frozenset({"NodeLost", "DeletionByTaintManager", "DeletionByPodGC", "NODE_FAIL", "BOOT_FAIL"})
# The platform ended these, whatever the program's exit code.
TAKEN_AWAY = OUT_OF_TIME | PREEMPTED | EVICTED | NODE_LOST
SIGKILL_CODE, SIGTERM_CODE = 137, 143
# Our own word for a container whose termination message tells of that.
GPU_OUT_OF_MEMORY = "GpuOutOfMemory"

_OVER_DISK_LIMIT = re.compile(r"(ephemeral|emptydir).*exceed|exceed.*ephemeral", re.IGNORECASE)
_OVER_REQUEST = re.compile(r"was using (\d{1,20})(Ki|Mi|Gi|Ti)?,")
_UNIT_BYTES = {"": 1, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
# A node under pressure names every container that is over its request, even by a few kilobytes.
_TELLING_BYTES = 2**30


def overused(reason: str, detail: str) -> Literal["host memory", "local disk"] | None:
    """What kubelet evicted a pod for using too much of, if that was the pod's own doing."""
    if reason not in EVICTED:
        return None
    if any(int(n) * _UNIT_BYTES[unit] >= _TELLING_BYTES for n, unit in _OVER_REQUEST.findall(detail)):
        return "host memory" if "resource: memory" in detail else "local disk"
    return "local disk" if _OVER_DISK_LIMIT.search(detail) and "was using" not in detail else None


class Exit(Struct, frozen=True, omit_defaults=True):
    at_ms: int
    outcome: Outcome
    reason: str = ""
    # As a shell gives it, where a signal is 128 and its number.
    code: int | None = None
    # What the scheduler said besides. It is never the program's own output.
    detail: str = ""
    # Where it happened, if that is known.
    pod: str = ""
    node: str = ""


class RunGpu(Struct, frozen=True, omit_defaults=True):
    ref: GpuRef
    model: str = ""
    share: float = 1.0


class RunPod(Struct, frozen=True, omit_defaults=True):
    uid: str
    node: str
    exit: Exit | None = None
    # It ran on from the attempt before, in which another rank failed.
    survived: bool = False


class Attempt(Struct, kw_only=True, omit_defaults=True):
    id: str
    cluster: str
    run: str
    source: RunSource
    namespace: str = ""
    workload: str = ""
    team: str = ""
    user: str = ""
    workload_class: WorkloadClass = "unknown"
    # The Kubernetes Job that it belongs to. A Job's retries are runs of their own.
    batch_job: str = ""
    # Of its first node, by which it is priced.
    pool: str = ""
    capacity: str = ""
    other_pools: tuple[str, ...] = ()
    # How often the scheduler had restarted it before, which counts attempts that were never seen.
    restarts: int = 0
    queued_ms: int | None = None
    # When it was given its GPUs, or restarted on them.
    started_ms: int
    # It was under way when it was first seen, so it started no later than that.
    was_under_way: bool = False
    # When the last of it had ended, which may be long after its first rank failed.
    ended_ms: int | None = None
    # The exit that ended it. Of several ranks' exits, it is the one that set off the others.
    exit: Exit | None = None
    # By node. A node has none where no collector saw which GPUs the run had there.
    gpus: dict[str, tuple[RunGpu, ...]] = {}
    # What it asked its scheduler for, by node or pod.
    requested_gpus: dict[str, float] = {}
    pods: dict[str, RunPod] = {}
    # One of its GPUs that was out of memory, or nearly, just before the exit.
    full_gpu: GpuRef | None = None
    # For a requeue with no reason, the job of another partition or QOS that took its place at once.
    displaced_by: str = ""
    # What went unwatched around the exit: empty if nothing did, and None until that is known.
    unwatched: str | None = None
    # Whether the pipeline may still change it, as it may for some minutes after the end.
    is_followed: bool = True

    @property
    def job(self) -> str:
        return qualified(self.namespace, self.workload)

    @property
    def nodes(self) -> list[str]:
        return sorted(self.gpus)

    @property
    def held(self) -> list[RunGpu]:
        return [gpu for node in self.nodes for gpu in self.gpus[node]]

    @property
    def gpu_count(self) -> float:
        """A part of a GPU counts as that part."""
        seen = sum(gpu.share for gpu in self.held)
        return seen if all(self.gpus.values()) else max(seen, sum(self.requested_gpus.values()))

    @property
    def outcome(self) -> Outcome:
        return self.exit.outcome if self.exit and self.ended_ms is not None else "running"


class Sign(Struct, frozen=True, omit_defaults=True):
    """An incident's fault that bears on an exit."""

    incident_id: str
    kind: str
    blame: Blame
    at_ms: int
    summary: str
    node: str = ""
    gpus: tuple[GpuRef, ...] = ()
    # Whether such a fault stops a program.
    is_fatal: bool = False
    # `own` is on the run's GPUs or its node as a whole, and `nearby` on another GPU of its node. `possible`
    # is on a GPU that may have been the run's, and `old` was on its own long before the exit.
    bearing: Literal["own", "possible", "nearby", "old"] = "own"
    # A person has marked its incident as a false positive.
    is_dismissed: bool = False


class Verdict(Struct, frozen=True, omit_defaults=True, kw_only=True):
    # None where nothing shows that the attempt failed.
    cause: FailureCause | None = None
    # False where the cause is only the likeliest, or unknown.
    is_settled: bool = False
    hardware: HardwareState = "unknown"
    # In sentences: why it is this cause, and what is known of the hardware.
    reason: str = ""
    hardware_note: str = ""
    # The nodes and GPUs at fault, for `hardware` and `driver`. The run's others were only caught up in it.
    blamed_nodes: tuple[str, ...] = ()
    blamed_gpus: tuple[GpuRef, ...] = ()
    signs: tuple[Sign, ...] = ()


class StoredAttempt(Struct, frozen=True):
    attempt: Attempt
    # Empty while it runs, and if it succeeded.
    verdict: Verdict
