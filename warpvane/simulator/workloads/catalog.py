"""The healthy stories, each with how often it is told."""

from functools import partial

from warpvane.simulator.hardware import MIG_KIT, T4, Kit
from warpvane.simulator.workloads import batch, jobs, serving, sharing
from warpvane.simulator.world import Story, has_nvlink, on_kubernetes

_SMALL_KERNEL = partial(batch.odd_program, batch.SMALL_KERNEL, "a small kernel, at 100% and idle power")
_LINK_BENCHMARK = partial(batch.odd_program, batch.LINK_BENCHMARK, "a communication benchmark")

HEALTHY = (
    (Story("training over nodes", jobs.jobs, nodes=(2, 2, 4), suits=has_nvlink), 2),
    (Story("training on a node", jobs.jobs), 5),
    (Story("small training", jobs.jobs, gpus=(1, 1, 2, 4, 4)), 10),
    (Story("service", serving.steady_service, gpus=(1, 2, 4)), 5),
    (Story("autoscaled service", serving.autoscaled_service), 1),
    (Story("sparse service", serving.sparse_service, gpus=(1,), needs=lambda spec: spec.classes), 6),
    (Story("recurring job", batch.recurring_job, gpus=(1, 2, 4)), 3),
    (Story("notebooks", batch.notebooks, gpus=(1,)), 5),
    (Story("small kernel", _SMALL_KERNEL, gpus=(1,)), 2),
    (Story("link benchmark", _LINK_BENCHMARK, gpus=(2, 4), suits=has_nvlink), 1),
    (Story("unused", batch.unused, gpus=(1, 2)), 3),
    (Story("MIG", sharing.mig_node, kit=MIG_KIT, needs=on_kubernetes, own_pool=True), 1),
    (Story("time-slicing", sharing.time_sliced_node, needs=on_kubernetes, own_pool=True), 1),
    (Story("warm node", jobs.warm_node), 1),
    (Story("draughty node", jobs.draughty_node, kit=Kit(T4, "nvml")), 0.5),
    (Story("operator's clocks", jobs.operator_clocks), 1),
    (Story("operator's power limit", jobs.operator_power_limit, suits=has_nvlink), 1),
    (Story("maintenance", jobs.maintained_node, needs=on_kubernetes), 1),
    (Story("spot", jobs.spot_node, needs=on_kubernetes), 1),
)
