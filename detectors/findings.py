"""What a detector returns. The pipeline turns these into incidents."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from detectors.arrays.columns import Ints
from detectors.cluster import Allocation, slurm_job_of
from detectors.settings import Profile
from schemas.cluster import WorkloadClass
from schemas.incidents import Blame, GpuRef, Resolution, Series, Severity, XidTally

# A fault across thousands of GPUs must still fit in one message.
MAX_GPUS_LISTED, MAX_FAULTS = 512, 256


@dataclass(frozen=True)
class Explanation:
    summary: str
    action: str
    blame: Blame
    # What the readings were compared with.
    reference: str
    cause: str | None = None
    facts: dict[str, float] = field(default_factory=dict)
    evidence: Sequence[Series] = ()
    # Set where the detector can see further back than its first suspicion.
    started_ms: int | None = None
    # The slots to blame, where those aren't the suspects. Empty where the data can't say which.
    culprits: Ints | None = None
    # Whether the runs on the suspects are stopped or slowed as a whole.
    blocks_job: bool = False


class Owner(NamedTuple):
    run: str | None = None
    workload: str | None = None
    namespace: str | None = None
    team: str | None = None
    user: str | None = None
    workload_class: WorkloadClass = "unknown"
    # Those that the detector knows of. The pipeline adds the rest of the run's.
    pods: tuple[str, ...] = ()
    slurm_job: str | None = None


def owner_of(allocation: Allocation | None) -> Owner | None:
    return allocation and Owner(
        run=allocation.run,
        workload=allocation.workload or None,
        namespace=allocation.namespace or None,
        team=allocation.team or None,
        user=allocation.user or None,
        workload_class=allocation.workload_class,
        pods=(allocation.pod,) if allocation.pod else (),
        slurm_job=slurm_job_of(allocation.run),
    )


class GpuFault(NamedTuple):
    """What is wrong with one GPU, or with its node as a whole where `gpu` is None."""

    node: str
    gpu: GpuRef | None
    severity: Severity
    explanation: Explanation
    started_ms: int
    owner: Owner | None = None
    # Whether people must be notified again, even if the cause is unchanged.
    is_news: bool = False


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A plain finding only updates an open incident's figures. `Firing` and `Cleared` change its state."""

    subject: str
    # By GPU model: what was lost since the last finding, and how fast. None leaves the rate as it is.
    lost_gpu_hours: Mapping[str, float] = field(default_factory=dict)
    losing_gpus: Mapping[str, float] | None = None
    # The GPUs that are healthy again. None stands for the node as a whole.
    recovered: Sequence[GpuRef | None] = ()


@dataclass(frozen=True, kw_only=True)
class Firing(Finding):
    """The subject is in trouble. Whatever is None here stays as the incident has it."""

    explanation: Explanation
    severity: Severity
    profile: Profile
    started_ms: int
    # The trouble's latest sign, where that isn't this moment.
    seen_ms: int | None = None
    # False where the trouble may be easing. Then a muted incident or a symptom doesn't become an alert.
    is_present: bool = True
    nodes: Sequence[str] | None = None
    gpus: Sequence[GpuRef] | None = None
    # Whether `nodes` and `gpus` join the nodes and GPUs that the incident has named so far.
    accumulates: bool = False
    faults: Sequence[GpuFault] = ()
    owner: Owner | None = None
    blocked_gpus: int | None = None
    coverage: Mapping[str, float] = field(default_factory=dict)
    xids: tuple[XidTally, ...] = ()
    boot_id: str | None = None
    # Where the detector knows the vendor better than the node's inventory does.
    first_command: str | None = None
    # From a rule that outranks the severity in the detector's settings.
    set_severity: Severity | None = None
    # Tells apart incidents that open on one subject in the same millisecond.
    salt: int = 0


@dataclass(frozen=True, kw_only=True)
class Cleared(Finding):
    """The trouble is over. Only what has `recovered` can come back as the same incident."""

    resolution: Resolution
    at_ms: int | None = None


def by_model(models: Iterable[str], each: float = 1) -> dict[str, float]:
    """
    >>> by_model(["H100", "H100", "L4"], 0.5)
    {'H100': 1.0, 'L4': 0.5}
    """
    return {model: float(count * each) for model, count in Counter(models).items()}
