"""What really happened in a simulated fleet."""

from msgspec import Struct

# A node's name and the GPU's index on it.
GpuName = tuple[str, int]


class Fault(Struct, kw_only=True):
    """One cause, which deserves one alert. `gpus` and `nodes` are all that it touches, culprit or not."""

    kind: str
    variant: str
    # Every kind under which this cause may rightly surface.
    accepted: tuple[str, ...]
    size: float | None = None
    unit: str = ""
    onset_ms: int
    end_ms: int
    workload: str = ""
    nodes: tuple[str, ...]
    gpus: tuple[GpuName, ...]
    # Both are empty where the whole workload is at fault.
    culprit_gpus: tuple[GpuName, ...] = ()
    culprit_nodes: tuple[str, ...] = ()
    # The GPU model and the source of its metrics.
    hardware: str = ""


class Undecidable(Struct, kw_only=True):
    """A time in which an incident of this kind would be neither right nor wrong."""

    kind: str
    why: str
    from_ms: int
    until_ms: int
    workload: str
    gpus: tuple[GpuName, ...]


class GpuTime(Struct):
    held_s: float = 0
    # Without what was lost to a fault's slower pace, or done again after a failure.
    useful_s: float = 0


class Truth(Struct):
    faults: list[Fault] = []
    undecidable: list[Undecidable] = []
    # What each workload is, and what is special about a node, by name.
    about: dict[str, str] = {}
    sampled_gpu_s: float = 0
    # By workload.
    gpu_time: dict[str, GpuTime] = {}

    @property
    def goodput(self) -> float:
        times = self.gpu_time.values()
        return sum(each.useful_s for each in times) / sum(each.held_s for each in times)

    @property
    def healthy_gpu_days(self) -> float:
        faulty_gpu_s = sum(len(each.gpus) * (each.end_ms - each.onset_ms) / 1000 for each in self.faults)
        return max(self.sampled_gpu_s - faulty_gpu_s, 0) / 86_400
