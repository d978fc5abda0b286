"""The healthy scenarios, each with how often it is chosen."""

from functools import partial

from warpvane.simulator.hardware import GB10, MIG_KIT, T4, Kit
from warpvane.simulator.workloads import (
    batch,
    healthy_states,
    jobs,
    lab,
    memory,
    serving,
    sharing,
    sparse,
    stuck_readings,
    training,
)
from warpvane.simulator.world import Scenario, has_links, off_kubernetes, on_kubernetes

_SMALL_KERNEL = partial(batch.odd_program, batch.SMALL_KERNEL, "a small kernel, at 100% and idle power")
_LINK_BENCHMARK = partial(batch.odd_program, batch.LINK_BENCHMARK, "a communication benchmark")
_LONG_CHECKPOINTS = partial(jobs.one_after_another, training.job_with_long_checkpoints)
_SPARSE_BURSTS = partial(jobs.one_after_another, sparse.sparse_job)
_PLATEAU, _EARLIER_HIGH, _PHASES, _DIPS = (
    partial(jobs.one_after_another, partial(memory.job_with_memory, pattern))
    for pattern in (
        memory.climbs_then_stays_flat,
        memory.returns_to_an_earlier_high,
        memory.steps_up_between_phases,
        memory.dips_again_and_again,
    )
)
_LAB_SERVER = partial(lab.without_bindings, (_SPARSE_BURSTS, _DIPS, stuck_readings.idle_but_reads_full))
# Where processes are listed, they say whose a GPU is.
_no_bindings = partial(Scenario, needs=off_kubernetes, suits=lambda kit: not kit.has_processes)

HEALTHY = (
    (Scenario("training over nodes", jobs.jobs, nodes=(2, 2, 4), suits=has_links), 2),
    (Scenario("training on a node", jobs.jobs), 5),
    (Scenario("small training", jobs.jobs, gpus=(1, 1, 2, 4, 4)), 10),
    (Scenario("service", serving.steady_service, gpus=(1, 2, 4)), 5),
    (Scenario("autoscaled service", serving.autoscaled_service), 1),
    (Scenario("sparse service", serving.sparse_service, gpus=(1,), needs=lambda spec: spec.classes), 6),
    (Scenario("recurring job", batch.recurring_job, gpus=(1, 2, 4)), 3),
    (Scenario("notebooks", batch.notebooks, gpus=(1,)), 5),
    (Scenario("small kernel", _SMALL_KERNEL, gpus=(1,)), 2),
    (Scenario("link benchmark", _LINK_BENCHMARK, gpus=(2, 4), suits=has_links), 1),
    (Scenario("unused", batch.unused, gpus=(1, 2)), 3),
    (Scenario("MIG", sharing.mig_node, kit=MIG_KIT, needs=on_kubernetes, own_pool=True), 1),
    (Scenario("time-slicing", sharing.time_sliced_node, needs=on_kubernetes, own_pool=True), 1),
    *healthy_states.LOOK_ALIKES,
    (Scenario("warm node", jobs.warm_node), 1),
    (Scenario("draughty node", jobs.draughty_node, kit=Kit(T4, "nvml")), 0.5),
    (Scenario("operator's clocks", jobs.operator_clocks), 1),
    (Scenario("operator's power limit", jobs.operator_power_limit, suits=has_links), 1),
    (Scenario("maintenance", jobs.maintained_node, needs=on_kubernetes), 1),
    (Scenario("spot", jobs.spot_node, needs=on_kubernetes), 1),
    (Scenario("sparse bursts", _SPARSE_BURSTS, gpus=(1, 1, 2, 4)), 3),
    (Scenario("long checkpoints", _LONG_CHECKPOINTS, gpus=(2, 2, 4)), 3),
    (Scenario("memory that levels off", _PLATEAU, gpus=(1, 2, 4)), 1.5),
    (Scenario("memory that returns to a high", _EARLIER_HIGH, gpus=(1, 2, 4)), 1.5),
    (Scenario("memory that steps up", _PHASES, gpus=(1, 2, 4)), 1.5),
    (Scenario("memory that dips", _DIPS, gpus=(1, 1, 2)), 1.5),
    (_no_bindings("unrelated jobs", lab.unrelated_jobs), 3),
    (_no_bindings("lab server", _LAB_SERVER), 2),
    (Scenario("utilisation stuck at 0", stuck_readings.busy_but_reads_zero, gpus=(1, 2, 4)), 1),
    (Scenario("utilisation stuck at 100", stuck_readings.idle_but_reads_full, gpus=(1,)), 1),
    (Scenario("frozen power", stuck_readings.frozen_power, gpus=(1, 2, 4)), 1),
    (Scenario("GB10", stuck_readings.gb10_server, kit=Kit(GB10, "wide_smi")), 1),
)
