"""With `collect.batch_s`, a window's samples go in one request, and news still goes at once."""

import asyncio
import os
import time
from contextlib import closing

from benchmarks.speed.requests import Collectors
from collectors.agent import Agent
from collectors.publishing.kafka import KafkaDestination
from collectors.publishing.sender import publish
from collectors.publishing.spool import Spool, monotonic_ms
from schemas.events import Boot, Message, Samples, Xid, decode_record, encode_message
from schemas.kafka import KafkaSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from warpvane.settings.all import load_settings
from warpvane.simulator.faults.catalog import fault_scenario
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import H100, Kit
from warpvane.simulator.spec import FleetSpec


class Broker:
    """Its clock stands wherever the test puts it."""

    problem = None

    def __init__(self):
        self.log_ms, self.ticks, self.requests = 0, 0, []

    def log_time_ms(self, mono_ms):
        self.ticks += 1
        return self.log_ms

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
    settings = load_settings(None, os.environ | {"WARPVANE_COLLECT_BATCH_S": "30"}, {}).collect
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
            assert (await next_request(lambda: setattr(broker, "log_ms", 29_900)))[-1] is Samples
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

    assert destination.log_time_ms(monotonic_ms()) is None
    before_ms = time.time_ns() // 10**6
    asyncio.run(send())
    assert before_ms <= destination.log_time_ms(monotonic_ms()) <= time.time_ns() // 10**6 + 1


def test_a_third_of_the_requests_give_the_same_alerts_and_nothing_is_late():
    faults = ("hang", "odd rank"), ("throttling", "heat, one rank"), ("node_silent", "dead collector")
    scenarios = [fault_scenario(*each)._replace(kit=Kit(H100, "gpm"), nodes=(1,)) for each in faults]
    *records, end = Simulation(FleetSpec(gpus=24, hours=1.5), scenarios).records()
    requests = [own for _, own in Collectors().sends(records, 30)]
    plain = MemoryRun("lab", DetectionSettings()).run([*records, end])
    batched = MemoryRun("lab", DetectionSettings()).run([*(each for own in requests for each in own), end])

    def alerts(run):
        return {(each.kind, each.nodes): each.opened_at for each in run.incidents() if each.alerted_at}

    assert len(requests) < 0.4 * len(list(Collectors().sends(records, 0)))
    assert alerts(batched).keys() == alerts(plain).keys() != set()
    assert all(at <= alerts(plain)[alert] for alert, at in alerts(batched).items())
    assert not batched.pipeline.dropped
