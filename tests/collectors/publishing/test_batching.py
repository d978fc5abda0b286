"""A window's samples go in one request, and news still goes at once."""

import asyncio
import os
import random
import time
from contextlib import closing
from datetime import timedelta
from functools import cache

import pytest

from benchmarks.speed.requests import Collectors
from collectors.agent import Agent
from collectors.publishing.batching import Batching, LogState
from collectors.publishing.kafka import KafkaDestination
from collectors.publishing.sender import publish
from collectors.publishing.spool import Spool, monotonic_ms
from schemas.clock import to_ms
from schemas.cluster import Problem
from schemas.events import Boot, Message, Record, Samples, Status, Timed, Xid, as_recording
from schemas.kafka import KafkaSettings
from schemas.wire import decode_record, encode_message
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import START_MS
from warpvane.settings.all import load_settings
from warpvane.simulator.faults.catalog import fault_scenario
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import H100, Kit
from warpvane.simulator.spec import FleetSpec

BOOT, SAMPLES = Boot("n", "boot-1"), Samples("n", 10_000, (), (), [])


def busy(time_ms):
    """A large cluster's log, half a second later."""
    return LogState(time_ms + 500, 100)


class Broker:
    """Its clock stands wherever the test puts it."""

    problem = None

    def __init__(self):
        self.log_ms, self.ticks, self.requests = 0, 0, []

    def log_at(self, mono_ms):
        self.ticks += 1
        return busy(self.log_ms)

    async def connect(self):
        pass

    async def send(self, messages):
        self.requests.append([type(decode_record(0, each).message.event) for each in messages])

    async def close(self):
        pass


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_samples_wait_for_an_xid_or_the_windows_last_tick_or_a_stop(node):
    settings = load_settings(None, os.environ, {}).collect
    broker, stop = Broker(), asyncio.Event()

    async def next_request(cause):
        """What goes out once two ticks have been held."""
        broker.log_ms = 0
        ticks = broker.ticks
        await until(lambda: broker.ticks > ticks)
        broker.requests.clear()
        await until(lambda: broker.ticks > ticks + 2)
        assert not broker.requests
        cause()
        await until(lambda: broker.requests)
        assert broker.requests[0].count(Samples) >= 2
        return broker.requests[0]

    async def scenario():
        with closing(Spool(None, 1 << 20, "boot-1")) as spool:
            collecting = asyncio.create_task(publish(spool, broker, Agent(settings, spool, broker).run(stop)))
            await until(lambda: broker.ticks > 1)
            line = "NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus."
            assert Xid in await next_request(lambda: node.log(line))
            assert (await next_request(lambda: setattr(broker, "log_ms", 29_400)))[-1] is Samples
            await next_request(stop.set)
            await collecting
            assert spool.is_empty

    asyncio.run(scenario())


def test_the_windows_are_found_by_the_brokers_clock(kafka):
    destination = KafkaDestination(KafkaSettings(kafka.address), "batching")

    async def send():
        await destination.connect()
        await destination.send([encode_message(Message(1, "run", 1, 0, Boot("n", "boot-1")))])
        await destination.close()

    assert destination.log_at(monotonic_ms()) is None
    before_ms = time.time_ns() // 10**6
    asyncio.run(send())
    assert before_ms <= destination.log_at(monotonic_ms()).time_ms <= time.time_ns() // 10**6 + 1


def test_a_batch_goes_at_its_periods_end_although_its_last_tick_never_comes():
    async def scenario():
        with closing(Spool(None, 1 << 20, "boot-1")) as spool:
            spool.add(SAMPLES, wait_ms=50)
            assert not spool.is_due
            await until(lambda: spool.is_due)

    asyncio.run(scenario())


def repeats_s(batching, minutes, on_tick=lambda at_s: None):
    """When a node that ticks every 10 s sends its boot."""
    found = []
    for at_s in range(5, 60 * minutes, 10):
        on_tick(at_s)
        found += [at_s] * (BOOT in batching.tick([BOOT], SAMPLES, at_s, busy(1000 * at_s)).events)
    return found


def test_unchanged_state_is_repeated_soon_and_then_seldom_with_a_batchs_last_tick():
    assert repeats_s(Batching(10_000, 30), 12) == [5, 85, 385, 685]
    assert repeats_s(Batching(10_000, 0), 4) == [5, 65, 125, 185]


