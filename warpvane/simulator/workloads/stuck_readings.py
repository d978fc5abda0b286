"""Healthy GPUs with one reading that is dead or latched, while all the others are right."""

from warpvane.simulator.gpus import Activity, Slots
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import one_after_another
from warpvane.simulator.workloads.training import start_training
from warpvane.simulator.world import GpuGroup


def _stick(group: GpuGroup, gpu: Slots, metric: str, value: float) -> None:
    ((name, index),) = group.world.names(gpu)
    group.nodes[0].stuck_readings[index, metric] = value
    about = group.world.truth.about
    about[name] = "; ".join(filter(None, (about.get(name), f"GPU {index}'s {metric} is stuck at {value:g}")))


def busy_but_reads_zero(group: GpuGroup) -> Script:
    group.world.timeline.spawn(one_after_another(start_training, group))
    yield group.rng.choice((0, group.minutes(20, 90)))
    _stick(group, group.one_gpu(), "utilization_pct", 0)


def idle_but_reads_full(group: GpuGroup) -> Script:
    """The reading stays at 100% after the last process has gone."""
    if group.rng.random() < 0.5:
        run = start_training(group)
        yield group.minutes(20, 90)
        run.end()
    _stick(group, group.one_gpu(), "utilization_pct", 100)


def frozen_power(group: GpuGroup) -> Script:
    model = group.kit.model
    group.world.timeline.spawn(one_after_another(start_training, group))
    yield group.rng.choice((0, group.minutes(20, 90)))
    frozen_w = group.rng.choice((model.empty_w, model.loaded_w, 0.8 * model.limit_w))
    _stick(group, group.one_gpu(), "power_w", round(frozen_w * group.rng.uniform(0.95, 1.05), 2))


def gb10_server(group: GpuGroup) -> Script:
    """It reads 96% throughout, at about 80 W in prefill and 45 W in decoding, with no memory traffic."""
    _stick(group, group.slots, "memory_activity_pct", 0)
    run = Run(group, group.workload("serve", "inference", "a server that prefills and decodes")).start()
    run.take_memory(group.rng.uniform(0.5, 0.9))
    while True:
        for least_load, most_load in ((0.55, 0.7), (0.25, 0.35)):
            run.do(Activity(96, 50, 20, 40, group.rng.uniform(least_load, most_load), 5, 0))
            yield group.minutes(5, 40)
