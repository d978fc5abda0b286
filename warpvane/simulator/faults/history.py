"""Faults that only a workload's or a device's past can show, so each begins by making one."""

from collections.abc import Iterator
from functools import partial

from warpvane.simulator.faults.case import Case, Variant, variant
from warpvane.simulator.faults.devices import reports
from warpvane.simulator.timeline import DAY_S, HOUR_S, Script
from warpvane.simulator.workloads.batch import Recurring
from warpvane.simulator.workloads.jobs import crash_with_xid
from warpvane.simulator.workloads.serving import Service, is_weekend
from warpvane.simulator.workloads.training import start_training
from warpvane.simulator.world import on_kubernetes

_HISTORY_S = 2 * DAY_S
_LONGEST_S = 4 * HOUR_S


def _working_day(case: Case, service: Service) -> Script:
    """Waits for the busy hours of a weekday that has two weekdays behind it."""
    spec = case.world.spec
    start_s, weekday_s, hours_s = spec.start_ms / 1000, 0, []
    for after_s in range(0, int(spec.hours * HOUR_S - _LONGEST_S - HOUR_S), HOUR_S):
        if not is_weekend(start_s + after_s):
            busy = -5 <= (start_s + after_s) % DAY_S / HOUR_S - service.peak_hour <= 1
            hours_s += [after_s] * (busy and weekday_s >= _HISTORY_S)
            weekday_s += HOUR_S
    # With no such hour the service simply stays well.
    yield case.rng.choice(hours_s or [spec.hours * HOUR_S]) + case.rng.uniform(0, HOUR_S)


def _shift(how: str, case: Case) -> Script:
    group, rng = case.group, case.rng
    replicas = len(group.slots) // 2 if how == "moved" else len(group.slots)
    service = Service(group, peak=rng.uniform(0.33, 0.42) if how in ("up", "moved") else 0).start(replicas)
    yield from _working_day(case, service)
    times = {"down": rng.uniform(0.2, 0.5), "pcie": rng.uniform(4, 12)}.get(how) or rng.uniform(1.8, 2.6)
    case.begin(service.workload, max(times, 1 / times), "times from the usual")
    if how == "moved":
        for position in range(replicas):
            service.remove(position)
            service.add(position + replicas)
    if how == "pcie":
        case.gpus.pcie_gain[group.slots] = times
    else:
        service.skew[:] = times
    yield rng.uniform(_LONGEST_S / 2, _LONGEST_S)
    service.skew[:] = case.gpus.pcie_gain[group.slots] = 1
    case.end()
    yield DAY_S
    service.stop()


def _spike(one_replica: bool, case: Case) -> Script:
    group, service = case.group, Service(case.group, preallocates=False).start()
    yield from _working_day(case, service)
    slots, times = group.one_gpu() if one_replica else group.slots, case.rng.uniform(1.7, 2.3)
    case.begin(service.workload, times, "times the usual memory", slots)
    case.gpus.leaked_mib[slots] = case.gpus.memory_mib[slots] * (times - 1)
    yield group.minutes(20, 90)
    case.gpus.leaked_mib[slots] = 0
    case.end()
    yield DAY_S
    service.stop()


def _outlier(in_memory: bool, case: Case) -> Script:
    group, job = case.group, Recurring(case.group)
    yield group.minutes(1, 30)
    most_runs = int((case.world.spec.hours - 6) / 2)
    for _ in range(case.rng.randint(6, min(most_runs, 30))):
        yield from job.once()
    if in_memory:
        times = case.rng.uniform(2, 2.8)
        run = job.start(times)
        case.begin(job.workload, times, "times the usual")
        yield job.usual_s
    else:
        times, run = case.rng.uniform(3.5, 7), job.start()
        yield 1.15 * job.usual_s
        case.begin(job.workload, times, "times the usual")
        yield (times - 1.15) * job.usual_s
    run.end()
    case.end()
    yield group.minutes(10, 30)
    for _ in range(5):
        yield from job.once()


def _offender(with_xid: bool, case: Case) -> Script:
    """Six unrelated jobs die in turn. It is a pattern from the second on."""
    group, gpu = case.group, case.group.one_gpu()
    # Or else a later job's own bug would be a seventh failure.
    group.nodes[0].has_failed_a_job = True
    yield from case.wait(14 * HOUR_S)
    for failures in range(1, 7):
        run = start_training(group)
        yield group.minutes(20, 110)
        if failures == 2:
            case.begin(gpus=gpu if with_xid else None, nodes=() if with_xid else group.nodes)
        if with_xid:
            crash_with_xid(run, int(gpu[0]))
        else:
            run.end(1)
        yield group.minutes(2, 15)
    case.end()


def variants() -> Iterator[Variant]:
    shift = partial(variant, "baseline_shift", least_hours=68, gpus=(1, 2))
    yield shift("load falls", partial(_shift, "down"))
    yield shift("load rises", partial(_shift, "up"))
    yield shift("PCIe traffic rises", partial(_shift, "pcie"), suits=partial(reports, "pcie_rx_mib_s"))
    yield shift("load rises after a reschedule", partial(_shift, "moved"), gpus=(2, 4))
    spike = partial(variant, "memory_spike", least_hours=68)
    yield spike("only replica", partial(_spike, False), gpus=(1,))
    yield spike("one replica of several", partial(_spike, True), gpus=(2, 4))
    outlier = partial(variant, "outlier_run", least_hours=20, gpus=(1, 2))
    yield outlier("lasts long", partial(_outlier, False))
    yield outlier("holds much memory", partial(_outlier, True), ("memory_spike",))
    offender = partial(variant, "repeat_offender", least_hours=20)
    yield offender("Xid 31 on one GPU", partial(_offender, True), gpus=(1, 2))
    yield offender("pods fail on one node", partial(_offender, False), needs=on_kubernetes)
