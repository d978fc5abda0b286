"""Publishes simulated clusters at many times their speed, with repeats and rubbish mixed in."""

import asyncio
import threading

from confluent_kafka import Producer

from schemas.events import MAX_MESSAGE_BYTES
from schemas.kafka_client import ensure_topic
from schemas.wire import encode_message
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import FleetSpec

_TOPIC = {"retention.ms": "-1", "max.message.bytes": "4000000"}
_SLICES_PER_PART, _SLICE_EVERY_S = 40, 0.2


def _mixed(records, chance):
    """Each value with its time."""
    log = [(time_ms, encode_message(message)) for time_ms, message in records]
    sample = log[len(log) // 2][1]
    rubbish = [
        *(b"", b"\xff\x00", b"[" * 100_000, sample[:-9]),
        sample.replace(b'"v":1', b'"v":2'),
        sample + b" " * MAX_MESSAGE_BYTES,
    ]
    places = sorted(chance.sample(range(100, len(log) - 1), 2 * len(rubbish)), reverse=True)
    for place, value in zip(places, chance.sample(rubbish + [None] * len(rubbish), len(places)), strict=True):
        repeats = [each for _, each in log[place - chance.randint(1, 60) : place]]
        log[place:place] = [(log[place][0], each) for each in (repeats if value is None else [value])]
    return log, len(rubbish)


class Feeder:
    def __init__(self, kafka, clusters, gpus, parts, chance):
        self._logs, self.rubbish = {}, 0
        for cluster in clusters:
            spec = FleetSpec(seed=chance.randrange(1000), gpus=gpus, hours=2, interval_s=30, faults=gpus // 6)
            topic = kafka.telemetry_topic(cluster)
            self._logs[topic], count = _mixed(Simulation(spec).records(), chance)
            self.rubbish += count
            asyncio.run(ensure_topic(kafka, topic, _TOPIC))
        self.records = sum(map(len, self._logs.values()))
        options = {"enable.idempotence": True, "message.timeout.ms": 0, "message.max.bytes": 4_000_000}
        self._producer = Producer(
            {
                "bootstrap.servers": kafka.bootstrap_servers,
                "reconnect.backoff.max.ms": 1000,
                "log_level": 0,
                **options,
            }
        )
        self._slices, self._sent, self._allowed = parts * _SLICES_PER_PART, 0, 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._trickle)
        self._thread.start()

    def allow_a_part(self):
        self._allowed = min(self._allowed + _SLICES_PER_PART, self._slices)

    def keep_going(self):
        if self._sent == self._allowed:
            self._allowed = min(self._allowed + 1, self._slices)

    def _trickle(self):
        while not self._stop.wait(_SLICE_EVERY_S):
            if self._sent < self._allowed:
                self._send_a_slice()

    def _send_a_slice(self):
        for topic, log in self._logs.items():
            start, end = (len(log) * each // self._slices for each in (self._sent, self._sent + 1))
            for time_ms, value in log[start:end]:
                self._producer.produce(topic, value, timestamp=time_ms)
        self._sent += 1
        self._producer.poll(0)

    def finish(self):
        self.close()
        while self._sent < self._slices:
            self._send_a_slice()
        assert self._producer.flush(120) == 0, "the broker didn't take the whole log"

    def close(self):
        self._stop.set()
        self._thread.join()
