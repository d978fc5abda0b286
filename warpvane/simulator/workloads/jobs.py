"""One healthy job after another, on nodes that are sometimes odd, drained or taken away."""

from collections.abc import Callable

import numpy as np

from schemas.health import FabricState
from warpvane.simulator.gpus import APPLICATION_CLOCKS_BIT, HEALTHY_FABRIC_MASK, Column, Slots
from warpvane.simulator.nodes import Node
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.workloads import training
from warpvane.simulator.world import Lane, World

_PAGE_FAULT = "MMU Fault: ENGINE GRAPHICS GPC2 faulted @ 0x7f11_22220000. Fault is of type FAULT_PDE"
_OTHER_SCRIPTS = {
    "or rather no checkpoints, but 8-26 idle minutes of scoring": training.long_scoring,
    "or rather two halves that take turns": training.taking_turns,
    "or rather one half that generates while the other learns": training.mixed_roles,
}


def _next_job(lane: Lane, lasts_s: float) -> Script:
    rng, recipe = lane.rng, training.draw_recipe(lane)
    others = list(_OTHER_SCRIPTS)[: None if len(lane.slots) >= 4 else 1]
    quirk = rng.choice([*training.QUIRKS, *others, "", "", ""])
    run = training.new_run(lane, recipe, more=quirk)
    if lane.now_s:
        yield from run.queue()
    else:
        run.start()
    if quirk in training.QUIRKS:
        run.spawn(training.QUIRKS[quirk](run, recipe))
    run.spawn(_OTHER_SCRIPTS.get(quirk, training.train)(run, recipe))
    yield lasts_s
    _finish(run)


def _finish(run: Run) -> None:
    """Jobs have bugs. One failure on a node is no pattern."""
    lane = run.lane
    if lane.rng.random() < 0.03:
        # Its owner cancels it, which tears its channels down.
        lane.world.log_xid(int(run.slots[0]), 45, "Ch 00000008", lines=8)
        run.delete()
        return
    if lane.rng.random() > 0.1 or any(node.has_failed_a_job for node in lane.nodes):
        run.end()
        return
    for node in lane.nodes:
        node.has_failed_a_job = True
    if lane.rng.random() < 0.5:
        crash_with_xid(run, int(lane.one_gpu()[0]))
    else:
        run.end(1)


def crash_with_xid(run: Run, slot: int) -> None:
    run.lane.leave_open(["xid"], run.workload, "an application's own Xid", 5 * MINUTE_S)
    run.lane.world.log_xid(slot, 31, _PAGE_FAULT)
    run.lane.world.log_xid(slot, 43, "channel 0x00000008")
    run.end(1)


def jobs(lane: Lane) -> Script:
    while True:
        yield from _next_job(lane, lane.minutes(40, 200) * lane.rng.choice((1, 1, 3, 8)))
        yield lane.minutes(0.5, 15)


def one_after_another(start: Callable[[Lane], Run], lane: Lane) -> Script:
    """Jobs of one sort, which last for hours and end well."""
    while True:
        run = start(lane)
        yield lane.minutes(100, 600)
        run.end()
        yield lane.minutes(2, 15)


def _note(lane: Lane, about: str) -> None:
    lane.world.truth.about |= {node.name: about for node in lane.nodes}


def warm_node(lane: Lane) -> Script:
    gpus, margin_c = lane.world.gpus, lane.rng.uniform(7, 10)
    _note(lane, f"a warm node, whose hottest GPU is {margin_c:.0f} C under its limit at full power")
    wanted = gpus.cooling_for(lane.slots, gpus["power_limit_w"][lane.slots], margin_c)
    gpus.c_per_w[lane.slots] *= (wanted / gpus.c_per_w[lane.slots]).min()
    yield from jobs(lane)


def draughty_node(lane: Lane) -> Script:
    """A passively cooled T4 was recorded anywhere from 35 to 76 C while busy."""
    gpus = lane.world.gpus
    _note(lane, "its busy GPUs wander between 35 and 76 C")
    lane.world.timeline.spawn(jobs(lane))
    while True:
        margin_c = lane.kit.model.max_operating_c - lane.rng.uniform(35, 75)
        wanted = gpus.cooling_for(lane.slots, gpus["power_limit_w"][lane.slots], margin_c)
        yield from ramp(gpus.c_per_w, lane.slots, wanted, lane.minutes(10, 60))


def ramp(column: Column, slots: Slots, target: Column, over_s: float) -> Script:
    for values in np.linspace(column[slots], target, max(int(over_s / 15), 2))[1:]:
        column[slots] = values
        yield 15


