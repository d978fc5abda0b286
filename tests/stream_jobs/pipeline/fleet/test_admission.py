"""Spools that drain after an outage lose nothing, and a node that floods harms no other."""

import random
from collections import Counter, defaultdict
from functools import cache
from itertools import count

import pytest
from msgspec.structs import replace

from schemas.clock import DAY_MS, MINUTE_MS
from schemas.events import Binding, Bindings, GpuInfo, Inventory, Message, Record, Samples, Xid
from stream_jobs.pipeline.fleet import allocations
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import Scenario, records
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import FleetSpec


def evaluated(log):
    return MemoryRun("test", DetectionSettings()).run(log)


@cache
def fleet_log():
    spec = FleetSpec(seed=3, gpus=64, hours=1.5, interval_s=30, faults=4, kinds=("xid", "throttling"))
    log = list(Simulation(spec).records())
    return log, evaluated(log)


def xid_lines(run):
    return Counter(
        (line.device.node, line.code, line.first_at) for each in run.incidents() for line in each.xids
    )


def booked_ms(run):
    hours = Counter()
    for delta in run.ledger():
        hours[delta.hour_ms, delta.account.model] += delta.gpu_ms
    return hours


@pytest.mark.parametrize("seed", range(3))
def test_spools_that_drain_in_any_order_after_ten_minutes_lose_nothing_and_page_nobody(seed):
    (log, calm), chance = fleet_log(), random.Random(seed)
    start_ms = next(each.time_ms for each in log if isinstance(each.message.event, Xid)) - chance.randrange(
        9 * MINUTE_MS
    )
    back_ms = defaultdict(lambda: start_ms + 10 * MINUTE_MS + chance.randrange(MINUTE_MS))

    def delayed(record):
        time_ms, message = record
        sent_ms = back_ms[getattr(message.event, "node", None)]
        return (
            Record(sent_ms, replace(message, age_ms=sent_ms - time_ms))
            if start_ms <= time_ms < sent_ms
            else record
        )

    run = evaluated(sorted(map(delayed, log), key=lambda each: each.time_ms))
    assert xid_lines(run) == xid_lines(calm) != {}
    assert booked_ms(run) == booked_ms(calm)
    paged, expected = (
        Counter((each.kind, each.nodes) for each in one.incidents() if each.is_alert) for one in (run, calm)
    )
    assert paged <= expected


def _samples(ids):
    return Samples("bad", 10_000, ids, ("utilization_pct",), [50] * len(ids))


MISCHIEF = {
    "samples": lambda n: _samples(("g",)),
    "gpus in samples": lambda n: _samples(tuple(f"g{n}-{each}" for each in range(8))),
    "gpus in inventories": lambda n: Inventory(
        "bad", tuple(GpuInfo(f"g{n}-{each}", model=f"m{n}") for each in range(8))
    ),
    "workloads": lambda n: Bindings("bad", (Binding(f"r{n}", ("g",), f"w{n}"),)),
    "xids": lambda n: Xid("bad", "xid", 13, "0000:01:00", f"line {n % 3}"),
}


def beside(log, make, each_second, age_ms=0):
    """The log with a bad node's messages in its tenth minute."""
    start_ms, seqs = log[0].time_ms + 10 * MINUTE_MS, count()
    times = range(start_ms, start_ms + MINUTE_MS, 1000 // each_second)
    flood = [
        Record(at, Message(1, "bad", seq := next(seqs), age_ms, make(seq), at - start_ms)) for at in times
    ]
    return sorted([*log, *flood], key=lambda each: each.time_ms)


@cache
def small_log():
    log = records(Scenario(25, every_s=30).set(5, gpus=[1], sm_clock_mhz=1500, power_w=520).xid(12, 79, 3))
    return log, evaluated(log)


def assert_others_unharmed(run):
    _, calm = small_log()
    assert [each for each in run.incidents() if "bad" not in each.nodes] == calm.incidents() != []
    models = {delta.account.model for delta in calm.ledger()}
    assert [delta for delta in run.ledger() if delta.account.model in models] == list(calm.ledger())


@pytest.mark.parametrize("mischief", MISCHIEF)
def test_a_node_that_floods_or_invents_harms_no_other_and_is_held_to_a_limit(mischief):
    run = evaluated(beside(small_log()[0], MISCHIEF[mischief], 100))
    assert_others_unharmed(run)
    assert run.pipeline.dropped.total() > 1_500
    assert run.pipeline.coverage(0).expected <= 4 + 128
    assert len({delta.account for delta in run.ledger()}) < 10


def test_a_flood_of_xids_does_not_hide_a_worse_one():
    def make(number):
        return Xid("bad", "xid", 79, "0000:01:00") if number == 5_000 else MISCHIEF["xids"](number)

    (incident,) = [
        each for each in evaluated(beside(small_log()[0], make, 100)).incidents() if "bad" in each.nodes
    ]
    assert (incident.severity, incident.cause) == ("critical", "Xid 79")


def test_a_node_whose_clock_is_a_year_off_harms_no_other():
    """Its clock counts only for the ages of events that it kept through a reboot."""
    assert_others_unharmed(evaluated(beside(small_log()[0], MISCHIEF["samples"], 1, 365 * DAY_MS)))


def test_a_cluster_takes_no_gpus_past_its_limit(monkeypatch):
    monkeypatch.setattr(allocations, "MAX_GPUS", 20)
    run = evaluated(beside(small_log()[0], MISCHIEF["gpus in samples"], 1))
    assert_others_unharmed(run)
    assert run.pipeline.coverage(0).expected == 20
