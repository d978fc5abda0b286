"""A group of GPUs whose work has a name, an owner and a pool."""

from dataclasses import dataclass

from msgspec.structs import replace

from schemas.cluster import Constraints, Pod, Requirement, WorkloadClass
from schemas.events import Binding
from warpvane.simulator.demo_fleet.plan import Assignment, DemoCluster, Pool
from warpvane.simulator.kubernetes import POOL_LABEL
from warpvane.simulator.timeline import HOUR_S
from warpvane.simulator.world import GpuGroup, Workload

_CPUS_PER_GPU, _MEMORY_BYTES_PER_GPU = 12, 96 * 2**30
# Of the host's CPU and memory that come with a GPU, the part that a pod asks for.
_ASKED_SHARE = 0.75


def host_resources(gpus: float) -> dict[str, float]:
    return {"cpu": round(gpus * _CPUS_PER_GPU, 1), "memory": round(gpus * _MEMORY_BYTES_PER_GPU)}


def in_pool(name: str) -> Constraints:
    return Constraints(((Requirement(POOL_LABEL, "In", (name,)),),))


def owner_names(demo: DemoCluster, assignment: Assignment, name: str) -> tuple[str, str]:
    """The namespace and the workload, as a collector there would give them."""
    if demo.scheduler == "none":
        return assignment.user, name
    return assignment.team, f"{assignment.user}/{name}" if demo.scheduler == "slurm" else name


@dataclass
class AssignedGroup(GpuGroup):
    finished_pods_stay_s = 1.5 * HOUR_S

    demo: DemoCluster
    pool: Pool
    assignment: Assignment

    def workload(self, stem: str, workload_class: WorkloadClass, about: str) -> Workload:
        assignment = self.assignment
        name = f"{assignment.name}-{next(self.world.numbers)}" if assignment.is_numbered else assignment.name
        return Workload(
            name, assignment.team, workload_class if assignment.is_numbered else assignment.workload_class
        )

    def own_pod(self, pod: Pod) -> Pod:
        # A slice asks for as little as the smallest one would.
        gpus = sum(pod.requests.values()) / (7 if self.assignment.use in ("mig", "shared") else 1)
        return replace(
            pod,
            priority=self.assignment.priority,
            requests=pod.requests | host_resources(_ASKED_SHARE * gpus),
            constraints=in_pool(self.pool.name) if pod.state == "waiting" else Constraints(),
        )

    def own_binding(self, binding: Binding) -> Binding:
        namespace, workload = owner_names(self.demo, self.assignment, binding.workload)
        run = (
            binding.run
            if self.demo.scheduler == "slurm"
            else binding.run.replace("slurm", self.nodes[0].name)
        )
        return replace(binding, run=run, workload=workload, namespace=namespace, user=self.assignment.user)
