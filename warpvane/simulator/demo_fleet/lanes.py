"""A group of GPUs whose work has a name, an owner and a pool."""

from dataclasses import dataclass

from msgspec.structs import replace

from schemas.cluster import Constraints, Pod, Requirement, WorkloadClass
from schemas.events import Binding
from warpvane.simulator.demo_fleet.plan import Pool, Seat, Site
from warpvane.simulator.kubernetes import POOL_LABEL
from warpvane.simulator.timeline import HOUR_S
from warpvane.simulator.world import Lane, Workload

_CPUS_PER_GPU, _MEMORY_BYTES_PER_GPU = 12, 96 * 2**30
# Of the host's CPU and memory that come with a GPU, the part that a pod asks for.
_ASKED_SHARE = 0.75


def host_resources(gpus: float) -> dict[str, float]:
    return {"cpu": round(gpus * _CPUS_PER_GPU, 1), "memory": round(gpus * _MEMORY_BYTES_PER_GPU)}


def in_pool(name: str) -> Constraints:
    return Constraints(((Requirement(POOL_LABEL, "In", (name,)),),))


def owner_names(site: Site, seat: Seat, name: str) -> tuple[str, str]:
    """The namespace and the workload, as a collector there would give them."""
    if site.scheduler == "none":
        return seat.user, name
    return seat.team, f"{seat.user}/{name}" if site.scheduler == "slurm" else name


@dataclass
class SeatLane(Lane):
    finished_pods_stay_s = 1.5 * HOUR_S

    site: Site
    pool: Pool
    seat: Seat

    def workload(self, stem: str, workload_class: WorkloadClass, about: str) -> Workload:
        seat = self.seat
        name = f"{seat.name}-{next(self.world.numbers)}" if seat.is_numbered else seat.name
        return Workload(name, seat.team, workload_class if seat.is_numbered else seat.workload_class)

    def own_pod(self, pod: Pod) -> Pod:
        # A slice asks for as little as the smallest one would.
        gpus = sum(pod.requests.values()) / (7 if self.seat.use in ("mig", "shared") else 1)
        return replace(
            pod,
            priority=self.seat.priority,
            requests=pod.requests | host_resources(_ASKED_SHARE * gpus),
            constraints=in_pool(self.pool.name) if pod.state == "waiting" else Constraints(),
        )

    def own_binding(self, binding: Binding) -> Binding:
        namespace, workload = owner_names(self.site, self.seat, binding.workload)
        run = (
            binding.run
            if self.site.scheduler == "slurm"
            else binding.run.replace("slurm", self.nodes[0].name)
        )
        return replace(binding, run=run, workload=workload, namespace=namespace, user=self.seat.user)
