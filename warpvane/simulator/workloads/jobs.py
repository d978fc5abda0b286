"""One healthy job after another, on nodes that are sometimes odd, drained or taken away."""

from collections.abc import Callable

import numpy as np

from schemas.health import FabricState
from warpvane.simulator.gpus import APPLICATION_CLOCKS_BIT, HEALTHY_FABRIC_MASK, Column, Slots
from warpvane.simulator.nodes import Node
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.workloads import training
from warpvane.simulator.world import GpuGroup, World

_PAGE_FAULT = "MMU Fault: ENGINE GRAPHICS GPC2 faulted @ 0x7f11_22220000. Fault is of type FAULT_PDE"
_OTHER_SCRIPTS = {
    "or rather no checkpoints, but 8-26 idle minutes of scoring": training.long_scoring,
    "or rather two halves that take turns": training.taking_turns,
    "or rather one half that generates while the other learns": training.mixed_roles,
}


def _next_job(group: GpuGroup, lasts_s: float) -> Script:
    rng, recipe = group.rng, training.draw_recipe(group)
    others = list(_OTHER_SCRIPTS)[: None if len(group.slots) >= 4 else 1]
    quirk = rng.choice([*training.QUIRKS, *others, "", "", ""])
    run = training.new_run(group, recipe, more=quirk)
    if group.now_s:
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
    group = run.group
    if group.rng.random() < 0.03:
        # Its owner cancels it, which tears its channels down.
        group.world.log_xid(int(run.slots[0]), 45, "Ch 00000008", lines=8)
        run.delete()
        return
    if group.rng.random() > 0.1 or any(node.has_failed_a_job for node in group.nodes):
        run.end()
        return
    for node in group.nodes:
        node.has_failed_a_job = True
    if group.rng.random() < 0.5:
        crash_with_xid(run, int(group.one_gpu()[0]))
    else:
        run.end(1)


def crash_with_xid(run: Run, slot: int) -> None:
    run.group.leave_open(["xid"], run.workload, "an application's own Xid", 5 * MINUTE_S)
    run.group.world.log_xid(slot, 31, _PAGE_FAULT)
    run.group.world.log_xid(slot, 43, "channel 0x00000008")
    run.end(1)


def jobs(group: GpuGroup) -> Script:
    while True:
        yield from _next_job(group, group.minutes(40, 200) * group.rng.choice((1, 1, 3, 8)))
        yield group.minutes(0.5, 15)


def one_after_another(start: Callable[[GpuGroup], Run], group: GpuGroup) -> Script:
    """Jobs of one sort, which last for hours and end well."""
    while True:
        run = start(group)
        yield group.minutes(100, 600)
        run.end()
        yield group.minutes(2, 15)


def _note(group: GpuGroup, about: str) -> None:
    group.world.truth.about |= {node.name: about for node in group.nodes}


def warm_node(group: GpuGroup) -> Script:
    gpus, margin_c = group.world.gpus, group.rng.uniform(7, 10)
    _note(group, f"a warm node, whose hottest GPU is {margin_c:.0f} C under its limit at full power")
    wanted = gpus.cooling_for(group.slots, gpus["power_limit_w"][group.slots], margin_c)
    gpus.c_per_w[group.slots] *= (wanted / gpus.c_per_w[group.slots]).min()
    yield from jobs(group)


def draughty_node(group: GpuGroup) -> Script:
    """A passively cooled T4 was recorded anywhere from 35 to 76 C while busy."""
    gpus = group.world.gpus
    _note(group, "its busy GPUs wander between 35 and 76 C")
    group.world.timeline.spawn(jobs(group))
    while True:
        margin_c = group.kit.model.max_operating_c - group.rng.uniform(35, 75)
        wanted = gpus.cooling_for(group.slots, gpus["power_limit_w"][group.slots], margin_c)
        yield from ramp(gpus.c_per_w, group.slots, wanted, group.minutes(10, 60))


def ramp(column: Column, slots: Slots, target: Column, over_s: float) -> Script:
    for values in np.linspace(column[slots], target, max(int(over_s / 15), 2))[1:]:
        column[slots] = values
        yield 15


def operator_clocks(group: GpuGroup) -> Script:
    _note(group, "the operator has always set its clocks low")
    group.world.gpus.clock_ceiling[group.slots] = group.rng.uniform(0.75, 0.88)
    group.world.gpus.forced_reasons[group.slots] = APPLICATION_CLOCKS_BIT
    yield from jobs(group)


def operator_power_limit(group: GpuGroup) -> Script:
    _note(group, "the operator has always set its power limit low")
    group.world.gpus["power_limit_w"][group.slots] = round(
        group.kit.model.limit_w * group.rng.uniform(0.8, 0.9)
    )
    yield from jobs(group)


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


def reboot(group: GpuGroup, node: Node) -> Script:
    """Cordoned throughout. With no Kubernetes to say so, it must be too quick to count as silence."""
    kubernetes = group.world.kubernetes
    kubernetes.change_node(node, state="cordoned")
    yield group.minutes(1, 3)
    node.up = False
    yield group.minutes(4, 20) if kubernetes.present else group.minutes(1.5, 2)
    node.boot()
    yield from _come_up(group.world, node)
    kubernetes.change_node(node, state="ready", closing=None)


def maintained_node(group: GpuGroup) -> Script:
    _note(group, "cordoned, drained and rebooted now and then")
    (node,) = group.nodes
    lasts_s = group.minutes(20, 150)
    while True:
        run = training.start_training(group)
        yield lasts_s
        group.world.kubernetes.change_node(node, state="cordoned")
        yield group.minutes(1, 10)
        run.delete()
        yield from reboot(group, node)
        lasts_s = group.minutes(600, 3000)


def spot_node(group: GpuGroup) -> Script:
    (node,), kubernetes = group.nodes, group.world.kubernetes
    lasts_s = group.minutes(20, 150)
    while True:
        _note(group, "a spot node, which is taken away")
        kubernetes.change_node(node, capacity_type="spot")
        run = training.start_training(group)
        yield lasts_s
        if group.rng.random() < 0.6:
            kubernetes.change_node(node, state="cordoned")
            yield 90
            run.delete()
            yield 30
            node.up = False
        else:
            node.up = False
            yield 45
            kubernetes.change_node(node, state="not_ready")
        yield group.minutes(0.5, 1.5)
        run.delete()
        kubernetes.remove_node(node)
        yield group.minutes(3, 40)
        node.become(f"spot-{next(group.world.numbers)}")
        kubernetes.add_node(node)
        kubernetes.change_node(node, capacity_type="spot")
        yield from _come_up(group.world, node)
        lasts_s = group.minutes(60, 900)


def background_noise(group: GpuGroup) -> Script:
    """What happens to any node: its collector restarts, and its links and switch correct an error."""
    (node,), rng = group.nodes, group.rng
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
            group.world.log_xid(
                node.first_slot, 12021, "Non-fatal, Link 12 egress input ECC error", kind="sxid"
            )
