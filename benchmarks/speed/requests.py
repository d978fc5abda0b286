"""Turns a log into the requests that its collectors would make, and makes them."""

import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import IO, NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch
from msgspec.structs import replace

from benchmarks.speed.fleet import INTERVAL_S
from collectors.publishing.batching import Batching, LogState, Traffic
from collectors.publishing.kafka import record_batch
from collectors.publishing.packing import pack_samples
from collectors.settings import CollectSettings
from schemas.events import (
    Bindings,
    Boot,
    Event,
    Inventory,
    NodeEvent,
    Record,
    SampleBlock,
    Sampled,
    Samples,
    Status,
    as_version_1,
)
from schemas.text import digest
from schemas.wire import decode_record, encode_message

_HEADER = struct.Struct("qiiii")
# A fleet has one for each node. This many keep a node's requests in order, and seldom wait for another's.
_CONNECTIONS = 500
_PRODUCE, _VERSION, _ALL_REPLICAS, _TIMEOUT_MS = 0, 7, -1, 30_000


class Request(NamedTuple):
    time_ms: int
    sender: int
    records: int
    samples: int
    batch: bytes

    def values(self) -> list[bytes]:
        return [each.value for each in DefaultRecordBatch(self.batch)]

    def decoded(self) -> Iterator[Record]:
        return chain.from_iterable(as_version_1(decode_record(self.time_ms, each)) for each in self.values())


class _Collector:
    """What a node's agent would send, given what the simulator says of the node at each tick."""

    def __init__(self, run: str, number: int, batching: Batching) -> None:
        self.number = number
        # A real run's name is this long.
        self._run = digest(run)[:16]
        self._batching = batching
        self.traffic = Traffic()
        self._state: dict[type, NodeEvent] = {}
        self._status: Status | None = None
        self._held: list[Record] = []
        self._seq = 0

    def send(self, tick: list[Record]) -> list[Record]:
        """Nothing, if the tick's events wait."""
        (time_ms, first), status, events, waits = tick[0], self._status, list[Event](), True
        log = LogState(time_ms, self.traffic.records_per_s)
        for event in (each.message.event for each in tick):
            if isinstance(event, Boot | Inventory | Bindings):
                self._state[type(event)] = event
            elif isinstance(event, Status):
                self._status = event
            elif isinstance(event, Samples):
                own = self._batching.tick(self._state.values(), event, time_ms / 1000, log)
                events, waits = [*events, *own.events], waits and own.wait_ms > 0
            else:
                events, waits = [*events, event], False
        if self._status:
            wait_ms = self._batching.status_wait_ms(self._status, self._status != status, time_ms / 1000)
            if wait_ms is not None:
                events, waits = [*events, self._status], waits and wait_ms > 0
        for event in events:
            self._seq += 1
            self._held.append(
                Record(time_ms, replace(first, collector_run=self._run, seq=self._seq, event=event))
            )
        return [] if waits else self.flush(time_ms)

    def flush(self, time_ms: int) -> list[Record]:
        held, self._held = self._held, []
        return [Record(time_ms, replace(message, age_ms=time_ms - at_ms)) for at_ms, message in held]


