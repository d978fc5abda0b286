"""Throttling and heat."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from warpvane.simulator.faults.case import Case, Variant, variant
from warpvane.simulator.gpus import (
    APPLICATION_CLOCKS_BIT,
    POWER_BRAKE_BITS,
    POWER_CAP_BIT,
    SW_THERMAL_BIT,
    Slots,
)
from warpvane.simulator.hardware import T4
from warpvane.simulator.runs import Run
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads.jobs import ramp
from warpvane.simulator.workloads.training import draw_recipe, start_training
from warpvane.simulator.world import GpuGroup, has_links

_LOSS = "% of clock lost"


def _busy_job(group: GpuGroup) -> Run:
    return start_training(
        group, draw_recipe(group, group.rng.choice(("power-capped", "power-capped", "dense")))
    )


def _draw_loss(case: Case, cause: str) -> float:
    # A power brake halves the clock or worse.
    return case.rng.uniform(0.5, 0.75) if cause == "power brake" else 0.15 + 0.35 * case.rng.random() ** 2


def _slow_down(case: Case, cause: str, slots: Slots, load: float, loss: float) -> None:
    gpus = case.gpus
    clock = gpus.normal_clock(slots, load) * (1 - loss)
    if cause == "heat":
        gpus.c_per_w[slots] = gpus.cooling_for(slots, gpus.power_at(slots, load, clock))
    elif cause == "power cap":
        gpus["power_limit_w"][slots] = gpus.power_at(slots, load, clock).mean().round()
    else:
        gpus.clock_ceiling[slots] = clock.mean()
        locked_bit = case.rng.choice((0, APPLICATION_CLOCKS_BIT))
        gpus.forced_reasons[slots] = POWER_BRAKE_BITS if cause == "power brake" else locked_bit


def _mend(case: Case) -> None:
    gpus, slots = case.gpus, case.group.slots
    gpus.mend_cooling(slots)
    gpus["power_limit_w"][slots] = case.group.kit.model.limit_w
    gpus.clock_ceiling[slots], gpus.forced_reasons[slots], gpus.duty[slots] = 1, 0, 1
    gpus.false_power_w[slots] = np.nan
    case.end()


def _hold_back_peers(case: Case, slow: Slots, loss: float) -> None:
    # Not all of a step is bound by the clock: a recorded loss of 16% slowed its job by 5%.
    slowdown = 1 + case.rng.uniform(0.3, 0.9) * loss / (1 - loss)
    case.gpus.duty[np.setdiff1d(case.group.slots, slow)] = 1 / slowdown


def _throttle(cause: str, one_rank: bool, case: Case) -> Script:
    run, loss, lasts_s = _busy_job(case.group), _draw_loss(case, cause), case.group.minutes(25, 50)
    yield from case.wait(lasts_s, run)
    slow = case.group.one_gpu() if one_rank else run.slots
    case.begin(run.workload, 100 * loss, _LOSS, slow)
    _slow_down(case, cause, slow, run.work.load, loss)
    _hold_back_peers(case, slow, loss)
    yield lasts_s
    _mend(case)
    yield case.group.minutes(10, 30)
    run.end()


def _left_locked(case: Case) -> Script:
    """Locked before the job came, so only its peers can show it."""
    loss, lasts_s, slow = _draw_loss(case, "lock"), case.group.minutes(25, 50), case.group.one_gpu()
    yield from case.wait(lasts_s + 360)
    run = _busy_job(case.group)
    _slow_down(case, "locked clock", slow, run.work.load, loss)
    _hold_back_peers(case, slow, loss)
    while not run.working:
        yield 5
    case.begin(run.workload, 100 * loss, _LOSS, slow)
    yield lasts_s
    run.end()
    _mend(case)


def _stuck_at_idle(false_power: bool, case: Case) -> Script:
    """On every GPU of a new job, so that it has neither peers nor history."""
    group, gpus, model = case.group, case.gpus, case.group.kit.model
    lasts_s, share = group.minutes(25, 50), model.idle_clock_mhz / model.max_clock_mhz
    yield from case.wait(lasts_s + 360)
    run = _busy_job(group)
    gpus.clock_ceiling[run.slots] = share
    if false_power:
        # In public reports the reading was 4 and 17 times the limit, once with the thermal reason at 48 °C.
        gpus.false_power_w[run.slots] = model.limit_w * case.rng.uniform(2, 6)
        gpus.forced_reasons[run.slots] = POWER_CAP_BIT + case.rng.choice((0, SW_THERMAL_BIT))
    while not run.working:
        yield 5
    case.begin(run.workload, 100 * (1 - share), _LOSS, run.slots)
    yield lasts_s
    run.end()
    _mend(case)


def _many_nodes(cause: str, case: Case) -> Script:
    group, loss, lasts_s = case.group, _draw_loss(case, cause), case.group.minutes(25, 45)
    runs = [_busy_job(group.part(node.slots)) for node in group.nodes]
    yield from case.wait(lasts_s)
    case.begin(None, 100 * loss, _LOSS, nodes=group.nodes)
    for run in runs:
        _slow_down(case, cause, run.slots, run.work.load, loss)
        yield case.rng.uniform(0, 20 if cause == "heat" else 1)
    yield lasts_s
    _mend(case)
    for run in runs:
        run.end()


def _overheat(how: str, case: Case) -> Script:
    """At its limit, but with little clock lost as yet."""
    group, gpus = case.group, case.gpus
    run, lasts_s = _busy_job(group), group.minutes(35, 55)
    ramp_s = group.minutes(15, 35) if how == "climbing" else group.minutes(0.5, 2)
    yield from case.wait(lasts_s + ramp_s, run)
    hot = run.slots if how == "node" else group.one_gpu()
    power_w = gpus.power_at(hot, run.work.load, gpus.normal_clock(hot, run.work.load))
    if how == "memory":
        case.begin(run.workload, gpus=hot)
        yield from ramp(gpus.memory_rise, hot, gpus.memory_rise_for(hot, power_w, 96), ramp_s)
    else:
        excess_c = case.rng.uniform(0, 3)
        case.begin(run.workload, excess_c, "°C that it would pass its limit by", hot)
        yield from ramp(gpus.c_per_w, hot, gpus.cooling_for(hot, power_w, -excess_c), ramp_s)
    yield lasts_s
    _mend(case)
    run.end()


def variants() -> Iterator[Variant]:
    for cause in ("heat", "power cap", "power brake", "locked clock"):
        make = partial(
            variant,
            "throttling",
            also=("overheating",) if cause == "heat" else (),
            # A T4's limit can't be set low enough to matter.
            suits=has_links if cause == "power cap" else lambda kit: kit.model is not T4,
        )
        yield make(f"{cause}, one rank", partial(_throttle, cause, True), nodes=(1, 1, 2))
        yield make(f"{cause}, all ranks", partial(_throttle, cause, False))
        yield make(f"{cause}, single GPU", partial(_throttle, cause, False), gpus=(1,))
        if cause in ("heat", "power brake"):
            yield make(f"{cause}, fleet-wide", partial(_many_nodes, cause), nodes=(5, 6))
    yield variant("throttling", "locked before the job", _left_locked)
    yield variant("throttling", "stuck at the idle clock", partial(_stuck_at_idle, False), gpus=(1, 4))
    yield variant("throttling", "false power reading", partial(_stuck_at_idle, True), gpus=(1,))
    heat = partial(variant, "overheating", also=("throttling",), least_hours=2.2)
    yield heat("one GPU", partial(_overheat, "one"), gpus=(1, 4))
    yield heat("climbing", partial(_overheat, "climbing"), gpus=(1, 4))
    yield heat("whole node", partial(_overheat, "node"))
    yield heat(
        "memory",
        partial(_overheat, "memory"),
        gpus=(1, 4),
        suits=lambda kit: "memory_temperature_c" in kit.metrics,
    )