def operator_clocks(lane: Lane) -> Script:
    _note(lane, "the operator has always set its clocks low")
    lane.world.gpus.clock_ceiling[lane.slots] = lane.rng.uniform(0.75, 0.88)
    lane.world.gpus.forced_reasons[lane.slots] = APPLICATION_CLOCKS_BIT
    yield from jobs(lane)


def operator_power_limit(lane: Lane) -> Script:
    _note(lane, "the operator has always set its power limit low")
    lane.world.gpus["power_limit_w"][lane.slots] = round(lane.kit.model.limit_w * lane.rng.uniform(0.8, 0.9))
    yield from jobs(lane)


def _come_up(world: World, node: Node) -> Script:
    """For its first minutes a node's links are down and it offers no GPUs."""
    gpus = world.gpus
    for metric in ("ecc_corrected", "ecc_uncorrected", "pcie_replays", "remap_pending", "recovery_action"):
        gpus[metric][node.slots] = 0
    gpus["nvlinks_up"][node.slots] = gpus["retirement_pending"][node.slots] = 0
    gpus["fabric_state"][node.slots] = FabricState.IN_PROGRESS
    gpus["fabric_health_mask"][node.slots] = HEALTHY_FABRIC_MASK
    for port in node.ports:
        port.state, port.counters = "init", dict.fromkeys(port.counters, 0)
    world.kubernetes.advertise(node, 0)
    yield 90
    gpus["nvlinks_up"][node.slots] = gpus["nvlinks"][node.slots]
    gpus["fabric_state"][node.slots] = FabricState.JOINED
    for port in node.ports:
        port.state = "active"
    yield 60
    world.kubernetes.advertise(node, len(node.slots))


def reboot(lane: Lane, node: Node) -> Script:
    """Cordoned throughout. With no Kubernetes to say so, it must be too quick to count as silence."""
    kubernetes = lane.world.kubernetes
    kubernetes.change_node(node, state="cordoned")
    yield lane.minutes(1, 3)
    node.up = False
    yield lane.minutes(4, 20) if kubernetes.present else lane.minutes(1.5, 2)
    node.boot()
    yield from _come_up(lane.world, node)
    kubernetes.change_node(node, state="ready")


def maintained_node(lane: Lane) -> Script:
    _note(lane, "cordoned, drained and rebooted now and then")
    (node,) = lane.nodes
    lasts_s = lane.minutes(20, 150)
    while True:
        run = training.start_training(lane)
        yield lasts_s
        lane.world.kubernetes.change_node(node, state="cordoned")
        yield lane.minutes(1, 10)
        run.delete()
        yield from reboot(lane, node)
        lasts_s = lane.minutes(600, 3000)


def spot_node(lane: Lane) -> Script:
    (node,), kubernetes = lane.nodes, lane.world.kubernetes
    lasts_s = lane.minutes(20, 150)
    while True:
        _note(lane, "a spot node, which is taken away")
        kubernetes.change_node(node, capacity_type="spot")
        run = training.start_training(lane)
        yield lasts_s
        if lane.rng.random() < 0.6:
            kubernetes.change_node(node, state="cordoned")
            yield 90
            run.delete()
            yield 30
            node.up = False
        else:
            node.up = False
            yield 45
            kubernetes.change_node(node, state="not_ready")
        yield lane.minutes(0.5, 1.5)
        run.delete()
        kubernetes.remove_node(node)
        yield lane.minutes(3, 40)
        node.become(f"spot-{next(lane.world.numbers)}")
        kubernetes.add_node(node)
        kubernetes.change_node(node, capacity_type="spot")
        yield from _come_up(lane.world, node)
        lasts_s = lane.minutes(60, 900)


def background_noise(lane: Lane) -> Script:
    """What happens to any node: its collector restarts, and its links and switch correct an error."""
    (node,), rng = lane.nodes, lane.rng
    while True:
        yield rng.expovariate(1 / (360 * MINUTE_S)) + 5 * MINUTE_S
        if (chance := rng.random()) < 0.5:
            node.collecting = False
            yield rng.uniform(15, 90)
            node.restart_collector()
        elif node.ports and chance < 0.95:
            counter = rng.choice(("symbol_error", "port_rcv_errors", "port_xmit_discards"))
            rng.choice(node.ports).counters[counter] += rng.randint(1, 4)
        elif node.ports and node.up:
            lane.world.log_xid(
                node.first_slot, 12021, "Non-fatal, Link 12 egress input ECC error", kind="sxid"
            )
