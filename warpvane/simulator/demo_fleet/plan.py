"""The demo's clusters and pools, and the work that is assigned to each GPU."""

from typing import Literal, NamedTuple

from schemas.cluster import WorkloadClass
from warpvane.simulator.hardware import A100, H100, L40S, MIG_KIT, T4, Kit

# What is played through the pipeline before the present. The weeks before that are only in the ledger.
HISTORY_MINUTES = 90
Use = Literal[
    "long_training", "training", "tasks", "notebooks", "service", "sparse_service", "mig", "shared", "free"
]
_CLASSES: dict[Use, WorkloadClass] = {
    "long_training": "training",
    "training": "training",
    "tasks": "batch",
    "notebooks": "interactive",
}


class Planted(NamedTuple):
    """A variant of a fault, and its onset in minutes from the end of the history."""

    kind: str
    variant: str
    minute: float
    # When whoever was paged cordons its node. Otherwise that waits for the reboot.
    cordoned_minute: float | None = None


class Assignment(NamedTuple):
    """Some of a pool's GPUs, with the one kind of work that they get."""

    gpus: int
    use: Use
    name: str = ""
    team: str = ""
    user: str = ""
    priority: int = 0
    first_fault: Planted | None = None
    # Of a GPU that is shared by time.
    sharers: int = 0
    # Of tasks and services: their usual load when busiest, and their share of the card's memory.
    utilization: float = 0.8
    memory: float = 0.898
    # The exit code and reason of its tasks that fail, or of its first job.
    failure: tuple[int, str] | None = None

    @property
    def workload_class(self) -> WorkloadClass:
        return _CLASSES.get(self.use, "inference")

    @property
    def is_numbered(self) -> bool:
        """Whether each run is a workload of its own."""
        return self.use in ("long_training", "training", "notebooks")


class Pool(NamedTuple):
    """Its assignments fill its nodes in order."""

    name: str
    project: str
    kit: Kit
    assignments: tuple[Assignment, ...]
    instance_type: str = ""
    capacity: Literal["on_demand", "reserved"] = "on_demand"
    nodes_per_domain: int = 0
    # How much of the time its jobs had their GPUs, at the start of the past and at its end.
    demand: tuple[float, float] = (0.7, 0.7)

    @property
    def gpus(self) -> int:
        return sum(assignment.gpus for assignment in self.assignments)


class DemoCluster(NamedTuple):
    cluster: str
    scheduler: Literal["kubernetes", "slurm", "none"]
    pools: tuple[Pool, ...]


class MigSlice(NamedTuple):
    profile: str
    state: Literal["empty", "idle", "running", "warm", "contended"]

    @property
    def share(self) -> float:
        return int(self.profile[0]) / 7

    @property
    def memory_share(self) -> float:
        return int(self.profile.partition(".")[2].removesuffix("gb")) / 80

    @property
    def resource(self) -> str:
        return f"nvidia.com/mig-{self.profile}"

    @property
    def assignment(self) -> Assignment:
        return _MIG_OWNERS["idle" if self.state == "idle" else self.profile]


_MIG_OWNERS = {
    "3g.40gb": Assignment(1, "mig", "reranker", "search", priority=500),
    "2g.20gb": Assignment(1, "mig", "transcribe", "speech", priority=500),
    "1g.10gb": Assignment(1, "mig", "embeddings", "search", priority=500),
    "idle": Assignment(1, "mig", "ocr-canary", "vision"),
}
_MIXED, _SEVEN = ("3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"), ("1g.10gb",) * 7
_THIRDS = ("2g.20gb", "2g.20gb", "2g.20gb", "1g.10gb")


def _sliced(profiles: tuple[str, ...], states: str) -> tuple[MigSlice, ...]:
    return tuple(MigSlice(*each) for each in zip(profiles, states.split(), strict=True))  # type: ignore[arg-type]


# For each GPU of the MIG node.
MIG_LAYOUT = (
    _sliced(_MIXED, "running running running empty"),
    _sliced(_MIXED, "warm running idle running"),
    _sliced(_MIXED, "contended empty running running"),
    _sliced(_MIXED, "running warm empty empty"),
    _sliced(_THIRDS, "running running empty idle"),
    _sliced(_THIRDS, "contended running running warm"),
    _sliced(_SEVEN, "running running warm running idle empty empty"),
    _sliced(_SEVEN, "running running empty empty empty empty empty"),
)