class Collectors:
    """A fleet's collectors, which batch, repeat and pack with the agent's own code."""

    def __init__(
        self, batch_s: int = CollectSettings().batch_s, interval_s: int = INTERVAL_S, times_larger: int = 1
    ) -> None:
        """They can be made to act as in a cluster that is `times_larger`."""
        self._times_larger, self._offset = times_larger, 0
        self._interval_ms = 1000 * interval_s
        self._batch_s, self._batch_end_ms = batch_s, 0
        self._by_run: dict[str, _Collector] = {}

    def sends(self, records: Iterable[Record]) -> Iterator[tuple[int, int, list[bytes]]]:
        """Each request's time, sender and values."""
        for (time_ms, run), tick in groupby(records, lambda each: (each.time_ms, each.message.collector_run)):
            if self._batch_s and time_ms >= self._batch_end_ms:
                # Those whose last tick never came.
                for each in self._by_run.values():
                    yield from self._request(each, each.flush(self._batch_end_ms))
                self._batch_end_ms = (time_ms // (1000 * self._batch_s) + 1) * 1000 * self._batch_s
            if run not in self._by_run:
                self._by_run[run] = _Collector(
                    run, len(self._by_run), Batching(self._interval_ms, self._batch_s)
                )
            yield from self._request(self._by_run[run], self._by_run[run].send(list(tick)))

    def _request(self, sender: _Collector, records: list[Record]) -> Iterator[tuple[int, int, list[bytes]]]:
        if values := [encode_message(each.message) for each in records]:
            sent = pack_samples(values, self._batch_s) if self._batch_s else values
            sender.traffic.note(self._offset, records[0].time_ms / 1000)
            self._offset += len(sent) * self._times_larger
            yield records[0].time_ms, sender.number, sent

    def records(self, records: Iterable[Record]) -> Iterator[Record]:
        """The log as a worker reads it."""
        return (decode_record(at_ms, value) for at_ms, _, values in self.sends(records) for value in values)

    def requests(self, records: Iterable[Record]) -> Iterator[Request]:
        for time_ms, sender, values in self.sends(records):
            samples = sum(count_samples(decode_record(time_ms, value)) for value in values)
            yield Request(time_ms, sender, len(values), samples, record_batch(values, time_ms))


def count_samples(record: Record) -> int:
    event = record.message.event
    readings = len(event.ages_ms) if isinstance(event, SampleBlock) else 1
    return readings * len(event.gpus) if isinstance(event, Sampled) else 0


def write_requests(requests: Iterable[Request], file: IO[bytes]) -> None:
    """Made beforehand, so that the simulator takes no processor from what is measured."""
    for *header, batch in requests:
        file.write(_HEADER.pack(*header, len(batch)) + batch)
    file.flush()


def read_requests(file: IO[bytes]) -> Iterator[Request]:
    file.seek(0)
    while header := file.read(_HEADER.size):
        time_ms, sender, records, samples, size = _HEADER.unpack(header)
        yield Request(time_ms, sender, records, samples, file.read(size))


class Producer:
    """Speaks Kafka's Produce over plain sockets, at a tenth of a client library's cost to the machine."""

    def __init__(self, address: str, connections: int = _CONNECTIONS) -> None:
        host, _, port = address.partition(":")
        self._sockets = [socket.create_connection((host, int(port)), timeout=60) for _ in range(connections)]
        self._awaited: set[socket.socket] = set()

    def send(self, connection: int, topics: Sequence[str], batch: bytes) -> None:
        """With one request in flight on each connection, as a collector has."""
        own = self._sockets[connection % len(self._sockets)]
        self._check_answer(own)
        body = struct.pack(
            ">hhihhhii", _PRODUCE, _VERSION, 0, -1, -1, _ALL_REPLICAS, _TIMEOUT_MS, len(topics)
        )
        for name in map(str.encode, topics):
            body += struct.pack(f">h{len(name)}siii", len(name), name, 1, 0, len(batch)) + batch
        own.sendall(struct.pack(">i", len(body)) + body)
        self._awaited.add(own)

    def _check_answer(self, own: socket.socket) -> None:
        if own not in self._awaited:
            return
        self._awaited.remove(own)
        answer = _receive(own, int.from_bytes(_receive(own, 4)))
        position = 8
        for _ in range(int.from_bytes(answer[4:8])):
            position += 2 + int.from_bytes(answer[position : position + 2])
            _, _, code, *_ = struct.unpack_from(">iihqqq", answer, position)
            position += struct.calcsize(">iihqqq")
            if code:
                raise RuntimeError(f"the broker refused a request with error {code}")

    def settle(self) -> None:
        for own in list(self._awaited):
            self._check_answer(own)

    def close(self) -> None:
        for own in self._sockets:
            own.close()


def _receive(own: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := own.recv(size - len(received))):
            raise ConnectionError("the broker closed a connection")
        received += more
    return received
