"""Work that never starts, although GPUs that would do for it are free."""

from collections.abc import Iterator
from functools import partial

from schemas.cluster import Constraints, Pod, Requirement
from warpvane.simulator.faults.case import Case, Variant, variant
from warpvane.simulator.kubernetes import POOL_LABEL
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads import training
from warpvane.simulator.world import on_kubernetes

_REASONS = {
    "fragmentation": "2 Insufficient {resource}",
    "CPU taken": "2 Insufficient cpu",
    "misspelt selector": "2 node(s) didn't match Pod's node affinity/selector",
}


def _stuck(how: str, case: Case) -> Script:
    """Each of two nodes is half taken by a healthy job."""
    group, lasts_s, kubernetes = case.group, case.group.minutes(50, 70), case.world.kubernetes
    size, pool = group.kit.model.per_node, group.nodes[0].pool
    runs: list[Run] = []
    for node in group.nodes:
        recipe = training.draw_recipe(half := group.part(node.slots[: size // 2]))
        runs.append(run := training.new_run(half, recipe).start())
        run.spawn(training.train(run, recipe))
    yield from case.wait(lasts_s)
    workload = group.workload("sweep", "batch", f"can't start: {how}")
    wanted = Requirement(POOL_LABEL, "In", (pool.replace("-", "_") if how == "misspelt selector" else pool,))
    pods = [
        Pod(
            name=(name := f"{workload.name}-{number}"),
            namespace=workload.team,
            uid=name,
            state="waiting",
            workload=workload.name,
            run=name,
            team=workload.team,
            created_ms=case.world.tick_ms,
            requests={group.kit.vendor.resource: size if how == "fragmentation" else 1},
            reason=_REASONS[how].replace("{resource}", group.kit.vendor.resource),
            constraints=Constraints(((wanted,),)),
        )
        for number in range(case.rng.randint(1, 40))
    ]
    keys = [kubernetes.put(pod) for pod in pods]
    case.begin(workload, len(pods), "pods")
    yield lasts_s
    for key in keys:
        kubernetes.remove(key)
    case.end()
    for run in runs:
        run.end()


def variants() -> Iterator[Variant]:
    for how in _REASONS:
        yield variant(
            "queue_stalled",
            how,
            partial(_stuck, how),
            least_hours=2,
            nodes=(2,),
            needs=on_kubernetes,
            own_pool=True,
        )