_H100, _A100, _L40S = Kit(H100, "gpm"), Kit(A100, "nvml"), Kit(L40S, "nvml")
_LOST_GPU = Planted("xid", "79, off the bus", -7, cordoned_minute=-3)
_HANG = Planted("hang", "odd rank", -64)
_STRAGGLER = Planted("imbalance", "busiest rank, peers sleep", -66)
_FORGOTTEN = Planted("idle_holding", "only loaded", -34)
_LEAK = Planted("memory_leak", "smooth, all ranks", -62)
_HEAT = Planted("throttling", "heat, one rank", -17)
_ECC = Planted("memory_errors", "uncorrectable, Xid 48", -70)
# It opens a few minutes into the present, for those who are watching.
_CRASHES = Planted("crash_loop", "out of memory", -4)

KUBERNETES = DemoCluster(
    "demo-kubernetes",
    "kubernetes",
    (
        Pool(
            "h100-training",
            "foundation",
            _H100,
            (
                Assignment(16, "long_training", "pretrain-70b", "research", priority=1000),
                Assignment(8, "training", "video-diffusion", "vision", priority=100, first_fault=_LOST_GPU),
                Assignment(4, "training", "asr-conformer", "speech", priority=100, first_fault=_HANG),
                Assignment(4, "training", "reward-model", "research", priority=100, first_fault=_STRAGGLER),
            ),
            "dgx-h100",
            "reserved",
            nodes_per_domain=2,
            demand=(0.6, 0.9),
        ),
        Pool(
            "a100-research",
            "foundation",
            _A100,
            (
                Assignment(4, "training", "lora-sweep", "research", first_fault=_FORGOTTEN),
                Assignment(2, "training", "ctr-model", "ads", first_fault=_CRASHES),
                Assignment(1, "notebooks", "notebook", "research"),
                Assignment(1, "notebooks", "notebook", "vision"),
                Assignment(4, "training", "segmenter", "vision", first_fault=_LEAK),
                Assignment(
                    1,
                    "tasks",
                    "eval-checkpoints",
                    "research",
                    utilization=0.9,
                    memory=0.6,
                    failure=(137, "OOMKilled"),
                ),
                Assignment(1, "tasks", "index-builder", "search", utilization=0.26, memory=0.18),
                Assignment(2, "free"),
                Assignment(2, "training", "query-rewriter", "search", failure=(143, "PreemptionByScheduler")),
                Assignment(6, "free"),
            ),
            "p4de.24xlarge",
            demand=(0.4, 0.8),
        ),
        Pool(
            "l40s-serving",
            "products",
            _L40S,
            (
                Assignment(8, "service", "chat-assistant", "platform", priority=2000),
                Assignment(
                    4, "service", "image-search", "vision", priority=2000, utilization=0.7, memory=0.4
                ),
                Assignment(3, "service", "ad-ranker", "ads", priority=2000, utilization=0.65, memory=0.3),
                Assignment(1, "sparse_service", "chat-staging", "platform", utilization=0.35),
            ),
            "g6e.12xlarge",
        ),
        Pool("h100-mig", "products", MIG_KIT, (Assignment(8, "mig"),), "p5.48xlarge"),
        Pool(
            "t4-shared",
            "products",
            Kit(T4, "nvml"),
            (
                Assignment(1, "shared", "thumbnails", "vision", sharers=4),
                Assignment(2, "shared", "moderation", "platform", sharers=3),
                Assignment(2, "shared", "text-to-speech", "speech", sharers=2),
                Assignment(1, "shared", "thumbnails", "vision", sharers=1),
                Assignment(2, "free"),
            ),
            "g4dn.12xlarge",
        ),
    ),
)
SLURM = DemoCluster(
    "demo-slurm",
    "slurm",
    (
        Pool(
            "hopper",
            "science",
            _H100,
            (
                Assignment(8, "training", "protein-fold", "biology", "u2041", first_fault=_HEAT),
                Assignment(8, "long_training", "weather-model", "climate", "u2177"),
            ),
            nodes_per_domain=2,
            demand=(0.75, 0.75),
        ),
        Pool(
            "ampere",
            "science",
            _A100,
            (
                Assignment(8, "training", "molecule-gen", "biology", "u2093", first_fault=_ECC),
                Assignment(4, "training", "downscaling", "climate", "u2210"),
                Assignment(4, "free"),
            ),
            demand=(0.6, 0.5),
        ),
    ),
)
SERVERS = DemoCluster(
    "demo-servers",
    "none",
    (
        Pool(
            "lab",
            "science",
            _L40S,
            (
                Assignment(2, "training", "finetune", user="u3012"),
                Assignment(2, "free"),
                Assignment(2, "service", "vllm", user="u3044"),
                Assignment(2, "free"),
            ),
            demand=(0.5, 0.5),
        ),
    ),
)
DEMO_CLUSTERS = KUBERNETES, SLURM, SERVERS
