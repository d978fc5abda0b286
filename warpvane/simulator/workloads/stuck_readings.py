"""Healthy GPUs with one reading that is dead or latched, while all the others are right."""

from warpvane.simulator.gpus import Activity, Slots
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import one_after_another
from warpvane.simulator.workloads.training import start_training
from warpvane.simulator.world import Lane


def _stick(lane: Lane, gpu: Slots, metric: str, value: float) -> None:
    ((name, index),) = lane.world.names(gpu)
    lane.nodes[0].stuck_readings[index, metric] = value
    about = lane.world.truth.about
    about[name] = "; ".join(filter(None, (about.get(name), f"GPU {index}'s {metric} is stuck at {value:g}")))


def busy_but_reads_zero(lane: Lane) -> Script:
    lane.world.timeline.spawn(one_after_another(start_training, lane))
    yield lane.rng.choice((0, lane.minutes(20, 90)))
    _stick(lane, lane.one_gpu(), "utilization_pct", 0)


def idle_but_reads_full(lane: Lane) -> Script:
    """The reading stays at 100% after the last process has gone."""
    if lane.rng.random() < 0.5:
        run = start_training(lane)
        yield lane.minutes(20, 90)
        run.end()
    _stick(lane, lane.one_gpu(), "utilization_pct", 100)


def frozen_power(lane: Lane) -> Script:
    model = lane.kit.model
    lane.world.timeline.spawn(one_after_another(start_training, lane))
    yield lane.rng.choice((0, lane.minutes(20, 90)))
    frozen_w = lane.rng.choice((model.empty_w, model.loaded_w, 0.8 * model.limit_w))
    _stick(lane, lane.one_gpu(), "power_w", round(frozen_w * lane.rng.uniform(0.95, 1.05), 2))


def gb10_server(lane: Lane) -> Script:
    """It reads 96% throughout, at about 80 W in prefill and 45 W in decoding, with no memory traffic."""
    _stick(lane, lane.slots, "memory_activity_pct", 0)
    run = Run(lane, lane.workload("serve", "inference", "a server that prefills and decodes")).start()
    run.hold(lane.rng.uniform(0.5, 0.9))
    while True:
        for least_load, most_load in ((0.55, 0.7), (0.25, 0.35)):
            run.do(Activity(96, 50, 20, 40, lane.rng.uniform(least_load, most_load), 5, 0))
            yield lane.minutes(5, 40)