def test_state_is_repeated_soon_after_a_failed_send():
    batching = Batching(10_000, 30)
    assert repeats_s(batching, 7, lambda at_s: at_s == 205 and batching.repeat_soon()) == [5, 85, 205]


@pytest.mark.parametrize("first_s", [5, 15, 25])
def test_a_gpu_that_was_never_listed_is_known_lost_70_s_after_the_first_word(first_s):
    """Each poll is a millisecond quicker than the one before, so two a minute apart just miss the hold."""
    status = Status("n", (Problem("gpu_unreadable", "0000:1a:00: Unknown Error"),))
    ticks_ms = [START_MS + 1000 * first_s + 9_999 * number for number in range(20)]
    events = [Timed(at_ms, event) for at_ms in ticks_ms for event in (SAMPLES, status)]
    *records, _ = as_recording(events, "run")
    [lost] = (
        MemoryRun("lab", DetectionSettings())
        .run(Collectors(30, times_larger=1000).records(records))
        .incidents()
    )
    assert lost.kind == "gpu_lost"
    assert to_ms(lost.opened_at) == ticks_ms[7]


def test_a_problem_is_repeated_every_minute():
    def sent_s(status):
        batching = Batching(10_000, 30)
        ticks = (at_s for at_s in range(5, 240, 10) if batching.tick([], SAMPLES, at_s, busy(1000 * at_s)))
        return [at_s for at_s in ticks if batching.status_wait_ms(status, False, at_s) is not None]

    assert sent_s(Status("n", (Problem("no_gpus", "none"),))) == [5, 75, 145, 205]
    assert sent_s(Status("n", ())) == [5, 85]


def test_a_change_of_limits_goes_at_once():
    batching = Batching(10_000, 30)
    batching.status_wait_ms(Status("n", (), ("exporter", "no_kernel_log")), False, 5)
    assert batching.status_wait_ms(Status("n", (), ("exporter",)), False, 15) == 0


@cache
def faulty_fleet():
    faults = ("hang", "odd rank"), ("throttling", "heat, one rank"), ("node_silent", "dead collector")
    scenarios = [fault_scenario(*each)._replace(kit=Kit(H100, "gpm"), nodes=(1,)) for each in faults]
    return list(Simulation(FleetSpec(gpus=24, hours=1.5), scenarios).records())


def test_the_default_makes_a_third_of_the_requests_and_under_half_of_the_bytes():
    batched, plain = (
        list(Collectors(each, times_larger=1000).requests(faulty_fleet()[:3000])) for each in (30, 0)
    )
    assert len(batched) < 0.4 * len(plain)
    assert sum(len(each.batch) for each in batched) < 0.5 * sum(len(each.batch) for each in plain)


@pytest.mark.parametrize("nodes", [3, 50, 400])
def test_the_log_moves_on_between_batches_so_that_windows_close_as_soon_as_without_them(nodes):
    phases_ms = sorted(random.Random(nodes).sample(range(10_000), nodes))
    records = [
        Record(START_MS + 10_000 * tick + phase_ms, Message(1, f"run-{phase_ms}", tick, 0, SAMPLES))
        for tick in range(24)
        for phase_ms in phases_ms
    ]
    sent_ms = [time_ms - START_MS for time_ms, _, _ in Collectors().sends(records)]
    for due_ms in range(130_000, 240_000, 30_000):
        assert min(each for each in sent_ms if each >= due_ms) == due_ms + phases_ms[0]
    late = sum(each >= 120_000 for each in sent_ms)
    assert late < 4 * nodes + 12 * 60


@pytest.mark.parametrize(("batch_s", "window_s"), [(30, 30), (30, 20), (60, 30)])
def test_batches_give_the_same_alerts_and_nothing_is_late_whatever_the_window(batch_s, window_s):
    *records, end = faulty_fleet()
    settings = DetectionSettings(window_s=window_s)
    plain = MemoryRun("lab", settings).run([*records, end])
    batched = MemoryRun("lab", settings).run([*Collectors(batch_s, times_larger=1000).records(records), end])

    def alerts(run):
        return {(each.kind, each.nodes): each.opened_at for each in run.incidents() if each.alerted_at}

    assert alerts(batched).keys() == alerts(plain).keys() != set()
    grace = timedelta(seconds=0 if batch_s == window_s else batch_s)
    assert all(at <= alerts(plain)[alert] + grace for alert, at in alerts(batched).items())
    assert not batched.pipeline.dropped
